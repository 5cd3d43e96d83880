//! Parse, Bind, Describe, Execute and Close.

use std::sync::Arc;

use bytes::BufMut;

use super::{LONG_TOKENS, Session, relay};
use crate::database_list;
use crate::portal::{self, Bound, Life, Portal, Progress, Relayed, SessionEffects, State};
use crate::prepared::{Naming, Prepared, changed_result};
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_base::wire::frontend::{Bind, Subject};
use shardwire_base::wire::{Column, Description, Format, backend};
use shardwire_catalog::FIRST_USER_OID;
use shardwire_cluster::connection::{Reply, ReplyAction};
use shardwire_planner::{Arguments, Destination};
use shardwire_sql::command::Command;
use shardwire_sql::lexer::{Lexed, OwnedStatement};
use shardwire_txn::participant::Participant;

impl Session {
    #[inline]
    pub(super) async fn parse(&mut self, name: &[u8], sql: &str, mut types: Vec<u32>) -> Result<()> {
        if name.is_empty() {
            self.statements.unnamed = None;
        }
        if types.iter().any(|&oid| oid >= FIRST_USER_OID) && self.check_not_failed(None).is_ok() {
            Box::pin(self.enter()).await?;
            types = types.into_iter().map(|oid| self.txn.present_type(oid)).collect::<Result<_>>()?;
        }
        let prepared = match self.service.common.plans.unnamed(sql, &types).filter(|_| name.is_empty()) {
            Some(prepared) => prepared,
            None => self.read_statement(name, sql, types)?,
        };
        if !prepared.is_empty()
            && let Err(failed) = self.check_not_failed(prepared.command.as_ref())
        {
            Box::pin(self.check_syntax(&Lexed::new(sql)?)).await?;
            return Err(failed);
        }
        if !name.is_empty() {
            return Box::pin(self.parse_named(name, prepared)).await;
        }
        self.parse_owed =
            !prepared.is_empty() && prepared.command.as_ref().is_none_or(Command::needs_postgres_to_parse);
        self.statements.unnamed = Some(prepared);
        if self.parse_owed { Ok(()) } else { self.reply(backend::PARSE_COMPLETE) }
    }

    fn read_statement(&self, name: &[u8], sql: &str, types: Vec<u32>) -> Result<Arc<Prepared>> {
        let lexed = Lexed::new(sql)?;
        let naming = if name.is_empty() { Naming::Unnamed } else { Naming::Named };
        if let Some(substitute) = database_list::rewrite(&lexed, &self.databases) {
            return Ok(Prepared::new(OwnedStatement::new(&substitute)?, types, naming));
        }
        let prepared = Prepared::new(OwnedStatement::from_lexed(lexed)?, types, naming);
        if naming == Naming::Unnamed {
            self.service.common.plans.keep_unnamed(&prepared);
        }
        Ok(prepared)
    }

    async fn parse_named(&mut self, name: &[u8], prepared: Arc<Prepared>) -> Result<()> {
        self.description_of(&prepared).await?;
        self.statements.add(name, prepared, self.txn.database().server().max_prepared_statements)?;
        self.reply(backend::PARSE_COMPLETE)
    }

    /// Answers the unnamed statement's Parse, when no Bind has taken it to a shard.
    pub(super) async fn answer_parse(&mut self) -> Result<()> {
        self.parse_owed = false;
        let prepared = self.statements.get_to_describe(b"")?;
        self.description_of(&prepared).await.inspect_err(|_| self.statements.unnamed = None)?;
        self.reply(backend::PARSE_COMPLETE)
    }

    /// Leaves no reply owed.
    pub(super) async fn description_of(&mut self, prepared: &Prepared) -> Result<Arc<Description>> {
        self.drain().await?;
        if let Some(description) = prepared.description() {
            return Ok(Arc::clone(description));
        }
        let returning = |columns| Arc::new(Description { parameter_types: prepared.types().to_vec(), columns });
        let description = match &prepared.command {
            // These two depend on what their names stand for at the moment, so they are not kept.
            Some(Command::Execute { name, explain, .. }) if explain.is_empty() => {
                let named = self.statements.get(name.as_bytes()).ok();
                return Ok(returning(named.and_then(|named| named.description()?.columns.clone())));
            }
            Some(Command::Fetch { cursor, returns_rows: true, .. }) => {
                return self.cursor_columns(cursor, prepared).await.map(returning);
            }
            Some(command) if !command.needs_postgres_to_parse() => returning(None),
            None if prepared.is_empty() => returning(None),
            _ => {
                self.enter().await?;
                let describing = self.txn.describe(prepared.statement().text, prepared.types());
                Arc::new(self.socket.unless_gone(describing).await?)
            }
        };
        Ok(prepared.keep_description(description, self.txn.topology().map.epoch))
    }

    #[inline]
    pub(super) async fn bind(&mut self, bind: Bind<'_>) -> Result<()> {
        let prepared = self.statements.get(bind.statement)?;
        self.meter.statement(&prepared.statement());
        self.check_not_failed(prepared.command.as_ref())?;
        if let tokens @ LONG_TOKENS.. = prepared.statement().tokens.len() {
            Box::pin(self.wait_for_turn(tokens)).await?;
        }
        self.make_way(bind.portal).await?;
        self.hints.read_comments(&prepared)?;
        let bound = Bound { prepared, parameters: bind.parameters, formats: bind.result_formats };
        self.open_portal(bind.portal, bound, ReplyAction::Keep).await
    }

    /// Readies the session for a new portal of this name.
    #[inline]
    pub(super) async fn make_way(&mut self, name: &[u8]) -> Result<()> {
        if self.portals.has_pending() {
            Box::pin(self.start_pending_runs()).await?;
        }
        if !name.is_empty() {
            return self.portals.check_free(name, self.txn.database().server().max_prepared_statements);
        }
        match self.portals.take(name).map(|portal| portal.state) {
            Some(State::Relayed(relayed)) => self.txn.participant(relayed.shard)?.abandon_unnamed_portal(),
            Some(State::Distributed(mut run)) => Box::pin(self.finish_run(&mut run)).await.map(drop)?,
            _ => {}
        }
        Ok(())
    }

    /// `action` is that of the `BindComplete`.
    #[inline]
    pub(super) async fn open_portal(&mut self, name: &[u8], mut bound: Bound, action: ReplyAction) -> Result<()> {
        if let Some(Command::Execute { .. }) = bound.prepared.command {
            bound = Box::pin(self.resolve_execute(bound)).await?;
        }
        let state = match &bound.prepared.command {
            None if !bound.prepared.is_empty() => self.bind_statement(name, bound, action).await?,
            Some(Command::Show | Command::Fetch { .. }) => {
                Box::pin(self.bind_reading_command(name, bound, action)).await?
            }
            _ => self.bind_command(bound).await?,
        };
        if action == ReplyAction::Keep && !matches!(state, State::Relayed(_)) {
            self.reply(backend::BIND_COMPLETE)?;
        }
        self.portals.put(name, Portal { serial: self.txn.next_serial(), life: Life::Transaction, state });
        Ok(())
    }

    #[inline]
    async fn bind_statement(&mut self, name: &[u8], mut bound: Bound, action: ReplyAction) -> Result<State> {
        self.enter().await?;
        let routed = match bound.prepared.recall(&self.txn) {
            Some(routed) => routed,
            None => {
                if let Some(successor) = bound.prepared.successor(self.txn.topology().map.epoch) {
                    Box::pin(self.replace_statement(&mut bound.prepared, successor)).await?;
                }
                let route = self.route(&bound.prepared.statement(), bound.prepared.types()).await?;
                bound.prepared.remember(route, &self.txn)
            }
        };
        let prepared = &*bound.prepared;
        let (statement, types) = (prepared.statement(), prepared.types());
        let route = &routed.route;
        let arguments = Arguments { statement: &statement, parameters: &bound.parameters, types };
        let destination = self.hinted_destination(route, &arguments)?;
        if route.effects.recalls {
            Box::pin(self.recall_draws(destination, route)).await?;
        }
        let shard = match destination {
            Destination::Anywhere => None,
            Destination::Shard(shard) => Some(shard),
            Destination::Distributed => {
                return Ok(State::Distributed(Box::pin(self.plan_run(bound, routed.route)).await?));
            }
        };
        let participant = self.relay_to(shard, route.access).await?;
        relay::expect(participant, route);
        let shard = participant.shard;
        let relayed = self.relay_bind(shard, name, &bound, routed.key, action).await?;
        Ok(State::Relayed(Relayed {
            session_effects: SessionEffects::of(route, &arguments),
            incidental: route.only_settings,
            ..relayed
        }))
    }

    async fn replace_statement(&mut self, prepared: &mut Arc<Prepared>, successor: Arc<Prepared>) -> Result<()> {
        self.description_of(&successor).await?;
        if !successor.can_replace(prepared) {
            return Err(changed_result());
        }
        self.statements.replace(prepared, &successor);
        *prepared = successor;
        Ok(())
    }

    async fn bind_reading_command(&mut self, name: &[u8], bound: Bound, action: ReplyAction) -> Result<State> {
        let shard = match &bound.prepared.command {
            Some(Command::Fetch { cursor, .. })
                if self.is_distributed(cursor) || self.cursor_shard(cursor).is_err() =>
            {
                return self.bind_command(bound).await;
            }
            Some(Command::Fetch { cursor, .. }) => Some(self.cursor_shard(cursor)?),
            _ => None,
        };
        self.enter().await?;
        let participant_shard = self.relay_to(shard, Access::Read).await?.shard;
        let relayed = self.relay_bind(participant_shard, name, &bound, None, action).await?;
        Ok(State::Relayed(Relayed { incidental: shard.is_none(), ..relayed }))
    }

    async fn bind_command(&mut self, bound: Bound) -> Result<State> {
        if self.parse_owed {
            Box::pin(self.answer_parse()).await?;
        }
        if !matches!(bound.prepared.command, Some(Command::Declare(_))) {
            bound.check_counts(bound.prepared.types().len(), None)?;
        }
        Ok(State::Command(Box::new(bound)))
    }

    #[inline]
    pub(super) async fn describe(&mut self, subject: Subject, name: &[u8]) -> Result<()> {
        match subject {
            Subject::Statement => Box::pin(self.describe_statement(name)).await,
            Subject::Portal => self.describe_portal(name, ReplyAction::Keep).await,
        }
    }

    async fn describe_statement(&mut self, name: &[u8]) -> Result<()> {
        let prepared = self.statements.get_to_describe(name)?;
        let description = self.description_of(&prepared).await?;
        if description.columns.is_some() {
            self.check_not_failed(None)?;
        }
        backend::parameter_description(self.socket.out(), &description.parameter_types);
        describe_rows(self.socket.out(), description.columns.as_deref(), &[], ReplyAction::Keep);
        Ok(())
    }

    /// `no_data` is the fate of the reply if the portal returns no rows.
    #[inline]
    pub(super) async fn describe_portal(&mut self, name: &[u8], no_data: ReplyAction) -> Result<()> {
        match self.portals.get(name).map(|portal| &portal.state) {
            Some(State::Command(bound)) if !matches!(bound.prepared.command, Some(Command::Fetch { .. })) => {
                return if no_data == ReplyAction::Keep { self.reply(backend::NO_DATA) } else { Ok(()) };
            }
            Some(State::Command(_) | State::Distributed(_) | State::Spent) => {
                return Box::pin(self.describe_own_portal(name, no_data)).await;
            }
            _ => {}
        }
        let participant = self.relay_to_portal(name).await?;
        participant.describe(Subject::Portal, name, ReplyAction::Keep);
        if no_data == ReplyAction::Swallow {
            Box::pin(self.pass_description()).await?;
        }
        Ok(())
    }

    async fn pass_description(&mut self) -> Result<()> {
        let Some(shard) = self.relaying else { return Ok(()) };
        if let Reply::Columns(columns) = self.socket.unless_gone(self.txn.participant(shard)?.reply()).await? {
            describe_rows(self.socket.out(), columns.as_deref(), &[], ReplyAction::Swallow);
        }
        Ok(())
    }

    async fn describe_own_portal(&mut self, name: &[u8], no_data: ReplyAction) -> Result<()> {
        self.drain().await?;
        match self.portals.get(name).map(|portal| &portal.state) {
            Some(State::Distributed(run)) => {
                describe_rows(self.socket.out(), run.columns(), &run.bound.formats, no_data)
            }
            Some(State::Command(bound)) => {
                let (prepared, formats) = (Arc::clone(&bound.prepared), bound.formats.clone());
                let description = self.description_of(&prepared).await?;
                describe_rows(self.socket.out(), description.columns.as_deref(), &formats, no_data);
            }
            _ => {
                self.check_not_failed(None)?;
                describe_rows(self.socket.out(), None, &[], no_data);
            }
        }
        Ok(())
    }

    /// A portal that the router does not know may be a cursor that a function opened.
    #[inline]
    async fn relay_to_portal(&mut self, name: &[u8]) -> Result<&mut Participant> {
        let shard = match self.portals.get(name).map(|portal| &portal.state) {
            Some(State::Relayed(relayed)) => Some(relayed.shard),
            _ => self.shard_of_unknown_cursor().filter(|_| !name.is_empty()),
        };
        let shard = shard.ok_or_else(|| portal::missing("portal", name))?;
        self.check_not_failed(None)?;
        if self.relaying != Some(shard) {
            Box::pin(self.enter()).await?;
            Box::pin(self.relay_to(Some(shard), Access::Read)).await?;
        }
        self.txn.participant(shard)
    }

    #[inline]
    pub(super) async fn execute(&mut self, name: &[u8], max_rows: u32) -> Result<()> {
        if let Some(tag) = self.run_portal(name, max_rows).await? {
            backend::complete(self.socket.out(), &tag);
        }
        Ok(())
    }

    /// Returns the command tag, unless a shard sends its own or the portal is suspended.
    #[inline]
    pub(super) async fn run_portal(&mut self, name: &[u8], max_rows: u32) -> Result<Option<String>> {
        if self.portals.get(name).is_some_and(|portal| !matches!(portal.state, State::Relayed(_))) {
            return Box::pin(self.run_own_portal(name, max_rows)).await;
        }
        let shard = self.relay_to_portal(name).await?.shard;
        let participant = self.txn.participant(shard)?;
        let Some(Portal { state, .. }) = self.portals.get_mut(name) else {
            participant.execute(name, max_rows, &[Format::Binary], ReplyAction::Keep);
            return Ok(None);
        };
        let State::Relayed(relayed) = state else { return Ok(None) };
        participant.execute(name, max_rows, &relayed.formats, ReplyAction::Keep);
        let session_effects = relayed.session_effects.take();
        if relayed.incidental && max_rows == 0 {
            participant.close(Subject::Portal, name, ReplyAction::Swallow);
            *state = State::Spent;
        }
        if let Some(session_effects) = session_effects {
            Box::pin(self.drain()).await?;
            Box::pin(self.follow(shard, &session_effects)).await?;
        }
        Ok(None)
    }

    async fn run_own_portal(&mut self, name: &[u8], max_rows: u32) -> Result<Option<String>> {
        self.drain().await?;
        let mut portal = self.portals.take(name).ok_or_else(|| portal::missing("portal", name))?;
        let cannot_run = || {
            Error::new(
                sqlstate::OBJECT_NOT_IN_PREREQUISITE_STATE,
                format!("portal \"{}\" cannot be run", String::from_utf8_lossy(name)),
            )
        };
        match std::mem::replace(&mut portal.state, State::Spent) {
            State::Command(bound) if bound.prepared.is_empty() => {
                self.portals.put(name, Portal { state: State::Command(bound), ..portal });
                self.reply(backend::EMPTY_QUERY).map(|()| None)
            }
            State::Command(bound) => {
                // Put back first, since the command may end the transaction and its portals.
                self.portals.put(name, portal);
                self.check_not_failed(bound.prepared.command.as_ref())?;
                let command = bound.prepared.command.as_ref().ok_or_else(cannot_run)?;
                self.hints.read_comments(&bound.prepared)?;
                self.run_command(command, &bound.prepared.statement(), Some(&bound)).await
            }
            State::Distributed(run) if matches!(run.progress, Progress::Done) && run.columns().is_none() => {
                Err(cannot_run())
            }
            State::Distributed(mut run) => {
                self.check_not_failed(None)?;
                let tag = self.execute_run(&mut run, max_rows).await?;
                self.portals.put(name, Portal { state: State::Distributed(run), ..portal });
                Ok(tag)
            }
            State::Relayed(_) | State::Spent => {
                self.portals.put(name, portal);
                self.check_not_failed(None).and(Err(cannot_run()))
            }
        }
    }

    pub(super) async fn close(&mut self, subject: Subject, name: &[u8]) -> Result<()> {
        // An error in what is still owed would have this Close skipped.
        self.drain().await?;
        match subject {
            Subject::Statement => self.statements.remove(name),
            Subject::Portal => self.close_portal(name).await?,
        }
        self.reply(backend::CLOSE_COMPLETE)
    }
}

fn describe_rows(out: &mut bytes::BytesMut, columns: Option<&[Column]>, formats: &[Format], no_data: ReplyAction) {
    match columns {
        Some(columns) => backend::row_description(out, columns, formats),
        None if no_data == ReplyAction::Keep => out.put_slice(backend::NO_DATA),
        None => {}
    }
}
