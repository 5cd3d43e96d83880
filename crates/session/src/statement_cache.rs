//! Unnamed statements by their text, since many drivers send the same Parse for every call. Bounded in bytes.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::fast::RandomState;
use quick_cache::Weighter;
use quick_cache::sync::Cache;

use super::prepared::Prepared;
use shardwire_engine::plan_cache::ENTRY_BYTES;
use shardwire_sql::lexer::Kind;

/// A longer text is lexed each time that it is parsed.
const LONGEST_SHARED_TEXT: usize = 4 << 10;

pub struct StatementCache {
    /// Keyed by a fast hash that may collide, so a hit is compared with the text.
    statements: Cache<u64, Arc<Prepared>, StatementWeight, RandomState>,
    hasher: RandomState,
}

#[derive(Clone)]
struct StatementWeight;

impl Weighter<u64, Arc<Prepared>> for StatementWeight {
    fn weight(&self, _: &u64, prepared: &Arc<Prepared>) -> u64 {
        (size_of::<Prepared>() + 5 * prepared.statement().text.len() + ENTRY_BYTES) as u64
    }
}

impl StatementCache {
    pub fn new(bytes: usize) -> Self {
        let entries = bytes / (2 * ENTRY_BYTES);
        let statements =
            Cache::with(entries, bytes as u64, StatementWeight, RandomState::default(), Default::default());
        Self { statements, hasher: RandomState::default() }
    }

    #[inline]
    pub fn get(&self, sql: &str, types: &[u32]) -> Option<Arc<Prepared>> {
        let found = self.statements.get(&self.hasher.hash_one((sql, types)))?;
        (found.statement().text == sql && found.types() == types).then_some(found)
    }

    /// Caches a statement. A query without parameters is left out: it likely has its values inline, and will not recur.
    pub fn keep(&self, prepared: &Arc<Prepared>) {
        let statement = prepared.statement();
        let is_reusable =
            prepared.command.is_some() || statement.tokens.iter().any(|token| token.kind == Kind::Parameter);
        if is_reusable && statement.text.len() <= LONGEST_SHARED_TEXT {
            self.statements.insert(self.hasher.hash_one((statement.text, prepared.types())), Arc::clone(prepared));
        }
    }
}
