//! A client's portals. As in Postgres, SQL cursors are portals too.

use std::sync::Arc;

use bytes::Bytes;
use foldhash::HashMap;

use super::plan_cache::Distribution;
use super::prepared::Prepared;
use super::spool::Spool;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::sqlstate;
use shardwire_base::wire::frontend::Formats;
use shardwire_base::wire::{Column, Parameter};
use shardwire_engine::read::Budget;
use shardwire_engine::rows::Rows;
use shardwire_planner::Route;

pub struct Portal {
    /// Orders the portal among savepoints.
    pub serial: u64,
    pub life: Life,
    pub state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Life {
    Transaction,
    /// `WITH HOLD`, in a transaction that has yet to commit.
    HeldOnCommit,
    Held,
}

pub enum State {
    Relayed(Relayed),
    /// A session command or an empty statement, which the router runs at Execute.
    Command(Box<Bound>),
    Distributed(Box<Run>),
    Spent,
}

/// A portal that lives on one shard, under the client's own name for it.
pub struct Relayed {
    pub shard: ShardId,
    /// Empty unless values in the rows may need their OIDs translated.
    pub formats: Formats,
    pub session_effects: Option<Box<SessionEffects>>,
    /// Once it has run, the transaction has no need of its connection.
    pub incidental: bool,
}

/// What the router must learn from Postgres after a statement has run.
pub struct SessionEffects {
    pub route: Arc<Route>,
    /// The name of each setting that `set_config` is called on, and whether locally, where those are known.
    pub calls: Vec<(Option<String>, Option<bool>)>,
}

pub struct Bound {
    pub prepared: Arc<Prepared>,
    pub parameters: Vec<Parameter>,
    pub formats: Formats,
}

pub struct Run {
    pub bound: Bound,
    pub route: Arc<Route>,
    pub distribution: Arc<Distribution>,
    pub progress: Progress,
    /// How many rows have been passed.
    pub position: i64,
    /// A `BINARY` cursor, which answers even a simple query in binary.
    pub declared_binary: bool,
    pub history: History,
}

/// What lets a cursor go back although it was not declared `SCROLL`.
pub enum History {
    /// It is a portal, was declared `NO SCROLL`, or locks its rows.
    Forbidden,
    Kept {
        rows: Vec<Bytes>,
        budget: Budget,
        is_past_end: bool,
    },
    /// The rows that were passed are too many to keep, or are stored with all the others.
    NotKept,
}

impl History {
    const MOST_BYTES: usize = 1 << 20;

    /// `None` is the end of the rows.
    pub fn note(&mut self, row: Option<&Bytes>) {
        let Self::Kept { rows, budget, is_past_end } = self else { return };
        *is_past_end = row.is_none();
        match row {
            Some(row) if budget.charge_if_spare(row.len() + size_of::<Bytes>(), Self::MOST_BYTES) => {
                rows.push(Bytes::copy_from_slice(row));
            }
            Some(_) => *self = Self::NotKept,
            None => {}
        }
    }
}

pub enum Progress {
    Pending,
    Open(Box<Rows>),
    /// All rows of a cursor that can scroll, or that outlives its transaction.
    Stored(Box<Spool>),
    Done,
}

impl Bound {
    /// What Postgres checks at Bind.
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

impl Run {
    pub fn columns(&self) -> Option<&[Column]> {
        self.distribution.description.as_ref()?.columns.as_deref()
    }
}

#[derive(Default)]
pub struct Portals {
    unnamed: Option<Portal>,
    named: HashMap<Box<[u8]>, Portal>,
    /// Named portals that may not have started yet.
    pending: Vec<Box<[u8]>>,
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
        if matches!(&portal.state, State::Distributed(run) if matches!(run.progress, Progress::Pending)) {
            self.pending.push(name.into());
        }
        self.named.insert(name.into(), portal);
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

    pub fn has_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    pub fn take_pending(&mut self) -> Vec<Box<[u8]>> {
        std::mem::take(&mut self.pending)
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
        self.all().filter(|portal| portal.life != Life::Held).for_each(|portal| portal.state = State::Spent);
    }

    pub fn end_transaction(&mut self, committed: bool) {
        self.pending.clear();
        self.retain(|portal| {
            if committed && portal.life == Life::HeldOnCommit {
                portal.life = Life::Held;
            }
            portal.life == Life::Held
        });
    }
}

pub fn missing(kind: &str, name: &[u8]) -> Error {
    Error::new(sqlstate::INVALID_CURSOR_NAME, format!("{kind} \"{}\" does not exist", String::from_utf8_lossy(name)))
}
