//! Handles the extended protocol's Execute and Close messages.

use super::Session;
use super::relay::Sent;
use crate::encoding::Exception;
use crate::portal::{self, Portal, PortalState};
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::wire::frontend::Subject;
use shardwire_base::wire::{Format, backend};
use shardwire_cluster::connection::ReplyAction;
use shardwire_sql::command::{Command, Direction};
use shardwire_txn::participant::Participant;

impl Session {
    /// Starts relaying to the shard that has this portal. One that the router does not know may be a cursor that a
    /// function opened.
    #[inline]
    pub(super) async fn relay_to_portal(&mut self, name: &[u8]) -> Result<&mut Participant> {
        let shard = match self.portals.get(name).map(|portal| &portal.state) {
            Some(PortalState::Relayed(relayed)) => Some(relayed.shard),
            _ => self.shard_of_unknown_cursor().filter(|_| !name.is_empty()),
        };
        let shard = shard.ok_or_else(|| portal::missing("portal", name))?;
        self.check_not_failed(None)?;
        if self.batch.relaying != Some(shard) {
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
        self.batch.is_pipeline = true;
        self.hand_over_statement_timer().await;
        if self.has_unfinished_statement() { Box::pin(self.finish_statement()).await } else { Ok(()) }
    }

    #[inline]
    pub(super) fn has_unfinished_statement(&self) -> bool {
        self.socket.converts() || self.batch.signal_targets.is_some()
    }

    /// Does the router's own part of a statement that a shard has run, before the next one starts.
    pub(super) async fn finish_statement(&mut self) -> Result<()> {
        self.drain().await?;
        self.socket.convert_replies()?;
        // A portal that was bound earlier may be fetched from next.
        if let Some(converter) = self.socket.converter().filter(|it| it.exception == Exception::ShowsEncoding) {
            converter.exception = Exception::None;
        }
        self.batch.signal_targets.take_if(|_| !self.txn.in_block());
        if self.batch.signal_targets.is_some() { self.send_signals().await } else { Ok(()) }
    }

    /// Returns the command tag, unless a shard sends its own or the portal is suspended.
    #[inline]
    pub(super) async fn run_portal(&mut self, name: &[u8], max_rows: u32) -> Result<Option<String>> {
        if self.portals.get(name).is_some_and(|portal| !matches!(portal.state, PortalState::Relayed(_))) {
            return Box::pin(self.run_own_portal(name, max_rows)).await;
        }
        let shard = self.relay_to_portal(name).await?.shard();
        if let Some(look_up) = self.batch.look_up.take_if(|_| name.is_empty()) {
            return Box::pin(self.execute_look_up(look_up, max_rows)).await;
        }
        let settings = self.txn.settings().fingerprint;
        let participant = self.txn.participant(shard)?;
        let Some(Portal { state, .. }) = self.portals.get_mut(name) else {
            participant.execute(name, max_rows, &[Format::Binary], ReplyAction::Keep);
            return Ok(None);
        };
        let PortalState::Relayed(relayed) = state else { return Ok(None) };
        if relayed.chosen_by.is_some_and(|then| then != settings) {
            let message = "the settings that chose the shard of the unnamed portal changed before it ran";
            return Err(Error::refused(message, "Change settings before the Bind, or give the portal a name."));
        }
        let session_effects = relayed.session_effects.take();
        if let Some(session_effects) = session_effects.as_ref().filter(|it| it.effects().changes_keys) {
            let (formats, source) = (relayed.formats.clone(), self.batch.checked_write.take_if(|_| name.is_empty()));
            let sent = Sent::Portal { name, max_rows, formats: &formats, source: source.as_deref() };
            let tag = Box::pin(self.relay_checked(shard, sent, session_effects.effects())).await?;
            return Box::pin(session_effects.follow(shard, &mut self.txn)).await.map(|()| tag);
        }
        participant.execute(name, max_rows, &relayed.formats, ReplyAction::Keep);
        if relayed.incidental && max_rows == 0 {
            participant.close(Subject::Portal, name, ReplyAction::Swallow);
            *state = PortalState::Spent;
        }
        if let Some(session_effects) = session_effects {
            Box::pin(self.drain()).await?;
            Box::pin(session_effects.follow(shard, &mut self.txn)).await?;
        }
        Ok(None)
    }

    pub(super) async fn run_own_portal(&mut self, name: &[u8], max_rows: u32) -> Result<Option<String>> {
        self.drain().await?;
        let mut portal = self.portals.take(name).ok_or_else(|| portal::missing("portal", name))?;
        let cannot_run = || portal::cannot_run(name);
        match std::mem::replace(&mut portal.state, PortalState::Spent) {
            PortalState::Command(bound) if bound.prepared.is_empty() => {
                self.portals.put(name, Portal { state: PortalState::Command(bound), ..portal });
                self.reply(backend::EMPTY_QUERY).map(|()| None)
            }
            PortalState::Command(bound) => {
                // The portal is put back first, since the command may end the transaction and close its portals.
                self.portals.put(name, portal);
                self.check_not_failed(bound.prepared.command.as_ref())?;
                let command = bound.prepared.command.as_ref().ok_or_else(cannot_run)?;
                if let Command::Fetch { direction: Direction::Count(count), returns_rows: true, .. } = command
                    && max_rows > 0
                    && count.unsigned_abs() > max_rows.into()
                {
                    let message =
                        "a row limit on the Execute of a FETCH is not supported for a cursor over several shards";
                    return Err(Error::refused(message, "Give the number of rows in the FETCH itself."));
                }
                self.hints.commented = bound.prepared.commented_hint()?;
                self.run_command(command, &bound.prepared.statement(), Some(&bound)).await
            }
            PortalState::Distributed(run) if run.is_spent() => Err(cannot_run()),
            PortalState::Distributed(mut run) => {
                self.check_not_failed(None)?;
                self.batch.relaying = None;
                if run.awaits_routines() {
                    let is_last = self.batch.is_simple_query || self.socket.sync_follows();
                    let is_alone = is_last && !self.txn.in_block() && self.txn.participants().is_empty();
                    Box::pin(self.run_routines(&mut run, is_alone)).await?;
                }
                run.cursor_row = run.cursor_use().map(|cursor| self.cursor_row(cursor)).transpose()?;
                let tag = self.execute_plan(&mut run, max_rows).await?;
                self.portals.put(name, Portal { state: PortalState::Distributed(run), ..portal });
                Ok(tag)
            }
            PortalState::Relayed(_) | PortalState::Spent => {
                self.portals.put(name, portal);
                self.check_not_failed(None).and(Err(cannot_run()))
            }
        }
    }

    pub(super) async fn close(&mut self, subject: Subject, name: &[u8]) -> Result<()> {
        // Earlier requests are answered first: if one of them fails, Postgres would skip this Close.
        self.drain().await?;
        match subject {
            Subject::Statement => self.statements.remove(name),
            Subject::Portal => self.close_portal(name).await?,
        }
        self.reply(backend::CLOSE_COMPLETE)
    }
}
