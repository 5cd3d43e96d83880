//! Tells a reshard which backends belong to a router that is running, so that it never ends their transactions.
//!
//! The reshard asks by holding the advisory lock (`BACKEND_LOCK_CLASS`, 0) on a shard. Meanwhile each router's probe
//! shares the lock (`BACKEND_LOCK_CLASS`, pid) for each of its pooled connections there.

use std::collections::HashSet;
use std::sync::Arc;

use crate::control::ControlSession;
use crate::hold::SILENCE_LIMIT;
use crate::shard::Shard;
use crate::store::AdvisoryLock;
use shardwire_base::error::Result;

pub const BACKEND_LOCK_CLASS: i32 = AdvisoryLock::CLASS + 1;

/// Returns once every responsive router has had time to lock its backends' pids. Routers keep those locks up to date
/// for as long as the returned session lasts.
pub async fn ask_for_live_backends(shard: &Shard) -> Result<Arc<ControlSession>> {
    let session = shard.session().await?;
    session.expire_after(SILENCE_LIMIT).await?;
    session.batch_execute(&format!("SELECT pg_advisory_lock({BACKEND_LOCK_CLASS}, 0)")).await?;
    let session = session.kept_alive();
    tokio::time::sleep(SILENCE_LIMIT).await;
    Ok(session)
}

/// The pids for which one probe's session holds the advisory lock.
#[derive(Default)]
pub struct LiveBackends(HashSet<i32>);

impl LiveBackends {
    pub async fn announce(&mut self, session: &ControlSession, shard: &Shard) -> Result<()> {
        let is_asked = format!("SELECT NOT pg_try_advisory_xact_lock_shared({BACKEND_LOCK_CLASS}, 0)");
        let is_asked: bool = session.query_typed_one(&is_asked, &[]).await?.try_get(0)?;
        let pools = if is_asked { shard.pools.all() } else { Vec::new() };
        let now: HashSet<_> = pools.iter().flat_map(|(_, pool)| pool.remotes()).map(|(remote, _)| remote.pid).collect();
        if now != self.0 {
            let (new, gone): (Vec<_>, Vec<_>) = (now.difference(&self.0).collect(), self.0.difference(&now).collect());
            let sql = format!(
                "SELECT pg_advisory_lock_shared({BACKEND_LOCK_CLASS}, pid) FROM unnest(ARRAY{new:?}::int[]) pid;
                 SELECT pg_advisory_unlock_shared({BACKEND_LOCK_CLASS}, pid) FROM unnest(ARRAY{gone:?}::int[]) pid"
            );
            session.batch_execute(&sql).await?;
            self.0 = now;
        }
        Ok(())
    }
}
