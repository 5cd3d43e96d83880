//! `BEGIN`, its modes and savepoints: run on the shards that have joined, and kept for those that join later.

use futures_util::future::try_join_all;

use super::{Transaction, View};
use crate::participant::{Participant, PinLevel};
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_base::wire::backend::Status;
use shardwire_cluster::connection::ReplyAction;
use shardwire_sql::quote;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Block {
    None,
    /// Several statements of one message, which commit together.
    Implicit,
    Explicit,
    Failed,
}

/// How long a snapshot lasts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    PerStatement,
    PerTransaction,
}

impl Isolation {
    /// From the level's name, or its first word.
    pub fn named(level: &str) -> Self {
        let is_read = level.get(..4).is_some_and(|start| start.eq_ignore_ascii_case("read"));
        if is_read { Self::PerStatement } else { Self::PerTransaction }
    }
}

pub struct Modes(Vec<Step>, Option<Isolation>);

pub(super) enum Step {
    Begin(String),
    /// `SET TRANSACTION`, which a chained transaction inherits.
    Mode(String),
    /// `SET CONSTRAINTS`.
    Constraints(String),
    Savepoint(Box<Savepoint>),
}

pub(super) struct Savepoint {
    name: String,
    serial: u64,
    view: View,
    deferred: usize,
}

impl Step {
    pub(super) fn saved_view(&mut self) -> Option<&mut View> {
        if let Self::Savepoint(savepoint) = self { Some(&mut savepoint.view) } else { None }
    }

    pub(super) fn replay(&self, participant: &mut Participant) {
        match self {
            Self::Begin(sql) => participant.begin(sql),
            Self::Mode(sql) | Self::Constraints(sql) => participant.run(sql),
            Self::Savepoint(savepoint) => participant.run(&format!("SAVEPOINT {}", quote::name(&savepoint.name))),
        }
    }
}

impl Transaction {
    /// Makes the coming statements one transaction, as Postgres does with those of one message.
    pub fn begin_implicit(&mut self) {
        if self.block == Block::None {
            self.block = Block::Implicit;
            self.open_blocks();
        }
    }

    pub(super) fn open_blocks(&mut self) {
        self.participants
            .iter_mut()
            .filter(|participant| participant.status() == Status::Idle)
            .for_each(|participant| participant.begin("BEGIN"));
    }

    /// `sql` is the client's `BEGIN`, with its modes.
    pub async fn begin(&mut self, sql: &str, isolation: Option<Isolation>) -> Result<()> {
        if !self.participants.is_empty() {
            self.participants.iter_mut().for_each(|participant| participant.begin(sql));
            Box::pin(self.settle_all()).await?;
        }
        self.prologue.push(Step::Begin(sql.to_owned()));
        self.isolation = isolation.or(self.isolation);
        self.block = Block::Explicit;
        Ok(())
    }

    /// Runs a `SET TRANSACTION`.
    pub async fn set_mode(&mut self, sql: &str, isolation: Option<Isolation>) -> Result<()> {
        self.run_everywhere(sql).await?;
        self.prologue.push(Step::Mode(sql.to_owned()));
        self.isolation = isolation.or(self.isolation);
        Ok(())
    }

    pub async fn set_constraints(&mut self, sql: &str) -> Result<()> {
        self.run_everywhere(sql).await?;
        self.prologue.push(Step::Constraints(sql.to_owned()));
        Ok(())
    }

    /// Before any shard has joined, a borrowed connection says whether the statement is valid.
    async fn run_everywhere(&mut self, sql: &str) -> Result<()> {
        if self.participants.is_empty() {
            return self.try_out(|connection| connection.run(sql)).await.map(drop);
        }
        self.open_blocks();
        self.broadcast(sql).await
    }

    pub async fn savepoint(&mut self, name: &str) -> Result<()> {
        self.require_block("SAVEPOINT")?;
        self.broadcast(&format!("SAVEPOINT {}", quote::name(name))).await?;
        let (serial, view) = (self.next_serial(), self.view.clone());
        let savepoint = Savepoint { name: name.to_owned(), serial, view, deferred: self.deferred.len() };
        self.prologue.push(Step::Savepoint(Box::new(savepoint)));
        Ok(())
    }

    pub async fn release_savepoint(&mut self, name: &str) -> Result<()> {
        self.require_block("RELEASE SAVEPOINT")?;
        let (at, _) = self.find_savepoint(name)?;
        self.broadcast(&format!("RELEASE {}", quote::name(name))).await?;
        let later = self.prologue.split_off(at);
        // Postgres drops a mode with the subtransaction that set it, even one that succeeds.
        self.prologue.extend(later.into_iter().filter(|step| matches!(step, Step::Constraints(_))));
        Ok(())
    }

    /// Returns the savepoint's serial: portals with a greater one are gone.
    pub async fn roll_back_to(&mut self, name: &str) -> Result<u64> {
        self.require_block("ROLLBACK TO SAVEPOINT")?;
        let (at, savepoint) = self.find_savepoint(name)?;
        let (serial, view, deferred) = (savepoint.serial, savepoint.view.clone(), savepoint.deferred);
        self.broadcast(&format!("ROLLBACK TO {}", quote::name(name))).await?;
        self.participants
            .iter_mut()
            .filter(|participant| participant.settings.is_none())
            .for_each(Participant::forget_settings);
        self.prologue.truncate(at + 1);
        self.deferred.truncate(deferred);
        (self.view, self.block) = (view, Block::Explicit);
        Ok(serial)
    }

    /// What a transaction that follows by `AND CHAIN` inherits.
    pub fn modes(&self) -> Modes {
        let inherit = |step: &Step| match step {
            Step::Begin(sql) => Some(Step::Begin(sql.clone())),
            Step::Mode(sql) => Some(Step::Mode(sql.clone())),
            _ => None,
        };
        Modes(self.prologue[..self.first_savepoint()].iter().filter_map(inherit).collect(), self.isolation)
    }

    pub fn chain(&mut self, modes: Modes) {
        (self.prologue, self.isolation, self.block) = (modes.0, modes.1, Block::Explicit);
    }

    /// Closes the connections, whose state is unknown after a panic. Shards then roll back all that is not prepared, so
    /// no savepoint is left. Fails if one of them held something that outlives the transaction.
    pub fn abandon(&mut self) -> Result<()> {
        let was_pinned = self.participants.iter().any(|participant| participant.pin_level >= PinLevel::Pinned);
        self.watch = None;
        self.participants.drain(..).for_each(|mut participant| participant.spoil());
        self.prologue.truncate(self.first_savepoint());
        if was_pinned { Err(super::pins::lost("the router had an internal error")) } else { Ok(()) }
    }

    pub fn has_savepoint(&self) -> bool {
        self.first_savepoint() < self.prologue.len()
    }

    pub(super) fn first_savepoint(&self) -> usize {
        self.prologue.iter().position(|step| matches!(step, Step::Savepoint(_))).unwrap_or(self.prologue.len())
    }

    pub fn require_block(&self, statement: &str) -> Result<()> {
        match self.block {
            Block::Explicit | Block::Failed => Ok(()),
            _ => Err(Error::new(
                sqlstate::NO_ACTIVE_SQL_TRANSACTION,
                format!("{statement} can only be used in transaction blocks"),
            )),
        }
    }

    fn find_savepoint(&self, name: &str) -> Result<(usize, &Savepoint)> {
        let found = self.prologue.iter().enumerate().rev().find_map(|(at, step)| match step {
            Step::Savepoint(savepoint) if savepoint.name == name => Some((at, &**savepoint)),
            _ => None,
        });
        found.ok_or_else(|| {
            Error::new(sqlstate::S_E_INVALID_SPECIFICATION, format!("savepoint \"{name}\" does not exist"))
        })
    }

    async fn broadcast(&mut self, sql: &str) -> Result<()> {
        self.participants.iter_mut().for_each(|participant| participant.query(sql, ReplyAction::Swallow));
        self.settle_all().await
    }

    pub(super) async fn settle_all(&mut self) -> Result<()> {
        match &mut self.participants[..] {
            [only] => only.settle().await,
            participants => {
                Box::pin(try_join_all(participants.iter_mut().map(|participant| participant.settle()))).await.map(drop)
            }
        }
    }
}
