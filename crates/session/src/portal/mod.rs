//! A client's portals. As in Postgres, SQL cursors are portals too.

mod cursor;
mod held;
mod plan_run;
mod position;

use std::sync::Arc;
use std::time::SystemTime;

use foldhash::HashMap;

pub use self::plan_run::{PlanRun, RunContext};
use super::prepared::Prepared;
use super::session_effects::SessionEffects;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::sqlstate;
use shardwire_base::wire::frontend::Formats;
use shardwire_base::wire::{Column, Parameter};
use shardwire_planner::Arguments;
use shardwire_sql::command::Declare;
use shardwire_sql::lexer::{OwnedStatement, Statement};

pub struct Portal {
    /// Compared with a savepoint's serial, this tells whether `ROLLBACK TO` closes the portal.
    pub serial: u64,
    pub life: PortalLife,
    pub state: PortalState,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PortalLife {
    Transaction,
    /// `WITH HOLD`, in a transaction that has yet to commit.
    HeldOnCommit,
    Held,
}

pub enum PortalState {
    Relayed(Relayed),
    /// A session command or an empty statement, which the router runs at Execute.
    Command(Box<BoundStatement>),
    Distributed(Box<PlanRun>),
    /// It has run, and cannot run again.
    Spent,
}

/// A portal that lives on one shard, under the client's own name for it.
pub struct Relayed {
    pub shard: ShardId,
    /// Empty unless values in the rows may need their OIDs translated.
    pub formats: Formats,
    pub session_effects: Option<Box<SessionEffects>>,
    /// The statement only reads or changes settings, so once it has run the transaction need not keep its connection.
    pub incidental: bool,
    /// The fingerprint of the settings that chose its shard, if any did.
    pub chosen_by: Option<u128>,
}

/// A statement with its parameters and result formats.
#[derive(Clone)]
pub struct BoundStatement {
    pub prepared: Arc<Prepared>,
    pub parameters: Vec<Parameter>,
    pub formats: Formats,
}

impl BoundStatement {
    #[inline]
    pub fn arguments<'a>(&'a self, statement: &'a Statement<'a>) -> Arguments<'a> {
        Arguments { statement, parameters: &self.parameters, types: self.prepared.types() }
    }

    /// Puts a rewritten statement in place of the client's. The parameters beyond the client's own are texts.
    pub fn replace(&mut self, source: OwnedStatement, parameters: Vec<Parameter>) {
        self.prepared = self.prepared.rewritten(source, parameters.len().saturating_sub(self.parameters.len()));
        self.parameters = parameters;
    }

    /// Checks the numbers of parameters and result formats, as Postgres does at Bind.
    pub fn check_counts(&self, required: usize, columns: Option<&[Column]>) -> Result<()> {
        let (given, formats) = (self.parameters.len(), self.formats.len());
        if given != required {
            let message =
                format!("bind message supplies {given} parameters, but prepared statement requires {required}");
            return Err(Error::protocol(message));
        }
        match columns.map(<[_]>::len) {
            Some(columns) if formats > 1 && formats != columns => Err(Error::protocol(format!(
                "bind message has {formats} result formats but query has {columns} columns"
            ))),
            _ => Ok(()),
        }
    }
}

#[derive(Default)]
pub struct Portals {
    unnamed: Option<Portal>,
    named: HashMap<Box<[u8]>, Portal>,
    /// Named portals that may not have started yet.
    pending: Vec<Box<[u8]>>,
    /// By name, for `pg_cursors`. Some may have been closed since.
    declared: HashMap<Box<[u8]>, DeclaredCursor>,
}

pub struct DeclaredCursor {
    pub declare: Declare,
    pub text: String,
    pub created: SystemTime,
    serial: u64,
}

impl Portals {
    pub fn get(&self, name: &[u8]) -> Option<&Portal> {
        if name.is_empty() { self.unnamed.as_ref() } else { self.named.get(name) }
    }

    pub fn get_mut(&mut self, name: &[u8]) -> Option<&mut Portal> {
        if name.is_empty() { self.unnamed.as_mut() } else { self.named.get_mut(name) }
    }

    pub fn take(&mut self, name: &[u8]) -> Option<Portal> {
        if name.is_empty() { self.unnamed.take() } else { self.named.remove(name) }
    }

    pub fn put(&mut self, name: &[u8], portal: Portal) {
        if name.is_empty() {
            self.unnamed = Some(portal);
            return;
        }
        if matches!(&portal.state, PortalState::Distributed(run) if run.is_pending()) {
            self.pending.push(name.into());
        }
        self.named.insert(name.into(), portal);
    }

    /// Notes how the portal of this name was declared.
    pub fn note_declared(&mut self, declare: &Declare, text: &str) {
        let Some(serial) = self.get(declare.name.as_bytes()).map(|portal| portal.serial) else { return };
        if self.declared.len() >= 2 * self.named.len() {
            self.declared.retain(|name, _| self.named.contains_key(name));
        }
        let cursor = DeclaredCursor { declare: declare.clone(), text: text.into(), created: SystemTime::now(), serial };
        self.declared.insert(declare.name.as_bytes().into(), cursor);
    }

    pub fn declared(&self) -> impl Iterator<Item = (&Portal, &DeclaredCursor)> {
        let open = self.declared.iter().filter_map(|(name, cursor)| Some((self.named.get(name)?, cursor)));
        open.filter(|(portal, cursor)| portal.serial == cursor.serial)
    }

    pub fn check_free(&self, name: &[u8], limit: usize) -> Result<()> {
        if self.named.contains_key(name) {
            return Err(Error::new(
                sqlstate::DUPLICATE_CURSOR,
                format!("cursor \"{}\" already exists", String::from_utf8_lossy(name)),
            ));
        }
        if self.named.len() >= limit {
            let error = Error::new(
                sqlstate::PROGRAM_LIMIT_EXCEEDED,
                format!("a client may keep {limit} portals and cursors open"),
            );
            return Err(error.with_hint("Close some, or raise max_prepared_statements."));
        }
        Ok(())
    }

    /// Starts the distributed reads that are bound and have not run: a portal sees the data as of its Bind.
    pub async fn start_pending(&mut self, cx: &mut RunContext<'_>) -> Result<()> {
        for name in std::mem::take(&mut self.pending) {
            let Some(mut portal) = self.take(&name) else { continue };
            if let PortalState::Distributed(run) = &mut portal.state
                && run.is_pending()
                && run.is_read()
            {
                run.start(true, cx).await?;
                run.pause(cx).await?;
            }
            self.put(&name, portal);
        }
        Ok(())
    }

    #[inline]
    pub fn has_work_before_commit(&mut self) -> bool {
        self.all().any(|Portal { state, life, .. }| {
            matches!(state, PortalState::Distributed(run) if run.is_unfinished_write() || *life == PortalLife::HeldOnCommit)
        })
    }

    /// Runs every open plan to its end: a write must be whole even if the client read only some of what it returned,
    /// and a cursor `WITH HOLD` must store its rows.
    pub async fn finish_runs(&mut self, cx: &mut RunContext<'_>) -> Result<()> {
        for name in self.names().into_iter().chain([Box::default()]) {
            let Some(mut portal) = self.take(&name) else { continue };
            match &mut portal.state {
                PortalState::Distributed(run) if portal.life == PortalLife::HeldOnCommit => run.hold(cx).await?,
                PortalState::Distributed(run) => _ = run.finish(cx).await?,
                _ => {}
            }
            self.put(&name, portal);
        }
        Ok(())
    }

    pub fn has_named(&self) -> bool {
        !self.named.is_empty()
    }

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    pub fn names(&self) -> Vec<Box<[u8]>> {
        self.named.keys().cloned().collect()
    }

    pub fn all(&mut self) -> impl Iterator<Item = &mut Portal> {
        self.unnamed.iter_mut().chain(self.named.values_mut())
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&mut Portal) -> bool) {
        self.unnamed.take_if(|portal| !keep(portal));
        self.named.retain(|_, portal| keep(portal));
    }

    /// In a failed block, portals keep their names and nothing else.
    pub fn fail_transaction(&mut self) {
        self.pending.clear();
        self.all()
            .filter(|portal| portal.life != PortalLife::Held)
            .for_each(|portal| portal.state = PortalState::Spent);
    }

    pub fn end_transaction(&mut self, committed: bool) {
        self.pending.clear();
        self.retain(|portal| {
            if committed && portal.life == PortalLife::HeldOnCommit {
                portal.life = PortalLife::Held;
            }
            portal.life == PortalLife::Held
        });
    }
}

pub fn cannot_run(name: &[u8]) -> Error {
    let message = format!("portal \"{}\" cannot be run", String::from_utf8_lossy(name));
    Error::new(sqlstate::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
}

pub fn missing(kind: &str, name: &[u8]) -> Error {
    Error::new(sqlstate::INVALID_CURSOR_NAME, format!("{kind} \"{}\" does not exist", String::from_utf8_lossy(name)))
}
