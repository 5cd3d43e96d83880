//! What Postgres has told one client about the statements of its routines. All of it holds until the schema changes.

use std::hash::Hash;
use std::sync::Arc;

use foldhash::HashMap;

use super::definition::Definition;
use shardwire_base::wire::Description;
use shardwire_sql::digest::Digest;
use shardwire_txn::transaction::Transaction;

/// A map that reaches this many entries is emptied.
const MOST_ENTRIES: usize = 500;

#[derive(Default)]
pub struct Cache {
    generation: u64,
    /// `None` for a statement that Postgres rejects.
    pub descriptions: Entries<Option<Arc<Description>>>,
    pub texts: Entries<String>,
    /// Which of a statement's names that could be variables are columns.
    pub columns: Entries<Vec<usize>>,
    /// Whether a routine is proved to stay under the key in one of its arguments.
    pub keyed: Entries<bool>,
    /// These hold rights, which change without the schema, so they are kept for one statement.
    pub definitions: Entries<Vec<Arc<Definition>>>,
}

pub struct Entries<T>(HashMap<u128, T>);

impl Cache {
    /// The key for a question that is asked under the client's present settings.
    pub fn key(question: impl Hash, txn: &Transaction) -> u128 {
        Digest::of((question, txn.settings().meaning, txn.settings().search_path_digest))
    }

    pub fn for_generation(&mut self, generation: u64) -> &mut Self {
        if self.generation != generation {
            *self = Self { generation, ..Self::default() };
        }
        self
    }
}

impl<T> Default for Entries<T> {
    fn default() -> Self {
        Self(HashMap::default())
    }
}

impl<T: Clone> Entries<T> {
    pub fn get(&self, key: u128) -> Option<T> {
        self.0.get(&key).cloned()
    }

    pub fn keep(&mut self, key: u128, value: T) -> T {
        if self.0.len() >= MOST_ENTRIES {
            self.0.clear();
        }
        self.0.insert(key, value.clone());
        value
    }
}
