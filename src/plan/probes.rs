//! How the planner learns column types without doing I/O: it notes what it wants described, and is run again.

use foldhash::HashMap;

use super::bind::too_complex;
use crate::error::{Error, Result};
use crate::wire::Column;

/// A round answers every question that is open, and only deep nesting opens many in turn.
const MOST_ROUNDS: usize = 100;

/// A query and the types of its parameters.
pub type Probe = (String, Vec<u32>);

#[derive(Debug, Default)]
pub struct Probes {
    answers: HashMap<Probe, Vec<Column>>,
    wanted: Vec<Probe>,
    rounds: usize,
}

impl Probes {
    /// The columns of a query. Until it is described this is an error, which the next round of planning is spared.
    pub fn columns(&mut self, sql: &str, parameter_types: &[u32]) -> Result<Vec<Column>> {
        self.ask(sql, parameter_types).ok_or_else(undescribed)
    }

    /// For a planner that can go on and find more to ask in the same round.
    pub fn ask(&mut self, sql: &str, parameter_types: &[u32]) -> Option<Vec<Column>> {
        let probe = (sql.to_owned(), parameter_types.to_vec());
        let columns = self.answers.get(&probe).cloned();
        if columns.is_none() {
            self.wanted.push(probe);
        }
        columns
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
        if self.rounds > MOST_ROUNDS {
            return Err(too_complex());
        }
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
