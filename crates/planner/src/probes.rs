//! How the planner learns what only Postgres knows, such as column types and row counts, without doing I/O itself.
//!
//! It puts each [`Question`] to a function of the caller's, and waits for the answer.

use foldhash::HashMap;

use super::Footprint;
use super::bind::too_complex;
use shardwire_base::error::Result;
use shardwire_base::type_oid;
use shardwire_base::wire::{Column, Format, Parameter, Parameters};

/// The SQL that may be derived from a statement: this much, and [`MOST_COPIES`] times its longest piece.
const FREE_BYTES: usize = 32 << 20;
const MOST_COPIES: usize = 64;

#[derive(Clone, Debug)]
pub struct Question {
    pub sql: String,
    /// Those of its parameters: the client's first, whose values it is run with.
    pub types: Vec<u32>,
    /// The role to ask as, if not the client's own.
    pub role: Option<String>,
    pub wanted: Wanted,
}

#[derive(Clone, Debug)]
pub enum Wanted {
    /// The query's description. It is not run.
    Columns,
    /// Its rows as text, from one of the shards that this needs.
    Rows(Footprint),
}

/// Only what was wanted is filled in.
#[derive(Clone, Debug, Default)]
pub struct Answer {
    pub columns: Vec<Column>,
    pub rows: Vec<Vec<Option<String>>>,
}

pub struct Probes {
    ask: Box<dyn FnMut(Question) -> Result<Answer>>,
    /// By the SQL, the types and the role.
    answers: HashMap<(String, Vec<u32>, Option<String>), Answer>,
    /// The SQL that was planned or asked about, and the longest piece of it.
    bytes: usize,
    longest: usize,
    /// The plan will be shown, so it needs estimates even where no choice depends on them.
    pub is_explaining: bool,
    /// An answer may change without a change to the schema.
    pub(crate) is_perishable: bool,
}

impl Question {
    /// The client's values, and stand-ins for the parameters that the router adds. Among those, a time is the clock's.
    pub fn parameters(&self, given: &Parameters) -> Vec<Parameter> {
        let stand_in = |oid: &u32| {
            if *oid == type_oid::TIMESTAMPTZ {
                Parameter::text("now")
            } else {
                Parameter { value: None, format: Format::Text }
            }
        };
        self.types.iter().enumerate().map(|(at, oid)| given.get(at).cloned().unwrap_or_else(|| stand_in(oid))).collect()
    }
}

impl Probes {
    pub fn new(ask: impl FnMut(Question) -> Result<Answer> + 'static) -> Self {
        Self {
            ask: Box::new(ask),
            answers: HashMap::default(),
            bytes: 0,
            longest: 0,
            is_explaining: false,
            is_perishable: false,
        }
    }

    /// The columns of a query.
    pub fn columns(&mut self, sql: &str, types: &[u32]) -> Result<Vec<Column>> {
        self.columns_for(sql, types, None)
    }

    pub(crate) fn columns_for(&mut self, sql: &str, types: &[u32], role: Option<&str>) -> Result<Vec<Column>> {
        Ok(self.answer(sql, types, role, Wanted::Columns)?.columns)
    }

    pub(crate) fn rows(
        &mut self,
        sql: &str,
        types: &[u32],
        role: Option<&str>,
        footprint: &Footprint,
    ) -> Result<Vec<Vec<Option<String>>>> {
        self.is_perishable = true;
        Ok(self.answer(sql, types, role, Wanted::Rows(footprint.clone()))?.rows)
    }

    fn answer(&mut self, sql: &str, types: &[u32], role: Option<&str>, wanted: Wanted) -> Result<Answer> {
        self.charge(sql.len())?;
        let key = (sql.to_owned(), types.to_vec(), role.map(str::to_owned));
        if let Some(known) = self.answers.get(&key) {
            return Ok(known.clone());
        }
        let (sql, types, role) = key.clone();
        let answer = (self.ask)(Question { sql, types, role, wanted })?;
        self.answers.insert(key, answer.clone());
        Ok(answer)
    }

    /// Counts SQL that the planner works on, and fails once that is out of all proportion to the statement.
    pub fn charge(&mut self, bytes: usize) -> Result<()> {
        (self.bytes, self.longest) = (self.bytes + bytes, self.longest.max(bytes));
        if self.bytes > FREE_BYTES + MOST_COPIES * self.longest { Err(too_complex()) } else { Ok(()) }
    }
}
