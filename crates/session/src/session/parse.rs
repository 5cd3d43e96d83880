//! Parse. A named statement is checked by Postgres at once. The unnamed one waits for its Bind to pick a shard.

use std::sync::Arc;

use super::Session;
use crate::prepared::{Naming, Prepared};
use shardwire_base::error::Result;
use shardwire_base::wire::backend;
use shardwire_catalog::FIRST_USER_OID;
use shardwire_sql::command::Command;
use shardwire_sql::lexer::{Lexed, OwnedStatement};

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
        let prepared = match self.service.common.statements.get(sql, &types).filter(|_| name.is_empty()) {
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
        self.batch.parse_owed =
            !prepared.is_empty() && prepared.command.as_ref().is_none_or(Command::needs_postgres_to_parse);
        self.statements.unnamed = Some(prepared);
        if self.batch.parse_owed { Ok(()) } else { self.reply(backend::PARSE_COMPLETE) }
    }

    fn read_statement(&self, name: &[u8], sql: &str, types: Vec<u32>) -> Result<Arc<Prepared>> {
        let lexed = Lexed::new(sql)?;
        let naming = if name.is_empty() { Naming::Unnamed } else { Naming::Named };
        let prepared = Prepared::new(OwnedStatement::from_lexed(lexed)?, types, naming);
        if naming == Naming::Unnamed {
            self.service.common.statements.keep(&prepared);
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
        self.batch.parse_owed = false;
        let prepared = self.statements.get_to_describe(b"")?;
        self.description_of(&prepared).await.inspect_err(|_| self.statements.unnamed = None)?;
        self.reply(backend::PARSE_COMPLETE)
    }
}
