//! Counts the bytes that a statement holds for a later step, against its own limit and the router's.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_txn::row_usage::RowUsage;
use shardwire_txn::transaction::Transaction;

/// Clones share one statement's count, and the last one gives it back to the router.
#[derive(Clone)]
pub struct Budget(Arc<Account>);

struct Account {
    statement: AtomicUsize,
    usage: Arc<RowUsage>,
    statement_limit: usize,
    router_limit: usize,
}

impl Budget {
    pub fn new(txn: &Transaction) -> Self {
        let server = txn.database().server();
        Self(Arc::new(Account {
            statement: AtomicUsize::new(0),
            usage: Arc::clone(txn.row_usage()),
            statement_limit: server.gather_bytes_per_statement,
            router_limit: server.gather_bytes_per_router,
        }))
    }

    pub fn charge(&self, bytes: usize) -> Result<()> {
        let Account { statement, usage, statement_limit, router_limit } = &*self.0;
        let (own, all) =
            (statement.fetch_add(bytes, Relaxed) + bytes, usage.memory_bytes.fetch_add(bytes, Relaxed) + bytes);
        let (who, setting, limit) = match (own > *statement_limit, all > *router_limit) {
            (false, false) => return Ok(()),
            (true, _) => ("the statement gathers", "gather_bytes_per_statement", statement_limit),
            (_, true) => ("the running statements gather", "gather_bytes_per_router", router_limit),
        };
        Err(Error::new(
            sqlstate::PROGRAM_LIMIT_EXCEEDED,
            format!("{who} more rows from the shards than {setting} ({limit} bytes) allows"),
        )
        .with_hint(format!(
            "Filter or join on the shard key, select fewer columns, or raise {setting} under [server]."
        )))
    }

    /// Charges for rows that could also be spilled or dropped, and returns whether they fit. It keeps this budget
    /// within `most` bytes, and leaves half of the router's to statements that cannot run without it.
    pub fn charge_if_spare(&self, bytes: usize, most: usize) -> bool {
        let Account { statement, usage, statement_limit, router_limit } = &*self.0;
        let add = |all: usize| Some(all + bytes).filter(|&all| all <= router_limit / 2);
        let is_spare = statement.load(Relaxed) + bytes <= most.min(*statement_limit)
            && usage.memory_bytes.fetch_update(Relaxed, Relaxed, add).is_ok();
        if is_spare {
            statement.fetch_add(bytes, Relaxed);
        }
        is_spare
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.usage.memory_bytes.fetch_sub(*self.statement.get_mut(), Relaxed);
    }
}
