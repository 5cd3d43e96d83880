//! The simple protocol. Whatever is not relayed as it is runs through the unnamed portal, like an extended query.

use std::ops::ControlFlow;
use std::sync::Arc;

use bytes::BufMut;

use super::Session;
use super::dispatch::{Dispatch, Timing};
use super::relay::Sent;
use super::rewriting::Running;
use crate::hints;
use crate::login::new_password;
use crate::portal::{BoundStatement, PortalLife, PortalState};
use crate::prepared::{Naming, Prepared};
use crate::session_effects::SessionEffects;
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_base::wire::frontend::Formats;
use shardwire_base::wire::{Format, backend};
use shardwire_cluster::connection::ReplyAction;
use shardwire_engine::look_up::Located;
use shardwire_engine::plan_cache::PlanScope;
use shardwire_planner::Arguments;
use shardwire_planner::Route;
use shardwire_sql::command::Command;
use shardwire_sql::lexer::{Lexed, OwnedStatement, Statement};
use shardwire_txn::block::BlockState;
use tokio_postgres::error::DbError;

impl Session {
    #[inline]
    pub(super) async fn query(&mut self, text: &str) -> Result<()> {
        self.statements.unnamed = None;
        let lexed = Lexed::new(text)?;
        let count = lexed.statements().len();
        if count > 1 || self.txn.block() == BlockState::Failed {
            Box::pin(self.check_syntax(&lexed)).await?;
        }
        let mut last_tag = None;
        let mut hints = hints::in_comments(text)?.into_iter();
        for statement in lexed.statements() {
            self.hints.commented = hints.next().flatten();
            last_tag.take().iter().for_each(|tag: &String| backend::complete(self.socket.out(), tag));
            // A relayed query commits by itself unless its connection is in a block.
            if count > 1 || !self.txn.participants().is_empty() {
                self.txn.begin_implicit();
            }
            if self.socket.converts() {
                self.expect_converted_query(&statement)?;
            }
            let sql = if count == 1 { statement.text } else { statement.sql() };
            last_tag =
                self.run_statement(&statement, sql).await.map_err(|error| shift_position(error, &statement, sql))?;
            if self.has_unfinished_statement() {
                Box::pin(self.finish_statement()).await?;
            }
        }
        if count == 0 {
            self.socket.out().put_slice(backend::EMPTY_QUERY);
        }
        // As in Postgres, a statement is not reported complete until its implicit transaction is.
        self.end_batch().await?;
        last_tag.iter().for_each(|tag| backend::complete(self.socket.out(), tag));
        self.announce_ready()
    }

    /// Returns the command tag, unless a shard has sent its own.
    #[inline]
    async fn run_statement(&mut self, statement: &Statement<'_>, sql: &str) -> Result<Option<String>> {
        self.stop_statement_timer().await;
        self.start_statement_timer();
        self.meter.statement(statement);
        let command = Command::parse(statement);
        self.check_not_failed(command.as_ref())?;
        self.free_portal_name(b"").await?;
        match &command {
            None => {}
            Some(Command::Show | Command::Execute { .. } | Command::Fetch { .. }) => {
                return Box::pin(self.run_reading_command(statement, sql)).await;
            }
            Some(command) => return self.run_command(command, statement, None).await,
        }
        self.enter().await?;
        let route = self.route(statement, &[]).await?;
        let arguments = Arguments { statement, parameters: &[], types: &[] };
        let Dispatch::Relay(shard, _) = self.dispatch(&route, &arguments, Timing::Next).await? else {
            let located = match self.look_up_run(&route, &arguments) {
                Some(run) => match Box::pin(self.query_look_up(run, statement, sql)).await? {
                    ControlFlow::Break(tag) => return Ok(tag),
                    ControlFlow::Continue(located) => located,
                },
                None => None,
            };
            return Box::pin(self.run_distributed(statement, sql, route, located)).await;
        };
        if route.needs.setting_names {
            // The names are noted only until the transaction ends.
            self.txn.begin_implicit();
        }
        let rewritten = self.rewrite(&route, &arguments, Running::Relayed(shard)).await?;
        let sql = rewritten.as_ref().map_or(sql, |it| it.source.statement().text);
        let relayed = match route.effects.changes_keys {
            true => {
                Box::pin(self.relay_checked(shard, Sent::Query { sql, shape: statement.shape }, &route.effects)).await
            }
            false => self.relay_query(shard, sql).await.map(|()| None),
        };
        // A position in a rewritten text would mean nothing in the client's.
        let tag = relayed.map_err(|error| if rewritten.is_some() { error.without_field(b'P') } else { error })?;
        if let Some(session_effects) = SessionEffects::of(&route, &arguments) {
            Box::pin(session_effects.follow(shard, &mut self.txn)).await?;
        }
        Ok(tag)
    }

    async fn run_distributed(
        &mut self,
        statement: &Statement<'_>,
        sql: &str,
        route: Arc<Route>,
        located: Option<Located>,
    ) -> Result<Option<String>> {
        let bound = without_parameters(statement, sql);
        let started = if located.is_none() { self.start_lone_read(&bound, &route).await? } else { None };
        let run = match started {
            Some(run) => run,
            None => self.plan_located(bound, route, located).await?,
        };
        self.add_portal(b"", PortalLife::Transaction, PortalState::Distributed(run));
        self.run_unnamed_portal().await
    }

    /// `SHOW`, `EXECUTE` or `FETCH`.
    async fn run_reading_command(&mut self, statement: &Statement<'_>, sql: &str) -> Result<Option<String>> {
        let mut bound = without_parameters(statement, sql);
        if let Some(Command::Fetch { cursor, .. }) = &bound.prepared.command {
            match self.portals.get(cursor.as_bytes()).map(|portal| &portal.state) {
                Some(PortalState::Distributed(run)) if run.declared_binary => bound.formats.push(Format::Binary),
                Some(PortalState::Distributed(_)) => {}
                // Only as a simple query does a FETCH use its cursor's own format.
                _ => {
                    let shard = self.cursor_shard(cursor)?;
                    self.enter().await?;
                    self.relay_to(Some(shard), Access::Read).await?;
                    return self.relay_query(shard, sql).await.map(|()| None);
                }
            }
        }
        self.open_portal(b"", bound, ReplyAction::Swallow).await?;
        self.run_unnamed_portal().await
    }

    async fn run_unnamed_portal(&mut self) -> Result<Option<String>> {
        self.describe_portal(b"", ReplyAction::Swallow).await?;
        let tag = self.run_portal(b"", 0).await?;
        self.drain().await.map(|()| tag)
    }

    /// Has a shard check the syntax of a whole message, unless all its statements are known to parse. Postgres runs
    /// none of a message that has a syntax error anywhere.
    pub(super) async fn check_syntax(&mut self, lexed: &Lexed<'_>) -> Result<()> {
        // Only a statement that the parser has read has a footprint.
        let is_known = |statement: Statement<'_>| match Command::parse(&statement) {
            Some(command) => command != Command::Malformed,
            None => self
                .service
                .common
                .plans
                .route(&statement, &[], PlanScope::of(&self.txn))
                .is_some_and(|route| route.footprint().is_some()),
        };
        if lexed.statements().all(is_known) {
            return Ok(());
        }
        let (topology, shard) = (self.txn.database().topology(), self.txn.any_shard());
        let (Some(shard), Some(first)) = (topology.shards.get(shard.index()), lexed.statements().next()) else {
            return Ok(());
        };
        let Ok(control) = shard.control().await else { return Ok(()) };
        // Valid text gets as far as the complaint that it holds several statements, which points at no position.
        let is_in_text = |error: &DbError| error.code().code() == sqlstate::SYNTAX_ERROR && error.position().is_some();
        // The shard logs the text with that complaint.
        match control.prepare(&format!("{}\n;SELECT", new_password::without_passwords(lexed, first.text))).await {
            Err(error) if error.as_db_error().is_some_and(is_in_text) => Err(error.into()),
            _ => Ok(()),
        }
    }
}

/// How many bytes of the message come before `sql`, which is the whole message or just this statement.
fn offset(statement: &Statement<'_>, sql: &str) -> usize {
    statement.tokens.first().filter(|_| sql.len() < statement.text.len()).map_or(0, |token| token.span().start)
}

pub(super) fn without_parameters(statement: &Statement<'_>, sql: &str) -> BoundStatement {
    let source = OwnedStatement::from_statement(statement, sql, offset(statement, sql));
    BoundStatement {
        prepared: Prepared::new(source, Vec::new(), Naming::Unnamed),
        parameters: Vec::new(),
        formats: Formats::new(),
    }
}

/// Counts an error's position from the start of the message, when only `sql` went to the shard.
fn shift_position(error: Error, statement: &Statement<'_>, sql: &str) -> Error {
    let Some(position) = error.field(b'P').and_then(|position| position.parse::<usize>().ok()) else { return error };
    error.with_field(b'P', (position + statement.text[..offset(statement, sql)].chars().count()).to_string())
}
