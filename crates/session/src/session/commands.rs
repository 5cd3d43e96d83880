//! Carries out the statements about the session, with Postgres's own tags, warnings and errors.

use futures_util::FutureExt;

use super::Session;
use crate::listener::Listener;
use crate::portal::{BoundStatement, PortalLife};
use crate::{hints, prepared};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardSet;
use shardwire_base::sqlstate;
use shardwire_engine::{keys, planning};
use shardwire_sql::command::{Command, Discard};
use shardwire_sql::lexer::Statement;
use shardwire_txn::block::{BlockState, Deferred};
use shardwire_txn::settings::SettingScope;
use shardwire_txn::snapshot::Isolation;

/// Postgres takes payloads shorter than this.
const PAYLOAD_LIMIT: usize = 8000;

impl Session {
    /// Returns the command tag. `bound` is there if the command came by the extended protocol.
    #[inline]
    pub(super) async fn run_command(
        &mut self,
        command: &Command,
        statement: &Statement<'_>,
        bound: Option<&BoundStatement>,
    ) -> Result<Option<String>> {
        self.batch.relaying = None;
        Ok(Some(match command {
            Command::Begin { isolation, tag } if self.txn.block() != BlockState::Explicit => {
                self.txn.begin(statement.sql(), isolation.as_deref().map(Isolation::named)).await?;
                (*tag).to_owned()
            }
            Command::Commit { chain: false } if self.txn.block() == BlockState::Explicit => {
                self.commit().await?;
                "COMMIT".to_owned()
            }
            _ => Box::pin(self.run_rare_command(command, statement, bound)).await?,
        }))
    }

    async fn run_rare_command(
        &mut self,
        command: &Command,
        statement: &Statement<'_>,
        bound: Option<&BoundStatement>,
    ) -> Result<String> {
        let sql = statement.sql();
        if !command.leaves_failure() {
            self.enter().await?;
            if self.txn.owes_snapshots() {
                self.use_shards(&ShardSet::default(), statement, None).await?;
            }
        }
        let needs_block = matches!(command, Command::Declare(_) | Command::Set { local: true, .. });
        if needs_block && self.pipeline_is_block() {
            self.txn.begin_implicit();
        }
        let tag = match command {
            Command::Commit { chain } => self.end_block(true, *chain).await?,
            Command::Rollback { chain } => self.end_block(false, *chain).await?,
            Command::Savepoint(name) => self.txn.savepoint(name).await.map(|()| "SAVEPOINT")?,
            Command::Release(name) => self.txn.release_savepoint(name).await.map(|()| "RELEASE")?,
            Command::RollbackTo(name) => {
                let serial = self.txn.roll_back_to(name).await?;
                self.portals.retain(|portal| portal.serial < serial);
                "ROLLBACK"
            }
            Command::SetMode { isolation } => {
                self.warn_outside_block("SET TRANSACTION");
                self.txn.set_mode(sql, isolation.as_deref().map(Isolation::named)).await.map(|()| "SET")?
            }
            Command::SetConstraints => {
                self.warn_outside_block("SET CONSTRAINTS");
                if keys::has_deferred(&self.txn) {
                    self.socket.unless_gone(keys::check_deferred(Some(sql), &mut self.txn)).await?;
                }
                self.txn.set_constraints(sql).await?;
                if self.has_deferred_triggers() {
                    Box::pin(self.fire_deferred(false)).await?;
                }
                "SET CONSTRAINTS"
            }
            Command::Set { names, local } if hints::is_setting(names) => {
                let scope = self.scope(*local);
                self.hints.set(statement, names, scope, &mut self.txn).await.map(|()| "SET")?
            }
            Command::Set { names, local } => {
                let scope = self.scope(*local);
                self.txn.set(sql, names, scope).await.map(|()| "SET")?
            }
            Command::Reset { name, local, tag } => {
                let scope = self.scope(*local);
                self.txn.reset(sql, name.as_ref().map(std::slice::from_ref), scope).await.map(|()| *tag)?
            }
            Command::Discard(what) => self.discard(*what).await?,
            Command::Prepare { name, types, body } => self
                .sql_prepare(name, statement.slice(types.clone()), statement.slice(body.clone()), statement.text)
                .await
                .map(|()| "PREPARE")?,
            Command::Deallocate(name) => self.deallocate(name.as_deref())?,
            Command::Declare(declare) => self.declare(declare, statement, bound).await.map(|()| "DECLARE CURSOR")?,
            Command::Fetch { cursor, direction, returns_rows } => {
                return self.fetch(cursor, *direction, *returns_rows, bound.map_or(&[], |bound| &bound.formats)).await;
            }
            Command::Close(name) => self.close_cursors(name.as_deref()).await?,
            Command::Listen(channel) => self.defer(Deferred::Listen(channel.clone()), "LISTEN"),
            Command::Unlisten(channel) => self.defer(Deferred::Unlisten(channel.clone()), "UNLISTEN"),
            Command::Notify { payload_bytes: PAYLOAD_LIMIT.. } => {
                return Err(Error::new(sqlstate::INVALID_PARAMETER_VALUE, "payload string too long"));
            }
            Command::Notify { .. } => self.defer(Deferred::Notify(sql.to_owned()), "NOTIFY"),
            Command::Begin { isolation, tag } => {
                self.socket.warn(
                    Error::new(sqlstate::ACTIVE_SQL_TRANSACTION, "there is already a transaction in progress"),
                    self.txn.settings(),
                );
                self.txn.set_mode(sql, isolation.as_deref().map(Isolation::named)).await.map(|()| *tag)?
            }
            Command::Execute { name, .. } => return Err(prepared::missing(name.as_bytes())),
            Command::Show => return Err(Error::internal("a command took the wrong path")),
            Command::SetSnapshot(id) => {
                self.warn_outside_block("SET TRANSACTION");
                self.socket.unless_gone(self.txn.import_snapshots(id)).await.map(|()| "SET")?
            }
            Command::TwoPhase | Command::Malformed => {
                let error = planning::prefer_server_error(sql, &[], &mut self.txn, refusal(command));
                return Err(self.socket.unless_gone(error.map(Ok)).await?);
            }
        };
        self.follow_encoding();
        Ok(tag.to_owned())
    }

    fn defer(&mut self, action: Deferred, tag: &'static str) -> &'static str {
        self.txn.defer(action);
        tag
    }

    fn scope(&mut self, local: bool) -> SettingScope {
        if !local {
            return SettingScope::Session;
        }
        self.warn_outside_block("SET LOCAL");
        SettingScope::Local
    }

    /// Whether Postgres would be in a block. The router also opens one for its own steps, which lasts until the Sync.
    pub(super) fn is_in_clients_block(&self) -> bool {
        match self.txn.block() {
            BlockState::None => false,
            BlockState::Implicit => {
                self.batch.is_simple_query || self.pipeline_is_block() || self.routines.state.is_running()
            }
            BlockState::Explicit | BlockState::Failed => true,
        }
    }

    /// From version 18 on, the later statements of a pipeline are in a block, like those of one message.
    fn pipeline_is_block(&self) -> bool {
        self.batch.is_pipeline && self.txn.settings().server_version() >= Some(18)
    }

    fn warn_outside_block(&mut self, statement: &str) {
        if !self.is_in_clients_block()
            && let Err(warning) = self.txn.require_block(statement)
        {
            self.socket.warn(warning, self.txn.settings());
        }
    }

    async fn end_block(&mut self, commit: bool, chain: bool) -> Result<&'static str> {
        let commits = commit && self.txn.block() != BlockState::Failed;
        if chain {
            self.txn.require_block(if commit { "COMMIT AND CHAIN" } else { "ROLLBACK AND CHAIN" })?;
        } else if self.txn.require_block("").is_err() {
            self.socket.warn(
                Error::new(sqlstate::NO_ACTIVE_SQL_TRANSACTION, "there is no transaction in progress"),
                self.txn.settings(),
            );
        }
        let modes = chain.then(|| self.txn.modes());
        if commits {
            self.commit().await?;
        } else {
            self.roll_back().await?;
        }
        modes.into_iter().for_each(|modes| self.txn.chain(modes));
        Ok(if commits { "COMMIT" } else { "ROLLBACK" })
    }

    async fn discard(&mut self, what: Discard) -> Result<&'static str> {
        Ok(match what {
            Discard::Plans => "DISCARD PLANS",
            Discard::Sequences => {
                self.txn.forget_sequence_values();
                "DISCARD SEQUENCES"
            }
            Discard::Temporary => self.txn.clear_pinned("DISCARD TEMP").await.map(|()| "DISCARD TEMP")?,
            Discard::All if self.txn.in_block() || !self.txn.participants().is_empty() => {
                return Err(Error::new(
                    sqlstate::ACTIVE_SQL_TRANSACTION,
                    "DISCARD ALL cannot run inside a transaction block",
                ));
            }
            Discard::All => {
                self.portals.retain(|portal| portal.life == PortalLife::Transaction);
                self.txn.discard_hidden_state();
                for sql in ["CLOSE ALL", "SELECT pg_catalog.pg_advisory_unlock_all()", "DISCARD TEMP"] {
                    self.txn.clear_pinned(sql).await?;
                }
                self.txn.forget_sequence_values();
                self.txn.discard_settings();
                self.statements.remove_named();
                self.listener = Listener::default();
                self.commit().await.map(|()| "DISCARD ALL")?
            }
        })
    }
}

fn refusal(command: &Command) -> Error {
    match command {
        Command::TwoPhase => Error::refused(
            "PREPARE TRANSACTION, COMMIT PREPARED and ROLLBACK PREPARED are not supported",
            "Use COMMIT: the router itself commits atomically over all shards.",
        ),
        _ => Error::refused("this form of the statement is not supported", "Write it with plain names and numbers."),
    }
}
