//! Lets a cutover or a schema change go ahead beside a transaction that is open only to hold an advisory lock.
//!
//! Job runners elect a leader that way, so such a transaction may never end. It has used no table, and so depends on
//! neither the map nor the schema. If the database moves meanwhile, its lock is lost, and its next statement ends the
//! session.

use std::time::Duration;

use super::Transaction;
use crate::timeouts::in_time;
use shardwire_base::error::Result;
use shardwire_base::placement::ShardId;

/// A younger transaction is probably about to use its lock, and is waited for like any other.
const LONG: Duration = Duration::from_millis(900);

const ONLY_ADVISORY: &str = "SELECT coalesce(bool_or(locktype = 'advisory') \
    AND bool_and(locktype IN ('advisory', 'virtualxid') OR coalesce(relation < 16384, false)), false) \
    FROM pg_locks WHERE pid = $1";

impl Transaction {
    /// To be called while the client is idle in its transaction.
    #[inline]
    pub async fn let_holds_pass(&mut self) -> Result<()> {
        let only = self.participants.first().filter(|_| self.participants.len() == 1);
        let Some(pid) = only.filter(|it| it.shard() == ShardId::HOME).map(|it| it.pid()) else { return Ok(()) };
        if self.cluster.may_only_hold_locks_for().is_some_and(|age| age >= LONG) {
            let topology = self.topology().clone();
            let ask = async {
                let control = topology.home()?.control().await?;
                Ok(control.query_one(&control.prepare_cached(ONLY_ADVISORY).await?, &[&pid]).await?.try_get(0)?)
            };
            let only_holds_locks = Box::pin(in_time(ask)).await.unwrap_or(false);
            self.cluster.note_only_holds_locks(only_holds_locks);
        }
        self.cluster.check_lock_holder()
    }
}
