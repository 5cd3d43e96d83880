//! The client's transaction block: `BEGIN`, its modes and its savepoints, kept for the shards that join later.

use super::client_state::Revertible;
use super::participant::Participant;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::sqlstate;
use shardwire_base::wire::Parameter;
use shardwire_cluster::connection::ReplyAction;
use shardwire_sql::quote;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum BlockState {
    #[default]
    None,
    /// Several statements of one message, which commit together.
    Implicit,
    Explicit,
    Failed,
}

/// An action that takes effect only when the transaction commits.
#[derive(Clone)]
pub enum Deferred {
    /// The statement's text.
    Notify(String),
    Listen(String),
    /// `None` is every channel.
    Unlisten(Option<String>),
    /// The defaults of a role or a database changed. Only new connections see them, so the pooled ones are closed.
    Reconnect,
    /// This shard's outbox may hold checks of keys across shards, which must pass before the commit.
    CheckKeys(ShardId),
    /// The shards may have deferred triggers that the router runs.
    FireTriggers,
}

#[derive(Default)]
pub(crate) struct Block {
    pub state: BlockState,
    /// The statements that a connection replays when it joins the block.
    prologue: Vec<BlockStep>,
    pub deferred: Vec<Deferred>,
    serial: u64,
}

pub(crate) enum BlockStep {
    Begin(String),
    /// `SET TRANSACTION`, which a chained transaction inherits.
    Mode(String),
    /// `SET CONSTRAINTS`.
    Constraints(String),
    Savepoint(Box<Savepoint>),
    /// Has a shard count the moves of these tables' rows. It ends with the savepoint before it.
    WatchMoves(Parameter),
}

pub(crate) struct Savepoint {
    name: String,
    serial: u64,
    client: Revertible,
    /// How many actions had been deferred when the savepoint was set.
    deferred: usize,
}

impl BlockStep {
    pub fn replay(&self, participant: &mut Participant) {
        match self {
            Self::Begin(sql) => participant.begin(sql),
            Self::Mode(sql) | Self::Constraints(sql) => participant.run(sql),
            Self::Savepoint(savepoint) => participant.run(&format!("SAVEPOINT {}", quote::name(&savepoint.name))),
            Self::WatchMoves(tables) => {
                let tables = std::slice::from_ref(tables);
                participant.send_prepared("SELECT shardwire.watch_moves($1)", tables, ReplyAction::Swallow);
            }
        }
    }
}

impl Block {
    /// Whether the statement is inside `BEGIN`, or one of several in a message.
    #[inline]
    pub fn is_open(&self) -> bool {
        self.state != BlockState::None
    }

    pub fn is_explicit(&self) -> bool {
        matches!(self.state, BlockState::Explicit | BlockState::Failed)
    }

    /// Gives Postgres's error for a statement that needs a `BEGIN` before it.
    pub fn require_explicit(&self, statement: &str) -> Result<()> {
        if self.is_explicit() {
            return Ok(());
        }
        Err(Error::new(
            sqlstate::NO_ACTIVE_SQL_TRANSACTION,
            format!("{statement} can only be used in transaction blocks"),
        ))
    }

    /// A number greater than that of any savepoint or portal so far.
    #[inline]
    pub fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub fn record(&mut self, step: BlockStep) {
        self.prologue.push(step);
    }

    /// Queues `BEGIN` and the transaction modes on a connection that joins. `begin` is used if the client sent no
    /// `BEGIN`.
    #[inline]
    pub fn replay_opening(&self, participant: &mut Participant, begin: Option<&str>) {
        let opening = &self.prologue[..self.first_savepoint()];
        match (opening.first(), begin.or(self.is_open().then_some("BEGIN"))) {
            (Some(BlockStep::Begin(_)), _) | (_, None) => {}
            (_, Some(begin)) => participant.begin(begin),
        }
        opening.iter().for_each(|step| step.replay(participant));
    }

    #[inline]
    pub fn replay_savepoints(&self, participant: &mut Participant) {
        self.prologue[self.first_savepoint()..].iter().for_each(|step| step.replay(participant));
    }

    /// What a transaction that follows by `AND CHAIN` inherits.
    pub fn modes(&self) -> Vec<BlockStep> {
        let inherit = |step: &BlockStep| match step {
            BlockStep::Begin(sql) => Some(BlockStep::Begin(sql.clone())),
            BlockStep::Mode(sql) => Some(BlockStep::Mode(sql.clone())),
            _ => None,
        };
        self.prologue[..self.first_savepoint()].iter().filter_map(inherit).collect()
    }

    pub fn chain(&mut self, modes: Vec<BlockStep>) {
        (self.prologue, self.state) = (modes, BlockState::Explicit);
    }

    /// The `SET CONSTRAINTS` statements in force, in order.
    pub fn constraint_modes(&self) -> impl Iterator<Item = &str> {
        self.prologue.iter().filter_map(|step| if let BlockStep::Constraints(sql) = step { Some(&**sql) } else { None })
    }

    pub fn has_savepoint(&self) -> bool {
        self.first_savepoint() < self.prologue.len()
    }

    /// The names of the savepoints, from the latest on.
    pub fn savepoints(&self) -> impl Iterator<Item = &str> {
        self.prologue.iter().rev().filter_map(|step| match step {
            BlockStep::Savepoint(savepoint) => Some(&*savepoint.name),
            _ => None,
        })
    }

    pub fn watches_moves(&self) -> bool {
        self.move_watch().is_some()
    }

    pub fn move_watch(&self) -> Option<&BlockStep> {
        self.prologue.last().filter(|step| matches!(step, BlockStep::WatchMoves(_)))
    }

    #[inline]
    fn first_savepoint(&self) -> usize {
        self.prologue.iter().position(|step| matches!(step, BlockStep::Savepoint(_))).unwrap_or(self.prologue.len())
    }

    pub fn add_savepoint(&mut self, name: &str, client: Revertible) {
        let savepoint =
            Savepoint { name: name.to_owned(), serial: self.next_serial(), client, deferred: self.deferred.len() };
        self.record(BlockStep::Savepoint(Box::new(savepoint)));
    }

    /// The latest savepoint of this name, and its position in the prologue.
    pub fn find_savepoint(&self, name: &str) -> Result<(usize, &Savepoint)> {
        let found = self.prologue.iter().enumerate().rev().find_map(|(at, step)| match step {
            BlockStep::Savepoint(savepoint) if savepoint.name == name => Some((at, &**savepoint)),
            _ => None,
        });
        found.ok_or_else(|| {
            Error::new(sqlstate::S_E_INVALID_SPECIFICATION, format!("savepoint \"{name}\" does not exist"))
        })
    }

    pub fn release_savepoint(&mut self, name: &str) -> Result<()> {
        let later = self.prologue.split_off(self.find_savepoint(name)?.0);
        // Postgres drops a mode with the subtransaction that set it, even one that succeeds.
        self.prologue.extend(later.into_iter().filter(|step| matches!(step, BlockStep::Constraints(_))));
        Ok(())
    }

    /// Returns the savepoint's serial, and the client's state as it was then.
    pub fn roll_back_to(&mut self, name: &str) -> Result<(u64, Revertible)> {
        let (at, savepoint) = self.find_savepoint(name)?;
        let (serial, client, deferred) = (savepoint.serial, savepoint.client.clone(), savepoint.deferred);
        self.prologue.truncate(at + 1);
        self.deferred.truncate(deferred);
        self.state = BlockState::Explicit;
        Ok((serial, client))
    }

    pub fn forget_savepoints(&mut self) {
        self.prologue.truncate(self.first_savepoint());
    }

    /// The client's state at each savepoint.
    pub fn saved_states(&mut self) -> impl Iterator<Item = &mut Revertible> {
        self.prologue.iter_mut().filter_map(|step| match step {
            BlockStep::Savepoint(savepoint) => Some(&mut savepoint.client),
            _ => None,
        })
    }

    #[inline]
    pub fn end(&mut self) {
        self.state = BlockState::None;
        self.prologue.clear();
        self.deferred.clear();
    }
}
