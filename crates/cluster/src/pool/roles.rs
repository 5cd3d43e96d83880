//! The pools of one shard, by role.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use parking_lot::Mutex;

use super::{Pool, PoolCounts};
use crate::config::{DatabaseConfig, Login};
use shardwire_base::counters::Histogram;

/// One shard's pools. Each role has its own, so no user can reach another's rights.
#[derive(Default)]
pub struct Pools {
    owner: RolePools,
    others: Mutex<HashMap<Login, RolePools>>,
    /// How long clients waited for a connection when none was idle.
    pub waits: Histogram,
    has_seen_currval: AtomicBool,
    discards: AtomicU64,
}

#[derive(Default)]
struct RolePools {
    main: Arc<Pool>,
    spare: Arc<Pool>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lane {
    Main,
    /// A separate pool for logins, `SET` and Parse, for when transactions hold every main connection. One of those
    /// transactions may be waiting for the client that needs the spare.
    Spare,
}

impl RolePools {
    fn lane(&self, lane: Lane) -> Arc<Pool> {
        Arc::clone(if lane == Lane::Main { &self.main } else { &self.spare })
    }
}

impl Pools {
    /// The pool of a login. `None` means the login in the shard's URL.
    pub(crate) fn get(&self, login: Option<&Login>, lane: Lane) -> Arc<Pool> {
        let Some(login) = login else { return self.owner.lane(lane) };
        let mut others = self.others.lock();
        match others.get(login) {
            Some(pools) => pools.lane(lane),
            None => others.entry(login.clone()).or_default().lane(lane),
        }
    }

    pub fn note_currval(&self) {
        self.has_seen_currval.store(true, Ordering::Relaxed);
    }

    /// Whether any client has called `currval` or `lastval`.
    pub fn has_seen_currval(&self) -> bool {
        self.has_seen_currval.load(Ordering::Relaxed)
    }

    /// Closes the idle connections now, and the lent ones when they come back.
    pub fn discard_all(&self) {
        self.discard_where(|_| true);
    }

    /// The same for the pools of some roles. `None` is the role in the shard's URL.
    pub(crate) fn discard_where(&self, is_meant: impl Fn(Option<&str>) -> bool) {
        self.discards.fetch_add(1, Ordering::SeqCst);
        self.all().iter().filter(|(role, _)| is_meant(role.as_deref())).for_each(|(_, pool)| pool.discard());
    }

    /// How often connections were discarded.
    pub(crate) fn discards(&self) -> u64 {
        self.discards.load(Ordering::SeqCst)
    }

    /// Closes the pools of Postgres's own roles whose clients have all left.
    pub(crate) fn close_abandoned(&self) {
        self.others.lock().retain(|login, _| !login.is_abandoned());
    }

    /// Like [`Self::discard_all`], and also fails every statement that waits for this shard's replies.
    pub fn sever_all(&self) {
        self.discard_all();
        for (_, pool) in self.all() {
            pool.state.lock().remotes.iter().filter_map(Weak::upgrade).for_each(|remote| remote.sever());
        }
    }

    /// Applies a new pool size, and closes the pools of logins that no user has any more.
    pub fn fit(&self, config: &DatabaseConfig) {
        let mut others = self.others.lock();
        others.retain(|login, _| login.is_pass_through() || config.logins.contains(login));
        std::iter::once(&self.owner).chain(others.values()).for_each(|pools| pools.main.resize(config.pool_size));
    }

    pub fn counts(&self) -> PoolCounts {
        self.all().iter().map(|(_, pool)| pool.counts()).sum()
    }

    /// Every pool, with its role's name unless that is the role in the shard's URL.
    pub fn all(&self) -> Vec<(Option<String>, Arc<Pool>)> {
        let others = self.others.lock();
        let roles = others.iter().map(|(login, pools)| (Some(login.role.clone()), pools));
        std::iter::once((None, &self.owner))
            .chain(roles)
            .flat_map(|(role, pools)| [Lane::Main, Lane::Spare].map(|lane| (role.clone(), pools.lane(lane))))
            .collect()
    }
}
