//! Limits how many very long statements run at once, since each takes some hundred bytes a token until it has run.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_txn::transaction::Transaction;

/// A shorter statement never waits. A text has at most as many tokens as bytes.
pub const LONG_TOKENS: usize = 50_000;
const TOKENS_AT_ONCE: usize = 2_000_000;

/// A semaphore with one permit for each token that all long statements in the router may have at once.
#[derive(Clone)]
pub struct LongStatements(Arc<Semaphore>);

/// The permits of [`LongStatements`] that one client holds.
pub type Turn = Option<OwnedSemaphorePermit>;

impl Default for LongStatements {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(TOKENS_AT_ONCE)))
    }
}

impl LongStatements {
    /// Waits until `turn` covers a statement of this many tokens.
    pub async fn wait_for(&self, turn: &mut Turn, tokens: usize, txn: &mut Transaction) -> Result<()> {
        let tokens = tokens.min(TOKENS_AT_ONCE);
        if tokens < LONG_TOKENS || turn.as_ref().is_some_and(|permits| permits.num_permits() >= tokens) {
            return Ok(());
        }
        *turn = None;
        let limit = txn.database().server().pool_timeout;
        let wait = timeout(limit, Arc::clone(&self.0).acquire_many_owned(tokens as u32));
        let Ok(Ok(permits)) = txn.cancel_handle().unless_cancelled(wait).await? else {
            let message = format!("other clients' very long statements ran for over {} ms", limit.as_millis());
            return Err(Error::new(sqlstate::OUT_OF_MEMORY, message)
                .with_hint("Try again, or send long lists as array parameters."));
        };
        *turn = Some(permits);
        Ok(())
    }
}
