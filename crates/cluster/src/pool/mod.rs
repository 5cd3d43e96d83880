//! Lends shard connections so that waiting for one never closes a cycle.
//!
//! A *newcomer* holds no connection, so nobody waits for it. It waits its turn until fewer connections are lent than
//! the pool's size. A *holder* has a connection already, and maybe locks that others wait for. It goes before all
//! newcomers, and gets a connection beyond the size if the queue stops moving. [`relief`] handles the queues that this
//! does not keep moving.

mod lease;
mod relief;
mod roles;

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use foldhash::HashSet;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::timeout;

pub use self::lease::Lease;
use self::lease::{PoolSlot, SlotKind};
pub use self::relief::{Backend, Holdups};
pub use self::roles::{Lane, Pools};
use super::connection::{Connection, Remote, SequenceOwner};
use crate::workers::WorkerId;
use shardwire_base::error::Result;
use shardwire_base::sqlstate;

/// How long the holders' queue may stand still before a connection is opened for it.
const HOLDER_PATIENCE: Duration = Duration::from_millis(10);
/// Holders may open as many connections beyond a pool's size as that size, and at least this many.
const LEAST_RESERVE: usize = 10;
/// How long no connection is opened after the shard has refused one for its `max_connections`.
const FULL_BACKOFF: Duration = Duration::from_millis(500);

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
    /// The connections that are idle, lent or being opened.
    open: usize,
    size: usize,
    /// The pids of the lent connections that are pinned to a client.
    pinned: Vec<i32>,
    /// How many more lent connections do not count against `size`, because they do no work.
    overflow: usize,
    /// The most that were lent at once in this period and in the last. That many stay open, even beyond `size`.
    peaks: [usize; 2],
    period_start: Option<Instant>,
    generation: u64,
    holders: VecDeque<Waiter>,
    newcomers: VecDeque<Waiter>,
    holder_served: Option<Instant>,
    /// When the shard last refused a connection because it had too many.
    found_full: Option<Instant>,
    remotes: Vec<Weak<Remote>>,
}

struct Waiter {
    turn: oneshot::Sender<PoolSlot>,
    since: Instant,
    holds: Vec<Backend>,
}

impl PoolState {
    fn lent(&self) -> usize {
        self.open - self.idle.len()
    }

    /// Newcomers are served while fewer than this are lent.
    fn limit(&self) -> usize {
        self.size + self.pinned.len().min(self.size) + self.overflow
    }

    /// How many connections may stay open.
    fn kept(&self) -> usize {
        self.limit().max(self.peaks[0]).max(self.peaks[1])
    }

    fn may_connect(&self) -> bool {
        self.found_full.is_none_or(|at| at.elapsed() >= FULL_BACKOFF)
    }

    fn waiters(&self) -> impl Iterator<Item = &Waiter> + Clone {
        self.holders.iter().chain(&self.newcomers).filter(|waiter| !waiter.turn.is_closed())
    }

    fn take_back(&mut self, connection: Option<Box<Connection>>) {
        match connection {
            Some(connection) => self.idle.push(connection),
            None => self.open -= 1,
        }
    }

    fn close_surplus(&mut self) {
        let surplus = self.open.saturating_sub(self.kept()).min(self.idle.len());
        self.idle.drain(..surplus);
        self.open -= surplus;
    }
}

impl Pool {
    /// Takes an idle connection, if the client may have one. It prefers the one that holds the `currval` values of
    /// client `mark`, then one with these settings on this worker, then one with these settings on any worker.
    pub fn take_idle(self: &Arc<Self>, settings: u128, mark: Option<u64>, is_holder: bool) -> Option<Lease> {
        loop {
            let mut state = self.state.lock();
            if state.idle.is_empty() || (!is_holder && state.lent() >= state.limit()) {
                return None;
            }
            let suits = |at: &usize| state.idle[*at].settings == Some(settings);
            let mut suiting = (0..state.idle.len()).rev().filter(suits);
            let here = suiting.clone().find(|&at| state.idle[at].worker_id() == WorkerId::current());
            let marked = mark.and_then(|mark| {
                state.idle.iter().rposition(|idle| idle.sequence_owner == SequenceOwner::Marked(mark))
            });
            let at = marked.or(here).or_else(|| suiting.next()).unwrap_or(0);
            let connection = state.idle.remove(at);
            let slot = self.slot(&mut state, Some(connection), SlotKind::Ordinary);
            drop(state);
            if let Ok(lease) = slot.into_lease() {
                return Some(lease);
            }
        }
    }

    pub fn counts(&self) -> PoolCounts {
        let state = self.state.lock();
        PoolCounts {
            idle: state.idle.len(),
            lent: state.lent(),
            waiting: state.waiters().count(),
            longest_wait: state.waiters().map(|waiter| waiter.since).min().map(|at| at.elapsed()).unwrap_or_default(),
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

    /// Whether the shard has lately refused a connection because it had too many.
    pub fn finds_shard_full(&self) -> bool {
        self.state.lock().found_full.is_some_and(|at| at.elapsed() < 4 * FULL_BACKOFF)
    }

    /// Whether a newcomer would have to wait for another client.
    pub fn is_exhausted(&self, size: usize) -> bool {
        let state = self.state.lock();
        state.lent() >= state.limit() - state.size + size
    }

    /// Waits in line for a slot, without a timeout, and calls `connect` if the slot has no live connection. `holds` is
    /// the connections that the client has already.
    pub async fn lease<F>(self: &Arc<Self>, size: usize, holds: &[Backend], connect: impl Fn() -> F) -> Result<Lease>
    where
        F: Future<Output = Result<Connection>>,
    {
        let since = Instant::now();
        loop {
            let Some(slot) = self.wait_in_line(size, since, holds).await else { continue };
            let slot = match slot.into_lease() {
                Ok(lease) => return Ok(lease),
                Err(empty) => empty,
            };
            let opened = connect().await;
            let is_full = opened.as_ref().is_err_and(|error| error.code() == sqlstate::TOO_MANY_CONNECTIONS);
            self.unreachable.store(opened.is_err() && !is_full, Ordering::Relaxed);
            let mut state = self.state.lock();
            state.remotes.retain(|remote| remote.strong_count() > 0);
            // A shard that is full may still give back one of this pool's connections.
            if is_full && slot.kind != SlotKind::LastResort && state.remotes.len() > state.pinned.len() {
                state.found_full = Some(Instant::now());
                continue;
            }
            let connection = opened?;
            state.remotes.push(Arc::downgrade(connection.remote()));
            return Ok(slot.fill(connection));
        }
    }

    async fn wait_in_line(self: &Arc<Self>, size: usize, since: Instant, holds: &[Backend]) -> Option<PoolSlot> {
        let (turn, mut slot) = oneshot::channel();
        {
            let mut state = self.state.lock();
            state.size = size;
            let queue = if holds.is_empty() { &mut state.newcomers } else { &mut state.holders };
            let place = queue.partition_point(|waiter| waiter.since <= since);
            queue.insert(place, Waiter { turn, since, holds: holds.to_vec() });
            self.serve(&mut state);
        }
        if holds.is_empty() {
            return slot.await.ok();
        }
        loop {
            match timeout(HOLDER_PATIENCE, &mut slot).await {
                Ok(slot) => return slot.ok(),
                Err(_) => self.draw_on_reserve(),
            }
        }
    }

    /// Opens a connection beyond the limit for the first holder, if none has been served for a while.
    fn draw_on_reserve(self: &Arc<Self>) {
        let mut state = self.state.lock();
        let stands_still = state.holder_served.is_none_or(|at| at.elapsed() >= HOLDER_PATIENCE);
        let has_room = state.open < state.limit() + state.size.max(LEAST_RESERVE) && state.may_connect();
        if stands_still
            && has_room
            && let Some(holder) = state.holders.pop_front()
        {
            self.give(&mut state, holder, SlotKind::Ordinary);
        }
    }

    /// Gives slots to all the waiters that may have one now.
    fn serve(self: &Arc<Self>, state: &mut PoolState) {
        while !state.holders.is_empty() || !state.newcomers.is_empty() {
            let (has_idle, has_room) = (!state.idle.is_empty(), state.lent() < state.limit());
            if !(has_idle || has_room && state.may_connect()) {
                return;
            }
            let next = state.holders.pop_front().or_else(|| has_room.then(|| state.newcomers.pop_front())?);
            let Some(waiter) = next else { return };
            self.give(state, waiter, SlotKind::Ordinary);
        }
    }

    fn give(self: &Arc<Self>, state: &mut PoolState, waiter: Waiter, kind: SlotKind) {
        let connection = state.idle.pop();
        state.open += usize::from(connection.is_none());
        match waiter.turn.send(self.slot(state, connection, kind)) {
            Ok(()) if waiter.holds.is_empty() => {}
            Ok(()) => state.holder_served = Some(Instant::now()),
            Err(mut unwanted) => {
                unwanted.kind = SlotKind::Returned;
                state.take_back(unwanted.connection.take());
            }
        }
    }

    fn slot(self: &Arc<Self>, state: &mut PoolState, connection: Option<Box<Connection>>, kind: SlotKind) -> PoolSlot {
        state.peaks[0] = state.peaks[0].max(state.lent());
        PoolSlot { pool: Arc::clone(self), connection, generation: state.generation, kind }
    }

    /// Lent connections beyond the new size are closed when they come back.
    fn resize(self: &Arc<Self>, size: usize) {
        let mut state = self.state.lock();
        if std::mem::replace(&mut state.size, size) != size {
            state.peaks = [0; 2];
            state.close_surplus();
            self.serve(&mut state);
        }
    }

    fn discard(&self) {
        let mut state = self.state.lock();
        state.generation += 1;
        state.open -= state.idle.len();
        state.idle.clear();
    }
}
