//! Lends shard connections, first come first served. A connection goes back only if it is known to be idle.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::connection::{Connection, Remote, SequenceOwner};
use crate::config::{DatabaseConfig, Login};
use crate::workers::WorkerId;
use shardwire_base::counters::Histogram;
use shardwire_base::error::Result;

/// One shard's pools. Each role has its own, so no user can reach another's rights.
#[derive(Default)]
pub struct Pools {
    owner: RolePools,
    others: Mutex<HashMap<Login, RolePools>>,
    /// How long clients waited for a connection when none was idle.
    pub waits: Histogram,
    has_seen_currval: AtomicBool,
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
        self.all().iter().for_each(|(_, pool)| pool.discard());
    }

    /// Like [`Self::discard_all`], and also fails every statement that waits for this shard's replies.
    pub fn sever_all(&self) {
        for (_, pool) in self.all() {
            pool.discard();
            pool.state.lock().remotes.iter().filter_map(Weak::upgrade).for_each(|remote| remote.sever());
        }
    }

    /// Applies a new pool size, and closes the pools of logins that no user has any more.
    pub fn fit(&self, config: &DatabaseConfig) {
        let mut others = self.others.lock();
        others.retain(|login, _| config.logins.contains(login));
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

#[derive(Default)]
pub struct Pool {
    state: Mutex<PoolState>,
    unreachable: AtomicBool,
}

#[derive(Default)]
pub struct PoolCounts {
    pub idle: usize,
    pub lent: usize,
    /// Clients that wait for a connection.
    pub waiting: usize,
    pub longest_wait: Duration,
}

impl std::iter::Sum for PoolCounts {
    fn sum<I: Iterator<Item = Self>>(pools: I) -> Self {
        pools.fold(Self::default(), |all, one| Self {
            idle: all.idle + one.idle,
            lent: all.lent + one.lent,
            waiting: all.waiting + one.waiting,
            longest_wait: all.longest_wait.max(one.longest_wait),
        })
    }
}

#[derive(Default)]
struct PoolState {
    /// The most recently used last.
    #[expect(clippy::vec_box, reason = "connections are large and move on every query")]
    idle: Vec<Box<Connection>>,
    /// The connections that count against `size`: idle, lent or being opened, but not those in `aside`.
    open: usize,
    /// The connections that are pinned to a client, and do not count against `size`.
    aside: usize,
    size: usize,
    generation: u64,
    waiters: VecDeque<(oneshot::Sender<PoolSlot>, Instant)>,
    remotes: Vec<Weak<Remote>>,
}

impl Pool {
    /// Takes an idle connection, if there is one. It prefers the one that holds the `currval` values of client `mark`,
    /// then one with these settings on this worker, then one with these settings on any worker.
    pub fn take_idle(self: &Arc<Self>, settings: u128, mark: Option<u64>) -> Option<Lease> {
        loop {
            let mut state = self.state.lock();
            let suits = |at: &usize| state.idle[*at].settings == Some(settings);
            let mut suiting = (0..state.idle.len()).rev().filter(suits);
            let here = suiting.clone().find(|&at| state.idle[at].worker_id() == WorkerId::current());
            let marked = mark.and_then(|mark| {
                state.idle.iter().rposition(|idle| idle.sequence_owner == SequenceOwner::Marked(mark))
            });
            let at = marked.or(here).or_else(|| suiting.next()).unwrap_or(0);
            let connection = (at < state.idle.len()).then(|| state.idle.remove(at))?;
            let slot = self.slot(&state, Some(connection));
            drop(state);
            if let Ok(lease) = slot.into_lease() {
                return Some(lease);
            }
        }
    }

    pub fn counts(&self) -> PoolCounts {
        let state = self.state.lock();
        let mut waiters = state.waiters.iter().filter(|(waiter, _)| !waiter.is_closed());
        PoolCounts {
            idle: state.idle.len(),
            lent: state.open - state.idle.len() + state.aside,
            waiting: waiters.clone().count(),
            longest_wait: waiters.next().map(|(_, since)| since.elapsed()).unwrap_or_default(),
        }
    }

    /// Every open connection, and whether it is idle.
    pub fn remotes(&self) -> Vec<(Arc<Remote>, bool)> {
        let state = self.state.lock();
        let idle: HashSet<_> = state.idle.iter().map(|connection| Arc::as_ptr(connection.remote())).collect();
        state.remotes.iter().filter_map(|remote| Some((remote.upgrade()?, idle.contains(&remote.as_ptr())))).collect()
    }

    /// Whether the last attempt to connect failed.
    pub fn is_unreachable(&self) -> bool {
        self.unreachable.load(Ordering::Relaxed)
    }

    /// Whether [`Self::lease`] would have to wait for another client.
    pub fn is_exhausted(&self, size: usize) -> bool {
        let state = self.state.lock();
        state.idle.is_empty() && state.open >= size
    }

    /// Waits in line for a slot, without a timeout, and calls `connect` if the slot has no live connection.
    pub async fn lease(
        self: &Arc<Self>,
        size: usize,
        connect: impl Future<Output = Result<Connection>>,
    ) -> Result<Lease> {
        let mut slot = loop {
            let (sender, turn) = oneshot::channel();
            {
                let mut state = self.state.lock();
                state.size = size;
                let idle = state.idle.pop();
                if idle.is_some() || state.open < size {
                    state.open += usize::from(idle.is_none());
                    break self.slot(&state, idle);
                }
                while state.waiters.front().is_some_and(|(waiter, _)| waiter.is_closed()) {
                    state.waiters.pop_front();
                }
                state.waiters.push_back((sender, Instant::now()));
            }
            if let Ok(slot) = turn.await {
                break slot;
            }
        };
        slot = match slot.into_lease() {
            Ok(lease) => return Ok(lease),
            Err(empty) => empty,
        };
        let opened = connect.await;
        self.unreachable.store(opened.is_err(), Ordering::Relaxed);
        let connection = Box::new(opened?);
        let mut state = self.state.lock();
        state.remotes.retain(|remote| remote.strong_count() > 0);
        state.remotes.push(Arc::downgrade(connection.remote()));
        drop(state);
        slot.connection = Some(connection);
        Ok(Lease(slot))
    }

    fn slot(self: &Arc<Self>, state: &PoolState, connection: Option<Box<Connection>>) -> PoolSlot {
        PoolSlot { pool: Arc::clone(self), connection, generation: state.generation, count: SlotCount::Open }
    }

    /// Passes an open slot, with its connection if that is still of use, to the longest waiter.
    fn pass_on(self: &Arc<Self>, mut connection: Option<Box<Connection>>, generation: u64) {
        loop {
            let mut state = self.state.lock();
            let oversized = state.open > state.size;
            let _closed = connection.take_if(|_| oversized || generation != state.generation);
            let Some((waiter, _)) = (!oversized).then(|| state.waiters.pop_front()).flatten() else {
                match connection {
                    Some(connection) => state.idle.push(connection),
                    None => state.open -= 1,
                }
                return;
            };
            let slot = self.slot(&state, connection);
            drop(state);
            let Err(mut unwanted) = waiter.send(slot) else { return };
            unwanted.count = SlotCount::Nowhere;
            connection = unwanted.connection.take();
        }
    }

    /// Lent connections beyond the new size are closed when they come back.
    fn resize(self: &Arc<Self>, size: usize) {
        let mut state = self.state.lock();
        let excess = state.open.saturating_sub(size).min(state.idle.len());
        let (room, generation) = (size.saturating_sub(state.open).min(state.waiters.len()), state.generation);
        state.idle.drain(..excess);
        (state.size, state.open) = (size, state.open - excess + room);
        drop(state);
        (0..room).for_each(|_| self.pass_on(None, generation));
    }

    fn discard(&self) {
        let mut state = self.state.lock();
        state.generation += 1;
        state.open -= state.idle.len();
        state.idle.clear();
    }
}

/// The right to have one connection open.
struct PoolSlot {
    pool: Arc<Pool>,
    connection: Option<Box<Connection>>,
    generation: u64,
    count: SlotCount,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum SlotCount {
    Open,
    Aside,
    Nowhere,
}

impl PoolSlot {
    /// Fails with the empty slot if it has no live connection.
    fn into_lease(mut self) -> Result<Lease, Self> {
        self.connection.take_if(|connection| !connection.is_silent());
        let Some(connection) = &mut self.connection else { return Err(self) };
        connection.migrate();
        Ok(Lease(self))
    }
}

impl Drop for PoolSlot {
    fn drop(&mut self) {
        match self.count {
            SlotCount::Nowhere => return,
            SlotCount::Aside => {
                let mut state = self.pool.state.lock();
                state.aside -= 1;
                state.open += 1;
            }
            SlotCount::Open => {}
        }
        let mut connection = self.connection.take().filter(|connection| connection.is_reusable());
        connection.iter_mut().for_each(|connection| connection.shrink_buffers());
        self.pool.pass_on(connection, self.generation);
    }
}

/// A lent connection. Dropping it gives it back, or closes it if it is in the middle of anything.
pub struct Lease(PoolSlot);

impl Lease {
    /// Stops counting a pinned connection against the pool's size. At most `size` connections are set aside at once.
    pub fn set_aside(&mut self) {
        let mut state = self.0.pool.state.lock();
        if self.0.count == SlotCount::Open && state.aside < state.size {
            state.aside += 1;
            drop(state);
            self.0.count = SlotCount::Aside;
            self.0.pool.pass_on(None, self.0.generation);
        }
    }
}

impl Deref for Lease {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        self.0.connection.as_deref().expect("a lease is made only of a slot with a connection")
    }
}

impl DerefMut for Lease {
    fn deref_mut(&mut self) -> &mut Connection {
        self.0.connection.as_deref_mut().expect("a lease is made only of a slot with a connection")
    }
}
