//! Lets a cutover or a schema change go ahead beside a transaction that is open only to hold an advisory lock.
//!
//! Job runners elect a leader that way, so such a transaction may never end. It has used no table, and so depends on
//! neither the map nor the schema. If the database moves meanwhile, its lock is lost, and its next statement ends the
//! session.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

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
    /// To be called when the client turns idle in its transaction. If that may be open only to hold a lock, this returns
    /// a future that resolves once somebody waits for it. [`Self::let_holds_pass`] must then be called.
    #[inline]
    pub fn watch_for_holds(&mut self) -> Result<Option<BoxFuture<'static, ()>>> {
        let [only] = &self.participants[..] else { return Ok(None) };
        if only.shard() != ShardId::HOME {
            return Ok(None);
        }
        self.cluster.check_lock_holder()?;
        let is_long = self.cluster.may_only_hold_locks_for().is_some_and(|age| age >= LONG);
        Ok(is_long.then(|| Arc::clone(self.database())).map(|it| async move { it.admission_closed().await }.boxed()))
    }

    pub async fn let_holds_pass(&mut self) -> Result<()> {
        let (pid, topology) = (self.participants.get(ShardId::HOME)?.pid(), Arc::clone(self.topology()));
        let ask = async {
            let control = topology.home()?.control().await?;
            Ok(control.query_one(&control.prepare_cached(ONLY_ADVISORY).await?, &[&pid]).await?.try_get(0)?)
        };
        self.cluster.note_only_holds_locks(in_time(ask).await.unwrap_or(false));
        Ok(())
    }
}
