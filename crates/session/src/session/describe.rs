//! Handles the extended protocol's Describe message, for statements and portals.

use std::sync::Arc;

use bytes::BufMut;

use super::Session;
use crate::portal::PortalState;
use crate::prepared::Prepared;
use shardwire_base::error::Result;
use shardwire_base::wire::frontend::Subject;
use shardwire_base::wire::{Column, Description, Format, backend};
use shardwire_cluster::connection::{Reply, ReplyAction};
use shardwire_sql::command::Command;

impl Session {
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

    /// `no_data` says whether the client gets a `NoData` if the portal returns no rows.
    #[inline]
    pub(super) async fn describe_portal(&mut self, name: &[u8], no_data: ReplyAction) -> Result<()> {
        match self.portals.get(name).map(|portal| &portal.state) {
            Some(PortalState::Command(bound)) if !matches!(bound.prepared.command, Some(Command::Fetch { .. })) => {
                return if no_data == ReplyAction::Keep { self.reply(backend::NO_DATA) } else { Ok(()) };
            }
            Some(PortalState::Command(_) | PortalState::Distributed(_) | PortalState::Spent) => {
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
        let Some(shard) = self.batch.relaying else { return Ok(()) };
        if let Reply::Columns(columns) = self.socket.unless_gone(self.txn.participant(shard)?.reply()).await? {
            describe_rows(self.socket.out(), columns.as_deref(), &[], ReplyAction::Swallow);
        }
        Ok(())
    }

    async fn describe_own_portal(&mut self, name: &[u8], no_data: ReplyAction) -> Result<()> {
        self.drain().await?;
        match self.portals.get(name).map(|portal| &portal.state) {
            Some(PortalState::Distributed(run)) => {
                describe_rows(self.socket.out(), run.columns(), &run.bound.formats, no_data)
            }
            Some(PortalState::Command(bound)) => {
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

    /// The statement's parameters and columns. Afterwards no shard owes the client a reply.
    pub(super) async fn description_of(&mut self, prepared: &Prepared) -> Result<Arc<Description>> {
        self.drain().await?;
        if let Some(description) = prepared.description() {
            return Ok(Arc::clone(description));
        }
        let returning = |columns| Arc::new(Description { parameter_types: prepared.types().to_vec(), columns });
        let description = match &prepared.command {
            // What `EXECUTE` and `FETCH` return depends on what their names refer to now, so their descriptions are not
            // cached.
            Some(Command::Execute { name, before, .. }) if before.is_empty() => {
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
}

fn describe_rows(out: &mut bytes::BytesMut, columns: Option<&[Column]>, formats: &[Format], no_data: ReplyAction) {
    match columns {
        Some(columns) => backend::row_description(out, columns, formats),
        None if no_data == ReplyAction::Keep => out.put_slice(backend::NO_DATA),
        None => {}
    }
}
