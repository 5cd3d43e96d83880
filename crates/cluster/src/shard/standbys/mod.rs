//! The standbys of one shard that may answer reads.
//!
//! A read on a standby counts only if the primary could have given the same answer meanwhile. So it starts when the
//! standby has every commit that was visible on the primary, and its rows are used when the primary shows every commit
//! that the standby had. [`monitor`] finds out both, for all waiting reads at once.

pub(crate) mod monitor;
mod positions;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use super::Shard;
use crate::config::{Host, Login};
use crate::connection::{self, Connection};
use crate::dial::{self, Dialed, Opened};
use crate::pool::{Lane, Lease, Pools};
use shardwire_base::counters::Counter;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;

/// How long a role that could not connect to a standby leaves it alone.
const RETRY_CONNECT_AFTER: Duration = Duration::from_secs(1);
/// How long a statement that a standby could not answer stays on the primary.
const RETRY_STATEMENT_AFTER: Duration = Duration::from_secs(10);
const MOST_AVOIDED_STATEMENTS: usize = 1000;
/// Tells one running server from any other, and from itself after a restart.
const STARTED: &str = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; \
    SELECT EXTRACT(epoch FROM pg_catalog.pg_postmaster_start_time())";

#[derive(Default)]
pub struct Standbys {
    serving: Mutex<Vec<Arc<Standby>>>,
    /// Nothing watches the standbys until this is notified.
    wanted: Notify,
    /// The shapes of statements that standbys could not answer, and when.
    avoided: Mutex<HashMap<u128, Instant>>,
    pub reads: Counter,
    /// The reads that were meant for a standby, and went to the primary after all.
    pub fallbacks: Counter,
}

/// One standby, for as long as it runs and keeps up.
pub struct Standby {
    host: Host,
    /// Its answer to [`STARTED`].
    started: String,
    /// The count of [`Pools::discards`] of the primary, whose reasons to close connections hold here too.
    discards: u64,
    pools: Pools,
    last_refusal: Mutex<Option<Instant>>,
    /// How many reads wait for it or run on it.
    load: AtomicUsize,
    progress: watch::Sender<Progress>,
    /// Notified by each read that begins to wait for `progress`.
    awaited: Notify,
    retired: CancellationToken,
}

#[derive(Clone, Copy)]
struct Progress {
    /// The standby has all that was visible on the primary before this time.
    caught_up: Instant,
    /// The primary shows all that the standby had before this time.
    confirmed: Instant,
    /// One of the two is slow to advance, so reads should not wait for it.
    is_behind: bool,
    is_ahead: bool,
}

/// Counts a read in its standby's load, until it is dropped.
pub struct StandbyTurn(Arc<Standby>);

impl Standbys {
    pub fn count(&self) -> usize {
        self.serving.lock().len()
    }

    pub(crate) fn start_watching(&self) {
        self.wanted.notify_one();
    }

    /// Keeps statements of this shape on the primary for a while.
    pub fn avoid(&self, shape: u128) {
        let mut avoided = self.avoided.lock();
        if avoided.len() >= MOST_AVOIDED_STATEMENTS {
            avoided.clear();
        }
        avoided.insert(shape, Instant::now());
    }
}

impl Shard {
    /// The usable standby with the least load, and how many more statements it has than the primary.
    pub fn pick_standby(&self, login: Option<&Login>, shape: u128) -> Option<(StandbyTurn, isize)> {
        let serving = self.standbys.serving.lock();
        if serving.is_empty() {
            self.standbys.start_watching();
        }
        let usable = serving.iter().filter(|standby| standby.is_usable(self, login));
        let standby = Arc::clone(usable.min_by_key(|standby| standby.load.load(Relaxed))?);
        drop(serving);
        if self.standbys.avoided.lock().get(&shape).is_some_and(|at| at.elapsed() < RETRY_STATEMENT_AFTER) {
            return None;
        }
        let primary = self.pools.get(login, Lane::Main).counts();
        let excess = standby.load.fetch_add(1, Relaxed).cast_signed() - (primary.lent + primary.waiting).cast_signed();
        Some((StandbyTurn(standby), excess))
    }

    async fn dial_standby(
        &self,
        host: &Host,
        login: Option<&Login>,
        startup: &[(&str, &str)],
    ) -> Result<(Dialed, String)> {
        let endpoint = &*self.endpoint();
        let login = login.unwrap_or(&endpoint.url.login);
        let startup: &Vec<_> = &startup.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect();
        let start = |stream, route, credential| async move {
            let mut dialed = dial::log_in(stream, route, credential, endpoint, &login.role, startup).await?;
            let started = dialed.text(STARTED).await?;
            Ok((dialed, started))
        };
        // The server's own error would be fatal to the client.
        endpoint.connect_to_host(host, login, start).await.map_err(|error| unusable(&error.message()))
    }
}

fn unusable(cause: &str) -> Error {
    Error::new(sqlstate::CONNECTION_FAILURE, cause)
}

impl Standby {
    fn is_usable(&self, shard: &Shard, login: Option<&Login>) -> bool {
        let Progress { is_behind, is_ahead, .. } = *self.progress.borrow();
        let has_refused = self.last_refusal.lock().is_some_and(|at| at.elapsed() < RETRY_CONNECT_AFTER);
        let is_closed_to_login = has_refused && self.pools.get(login, Lane::Main).is_unreachable();
        !(is_behind || is_ahead || is_closed_to_login) && self.discards == shard.pools.discards()
    }

    /// Waits until the standby has all that was visible on the primary at this time.
    pub async fn catch_up(&self, time: Instant) -> Result<()> {
        self.until(|now| (now.caught_up > time || now.is_behind).then_some(now.caught_up > time)).await
    }

    /// Waits until the primary shows all that the standby had at this time. A standby can replay a commit first, most of
    /// all while the primary waits for a synchronous standby.
    pub async fn confirm(&self, time: Instant) -> Result<()> {
        self.until(|now| (now.confirmed > time || now.is_ahead).then_some(now.confirmed > time)).await
    }

    async fn until(&self, outcome: impl Fn(&Progress) -> Option<bool>) -> Result<()> {
        let mut progress = self.progress.subscribe();
        self.awaited.notify_one();
        let is_reached =
            progress.wait_for(|now| outcome(now).is_some()).await.is_ok_and(|now| outcome(&now) == Some(true));
        if is_reached { Ok(()) } else { Err(unusable("the standby is not in step with its primary")) }
    }

    /// A connection that `suits`. Connections with these `settings` are preferred.
    pub async fn lease(
        &self,
        shard: &Shard,
        login: Option<&Login>,
        size: usize,
        settings: u128,
        suits: impl Fn(&Connection) -> bool,
    ) -> Result<Lease> {
        let pool = self.pools.get(login, Lane::Main);
        let taking = async {
            let lease = match pool.take_idle(settings, None, false) {
                Some(lease) => lease,
                None => Box::pin(pool.lease(size, &[], || self.connect(shard, login))).await?,
            };
            if suits(&lease) { Ok(lease) } else { Box::pin(lease.exchange(suits, self.connect(shard, login))).await }
        };
        let lease = self.retired.run_until_cancelled(taking).await.filter(|_| !self.retired.is_cancelled());
        lease.unwrap_or_else(|| Err(unusable("the standby is out of service")))
    }

    async fn connect(&self, shard: &Shard, login: Option<&Login>) -> Result<Connection> {
        let error = match shard.dial_standby(&self.host, login, &connection::STARTUP).await {
            Ok((dialed, started)) if started == self.started => {
                return Ok(Connection::new(shard.id.into(), format!("the standby {} of {shard}", self.host), dialed));
            }
            Ok(_) => unusable("the address leads to another server than the one that is watched"),
            Err(error) => error,
        };
        tracing::warn!(%error, "cannot connect to the standby {} of {shard}", self.host);
        *self.last_refusal.lock() = Some(Instant::now());
        Err(error)
    }
}

impl StandbyTurn {
    pub fn standby(&self) -> &Arc<Standby> {
        &self.0
    }
}

impl Drop for StandbyTurn {
    fn drop(&mut self) {
        self.0.load.fetch_sub(1, Relaxed);
    }
}
