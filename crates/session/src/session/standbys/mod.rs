//! Tries a read on standbys. Its replies are held back until they are complete and confirmed, so after any failure the
//! message can be handled as usual, on the primaries, and the client notices nothing.

mod suitable;

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use bytes::{BufMut, BytesMut};
use futures_util::FutureExt;

use self::suitable::suits_standby;
use super::simple::without_parameters;
use super::{Purpose, Session};
use crate::portal::{BoundStatement, PlanRun, PortalLife, PortalState};
use crate::{guards, hints};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::sqlstate;
use shardwire_base::wire::backend;
use shardwire_base::wire::frontend::{self, Message, Subject};
use shardwire_cluster::connection::{ReplyAction, StatementKey};
use shardwire_planner::{Destination, Node, Route};
use shardwire_sql::lexer::{Lexed, Statement};

/// A larger answer is left to the primary, which can stream it.
const MOST_HELD_BYTES: usize = 1 << 20;
const DESCRIBE_PORTAL: &[u8] = b"D\0\0\0\x06P\0";
/// Its row limit follows.
const EXECUTE_PORTAL: &[u8] = b"E\0\0\0\x09\0";

/// How the client asked for the read.
#[derive(Clone, Copy)]
enum Protocol {
    Simple,
    /// A Bind of the unnamed portal. Its Describe, if it has one, its Execute and a Sync have arrived too.
    Extended {
        describes: bool,
        max_rows: u32,
    },
}

impl Protocol {
    fn after_bind(unread: &[u8]) -> Option<Self> {
        let rest = unread.strip_prefix(DESCRIBE_PORTAL);
        let (max_rows, after) = rest.unwrap_or(unread).strip_prefix(EXECUTE_PORTAL)?.split_first_chunk()?;
        let max_rows = u32::try_from(i32::from_be_bytes(*max_rows)).ok()?;
        after.starts_with(frontend::SYNC).then_some(Self::Extended { describes: rest.is_some(), max_rows })
    }

    fn has_row_limit(self) -> bool {
        matches!(self, Self::Extended { max_rows: 1.., .. })
    }
}

impl Session {
    /// Returns whether standbys have answered the message.
    pub(super) async fn try_standbys(&mut self, message: &Message<'_>) -> Result<bool> {
        if self.databases.purpose != Purpose::Application || self.portals.has_pending() {
            return Ok(false);
        }
        let parse_owed = self.batch.parse_owed;
        let tried = match message {
            Message::Query(text) => self.query_on_standbys(text).await,
            Message::Bind(bind) if bind.portal.is_empty() => self.bind_on_standbys(bind).await,
            _ => return Ok(false),
        };
        let protocol = match tried {
            Ok(Some(protocol)) => protocol,
            Err(error) if error.is_fatal() || error.code() == sqlstate::QUERY_CANCELED => return Err(error),
            // If the statement itself is at fault, the primary gives the error.
            Ok(None) | Err(_) => {
                self.batch.parse_owed = parse_owed;
                return Ok(false);
            }
        };
        self.free_portal_name(b"").await?;
        if let Protocol::Extended { describes, .. } = protocol {
            for _ in 0..=usize::from(describes) {
                self.socket.buffered_frame()?;
            }
            self.add_portal(b"", PortalLife::Transaction, PortalState::Spent);
            (self.batch.parse_owed, self.batch.has_executed, self.batch.is_pipeline) = (false, true, true);
        } else {
            self.statements.unnamed = None;
            self.end_batch().await?;
            self.announce_ready()?;
        }
        Ok(true)
    }

    async fn query_on_standbys(&mut self, text: &str) -> Result<Option<Protocol>> {
        let lexed = Lexed::new(text)?;
        let Some(statement) =
            lexed.statements().next().filter(|first| lexed.statements().len() == 1 && is_query(first))
        else {
            return Ok(None);
        };
        self.hints.commented = hints::in_comments(text)?.into_iter().next().flatten();
        self.stop_statement_timer().await;
        self.start_statement_timer();
        self.enter().await?;
        let route = self.route(&statement, &[]).await?;
        self.read_on_standbys(&without_parameters(&statement, text), route, None, Protocol::Simple).await
    }

    async fn bind_on_standbys(&mut self, bind: &frontend::Bind<'_>) -> Result<Option<Protocol>> {
        let prepared = self.statements.get(bind.statement)?;
        // In a block, the client could go on with a portal that has more rows.
        let protocol =
            Protocol::after_bind(self.socket.unread()).filter(|it| !(it.has_row_limit() && self.txn.in_block()));
        let Some(protocol) = protocol.filter(|_| is_query(&prepared.statement())) else { return Ok(None) };
        self.hints.commented = prepared.commented_hint()?;
        self.enter().await?;
        let routed = match prepared.remembered_route(&self.txn) {
            Some(routed) => routed,
            None if prepared.successor(self.txn.topology().map.epoch).is_some() => return Ok(None),
            None => {
                let route = self.route(&prepared.statement(), prepared.types()).await?;
                prepared.remember_route(route, &self.txn)
            }
        };
        let bound =
            BoundStatement { prepared, parameters: bind.parameters.clone(), formats: bind.result_formats.clone() };
        self.read_on_standbys(&bound, routed.route, routed.key, protocol).await
    }

    async fn read_on_standbys(
        &mut self,
        bound: &BoundStatement,
        route: Arc<Route>,
        key: Option<StatementKey>,
        protocol: Protocol,
    ) -> Result<Option<Protocol>> {
        let statement = bound.prepared.statement();
        let arguments = bound.arguments(&statement);
        if !suits_standby(&route, &arguments, self.txn.catalog(), &self.txn.settings().search_path) {
            return Ok(None);
        }
        self.await_moving_rows(&route, &arguments).boxed().await?;
        let destination = route.destination(&arguments, &self.txn.topology().map);
        let mut destination = self.hints.follow(&route, destination, &arguments, &self.txn)?;
        if destination == Destination::Distributed && route.by_settings.is_some() {
            destination = self.destination_by_settings(&route, &arguments).boxed().await?;
        }
        let (shards, mut run) = match destination {
            Destination::Shard(shard) => (ShardSet::one(shard), None),
            Destination::Anywhere => (ShardSet::one(self.txn.any_shard()), None),
            // A look-up finds its one shard through the primaries, which is cheaper than asking every standby.
            Destination::Distributed if route.look_up.is_some() || protocol.has_row_limit() => return Ok(None),
            Destination::Distributed => {
                let run = self.planned(bound, Arc::clone(&route)).boxed().await?;
                if !matches!(run.plan().root, Node::Read(_)) {
                    return Ok(None);
                }
                Box::pin(run.check_parameters(&mut self.run_context())).await?;
                (run.with_arguments(|plan, arguments| plan.shards(arguments, &self.txn.topology().map)), Some(run))
            }
        };
        let Some(read) = self.txn.pick_standbys(&shards, statement.shape) else { return Ok(None) };

        let mut held = BytesMut::new();
        let locking = (run.is_some() || route.uses_view).then(|| (statement.sql(), bound.prepared.types()));
        let reading = async {
            self.socket.unless_gone(self.txn.join_standbys(&read, locking)).await?;
            match (&mut run, shards.iter().next()) {
                // Its type is erased, because it would nest too deeply within that of a client's session.
                (Some(run), _) => self.hold_planned(run, protocol, &mut held).boxed().await,
                (None, Some(shard)) => self.hold_relayed(shard, bound, key, protocol, &mut held).await,
                (None, None) => Err(Error::internal("a read has no shard")),
            }
        };
        let outcome = reading.await;
        if outcome.as_ref().is_err_and(would_fail_again) {
            read.avoid();
        }
        self.txn.leave_standbys(read, outcome).await?;

        guards::check_colos(route.colos, &self.txn, &mut self.socket)?;
        guards::check_shards(shards.len(), &self.txn, &mut self.socket)?;
        self.meter.statement(&statement);
        self.meter.routed(&route, &arguments, destination, &self.txn.topology().map);
        match &run {
            Some(run) => run.with_arguments(|plan, arguments| self.meter.distributed(plan, arguments, &shards)),
            None => shards.iter().for_each(|shard| self.meter.relayed(shard)),
        }
        self.socket.out().put_slice(&held);
        Ok(Some(protocol))
    }

    async fn hold_relayed(
        &mut self,
        shard: ShardId,
        bound: &BoundStatement,
        key: Option<StatementKey>,
        protocol: Protocol,
        held: &mut BytesMut,
    ) -> Result<()> {
        if let Protocol::Extended { describes, max_rows } = protocol {
            let relayed = self.relay_bind(shard, b"", bound, key, ReplyAction::Keep).await?;
            let connection = self.txn.connection(shard)?;
            if describes {
                connection.describe(Subject::Portal, b"", ReplyAction::Keep);
            }
            connection.execute(b"", max_rows, &relayed.formats, ReplyAction::Keep);
            connection.sync();
        } else {
            self.txn.connection(shard)?.query(bound.prepared.statement().text, ReplyAction::Keep);
        }
        let (connection, socket) = (self.txn.connection(shard)?, &mut self.socket);
        let relaying = poll_fn(|cx| match connection.poll_relay(cx, held, MOST_HELD_BYTES) {
            Poll::Pending => socket.poll_disconnect(cx).map(Err),
            ready => ready,
        });
        relaying.await?;
        if connection.is_busy() { Err(too_large()) } else { Ok(()) }
    }

    async fn hold_planned(&mut self, run: &mut PlanRun, protocol: Protocol, held: &mut BytesMut) -> Result<()> {
        if let Protocol::Extended { .. } = protocol {
            if self.batch.parse_owed {
                held.put_slice(backend::PARSE_COMPLETE);
            }
            held.put_slice(backend::BIND_COMPLETE);
        }
        if let Protocol::Simple | Protocol::Extended { describes: true, .. } = protocol {
            backend::row_description(held, run.columns().unwrap_or_default(), &run.bound.formats);
        }
        let tag = run.execute_into(held, MOST_HELD_BYTES, &mut self.run_context()).await?;
        backend::complete(held, &tag.ok_or_else(too_large)?);
        Ok(())
    }
}

fn is_query(statement: &Statement<'_>) -> bool {
    statement.is_any(0, "select with table") || statement.is_symbol(0, "(")
}

fn too_large() -> Error {
    Error::new(sqlstate::PROGRAM_LIMIT_EXCEEDED, "the answer is too large to hold back")
}

/// Such as a read of an unlogged table.
fn would_fail_again(error: &Error) -> bool {
    matches!(
        &*error.code(),
        sqlstate::PROGRAM_LIMIT_EXCEEDED | sqlstate::FEATURE_NOT_SUPPORTED | sqlstate::READ_ONLY_SQL_TRANSACTION
    )
}
