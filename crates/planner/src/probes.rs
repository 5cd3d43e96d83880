//! How the planner learns column types without doing I/O: it notes what it wants described, and is run again.

use foldhash::HashMap;

use super::bind::too_complex;
use shardwire_base::error::{Error, Result};
use shardwire_base::wire::Column;

/// A round answers every question that is open, and only deep nesting opens many in turn.
const MOST_ROUNDS: usize = 100;
/// The SQL that one round may derive from a statement: this much, and [`MOST_COPIES`] times its longest text.
const FREE_BYTES: usize = 16 << 20;
const MOST_COPIES: usize = 64;

/// A query and the types of its parameters.
pub type Probe = (String, Vec<u32>);

#[derive(Debug, Default)]
pub struct Probes {
    answers: HashMap<Probe, Vec<Column>>,
    wanted: Vec<Probe>,
    rounds: usize,
    /// The SQL that this round has planned or asked about, and the longest piece of it.
    bytes: usize,
    longest: usize,
}

impl Probes {
    /// The columns of a query. Until it is described this is an error, which the next round of planning is spared.
    pub fn columns(&mut self, sql: &str, parameter_types: &[u32]) -> Result<Vec<Column>> {
        self.ask(sql, parameter_types).ok_or_else(undescribed)
    }

    /// For a planner that can go on and find more to ask in the same round.
    pub fn ask(&mut self, sql: &str, parameter_types: &[u32]) -> Option<Vec<Column>> {
        self.charge(sql).ok()?;
        let probe = (sql.to_owned(), parameter_types.to_vec());
        let columns = self.answers.get(&probe).cloned();
        if columns.is_none() {
            self.wanted.push(probe);
        }
        columns
    }

    /// Counts SQL that the planner works on. Once this fails, so does the whole round.
    pub fn charge(&mut self, sql: &str) -> Result<()> {
        if !self.is_spent() {
            self.bytes += sql.len();
            self.longest = self.longest.max(sql.len());
        }
        if self.is_spent() { Err(too_complex()) } else { Ok(()) }
    }

    fn is_spent(&self) -> bool {
        self.bytes > FREE_BYTES + MOST_COPIES * self.longest
    }

    /// How many questions of this round are open.
    pub fn open(&self) -> usize {
        self.wanted.len()
    }

    /// Ends the round if more than `before` are open, so that nothing is asked for a plan that may not be needed.
    pub fn await_answers(&self, before: usize) -> Result<()> {
        if self.open() > before { Err(undescribed()) } else { Ok(()) }
    }

    /// What the last round lacked. Its result counts only if this is empty.
    pub fn take_wanted(&mut self) -> Result<Vec<Probe>> {
        self.rounds += 1;
        if self.rounds > MOST_ROUNDS || self.is_spent() {
            return Err(too_complex());
        }
        self.bytes = 0;
        self.wanted.sort_unstable();
        self.wanted.dedup();
        Ok(std::mem::take(&mut self.wanted))
    }

    pub fn answer(&mut self, probe: Probe, columns: Vec<Column>) {
        self.answers.insert(probe, columns);
    }
}

fn undescribed() -> Error {
    Error::internal("a query was planned before it was described")
}
