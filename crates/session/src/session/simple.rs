//! The simple protocol. Whatever is not relayed as it is runs through the unnamed portal, like an extended query.

use std::sync::Arc;

use bytes::BufMut;

use super::{Session, hints, relay};
use crate::database_list;
use crate::plan_cache::Scope;
use crate::portal::{Bound, SessionEffects, State};
use crate::prepared::{Naming, Prepared};
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_base::wire::frontend::Formats;
use shardwire_base::wire::{Format, backend};
use shardwire_cluster::connection::ReplyAction;
use shardwire_planner::{Arguments, Destination};
use shardwire_sql::command::Command;
use shardwire_sql::lexer::{Lexed, OwnedStatement, Statement};
use shardwire_txn::transaction::Block;

impl Session {
    #[inline]
    pub(super) async fn query(&mut self, text: &str) -> Result<()> {
        self.statements.unnamed = None;
        let mut lexed = Lexed::new(text)?;
        let substitute = database_list::rewrite(&lexed, &self.databases);
        if let Some(substitute) = &substitute {
            lexed = Lexed::new(substitute)?;
        }
        let count = lexed.statements().len();
        if count > 1 || self.txn.block() == Block::Failed {
            Box::pin(self.check_syntax(&lexed)).await?;
        }
        let mut last_tag = None;
        let mut hints = hints::in_comments(substitute.as_deref().unwrap_or(text))?.into_iter();
        for statement in lexed.statements() {
            self.hints.commented = hints.next().flatten();
            last_tag.take().iter().for_each(|tag: &String| backend::complete(self.socket.out(), tag));
            // A relayed query commits by itself unless its connection is in a block.
            if count > 1 || !self.txn.participants().is_empty() {
                self.txn.begin_implicit();
            }
            let sql = if count == 1 { statement.text } else { statement.sql() };
            last_tag = self.run_statement(&statement, sql).await.map_err(|error| place(error, &statement, sql))?;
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
        self.meter.statement(statement);
        let command = Command::parse(statement);
        self.check_not_failed(command.as_ref())?;
        self.make_way(b"").await?;
        match &command {
            None => {}
            Some(Command::Show | Command::Execute { .. } | Command::Fetch { .. }) => {
                return Box::pin(self.run_in_portal(sql)).await;
            }
            Some(command) => return self.run_command(command, statement, None).await,
        }
        self.enter().await?;
        let route = self.route(statement, &[]).await?;
        let arguments = Arguments { statement, parameters: &[], types: &[] };
        let destination = self.hinted_destination(&route, &arguments)?;
        if route.effects.recalls {
            Box::pin(self.recall_draws(destination, &route)).await?;
        }
        let shard = match destination {
            Destination::Anywhere => None,
            Destination::Shard(shard) => Some(shard),
            Destination::Distributed => return Box::pin(self.run_in_portal(sql)).await,
        };
        let participant = self.relay_to(shard, route.access).await?;
        relay::expect(participant, &route);
        let shard = participant.shard;
        self.relay_query(shard, sql).await?;
        if let Some(session_effects) = SessionEffects::of(&route, &arguments) {
            Box::pin(self.follow(shard, &session_effects)).await?;
        }
        Ok(None)
    }

    async fn run_in_portal(&mut self, sql: &str) -> Result<Option<String>> {
        let prepared = Prepared::new(OwnedStatement::new(sql)?, Vec::new(), Naming::Unnamed);
        let mut formats = Formats::new();
        if let Some(Command::Fetch { cursor, .. }) = &prepared.command {
            match self.portals.get(cursor.as_bytes()).map(|portal| &portal.state) {
                Some(State::Distributed(run)) if run.declared_binary => formats.push(Format::Binary),
                Some(State::Distributed(_)) => {}
                // Only as a simple query does a FETCH use its cursor's own format.
                _ => {
                    let shard = self.cursor_shard(cursor)?;
                    self.enter().await?;
                    self.relay_to(Some(shard), Access::Read).await?;
                    return self.relay_query(shard, sql).await.map(|()| None);
                }
            }
        }
        let bound = Bound { prepared: Arc::clone(&prepared), parameters: Vec::new(), formats };
        self.open_portal(b"", bound, ReplyAction::Swallow).await?;
        self.describe_portal(b"", ReplyAction::Swallow).await?;
        let tag = self.run_portal(b"", 0).await?;
        self.drain().await.map(|()| tag)
    }

    /// Postgres parses a whole message before it runs any of it, so one that holds anything new is shown to it first.
    pub(super) async fn check_syntax(&mut self, lexed: &Lexed<'_>) -> Result<()> {
        // Only a statement that the parser has read has a footprint.
        let is_known = |statement: Statement<'_>| match Command::parse(&statement) {
            Some(command) => command != Command::Malformed,
            None => self
                .service
                .common
                .plans
                .route(&statement, &[], Scope::of(&self.txn))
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
        // Valid text gets as far as the complaint that it holds several statements.
        match control.prepare(&format!("{}\n;SELECT", first.text)).await.map_err(Error::from) {
            Err(error)
                if error.code() == sqlstate::SYNTAX_ERROR
                    && error.field(b'R').as_deref() != Some("exec_parse_message") =>
            {
                Err(error)
            }
            _ => Ok(()),
        }
    }
}

/// Counts an error's position from the start of the message, when only `sent` went to the shard.
fn place(error: Error, statement: &Statement<'_>, sent: &str) -> Error {
    let Some(position) = error.field(b'P').and_then(|position| position.parse::<usize>().ok()) else { return error };
    let start =
        statement.tokens.first().filter(|_| sent.len() < statement.text.len()).map_or(0, |token| token.span().start);
    error.with_field(b'P', (position + statement.text[..start].chars().count()).to_string())
}
