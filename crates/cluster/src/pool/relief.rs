//! Makes room in a pool whose connections do no work, and breaks the deadlocks that run through its queue.
//!
//! A holder in the queue waits for any one of the pool's connections. That wait can be part of a cycle only if none of
//! them runs, and then only if somebody waits for a lock of a queued client, or if no connection waits for a lock at
//! all. The holder then gets a new connection, so the cycle is broken without a victim. Both conditions are known from
//! the shards' locks and this router's queues, so no router needs to see another's.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use foldhash::HashSet;

use super::{Pool, SlotKind};
use shardwire_base::placement::ShardId;

/// A wait for a connection that lasts this long is looked into.
const LONG_WAIT: Duration = Duration::from_millis(100);
/// Connections beyond a pool's size are closed when they have not been needed for one whole period.
const PERIOD: Duration = Duration::from_secs(5);

/// A server process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Backend {
    pub shard: ShardId,
    pub pid: i32,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "process {} of shard {}", self.pid, self.shard)
    }
}

/// Why lent connections do no work.
#[derive(Default)]
pub struct Holdups {
    /// Their transaction waits for a lock, on any shard.
    pub blocked: HashSet<Backend>,
    /// Their client does not read its results.
    pub unread: HashSet<Backend>,
    /// Their client waits for another connection.
    pub queued: HashSet<Backend>,
    /// They hold a lock that somebody waits for.
    pub awaited: HashSet<Backend>,
}

impl Pool {
    /// Does the pool's periodic work, and returns whether it needs [`Self::relieve`].
    pub fn tend(self: &Arc<Self>) -> bool {
        let mut state = self.state.lock();
        if state.period_start.is_none_or(|start| start.elapsed() >= PERIOD) {
            (state.peaks, state.period_start) = ([state.lent(), state.peaks[0]], Some(Instant::now()));
            state.close_surplus();
        }
        state.holders.retain(|waiter| !waiter.turn.is_closed());
        state.newcomers.retain(|waiter| !waiter.turn.is_closed());
        self.serve(&mut state);
        state.overflow > 0 || state.waiters().any(|waiter| waiter.since.elapsed() >= LONG_WAIT)
    }

    /// The connections that the clients in the queue hold.
    pub fn held_by_waiters(&self) -> Vec<Backend> {
        self.state.lock().holders.iter().flat_map(|waiter| &waiter.holds).copied().collect()
    }

    /// Stops counting up to `most` connections that do no work, if the shard has room to replace them. It has room for
    /// `room` more. Returns whether a waiter was served.
    pub fn relieve(self: &Arc<Self>, holdups: &Holdups, most: usize, room: usize) -> bool {
        let lent: Vec<_> = self.remotes().into_iter().filter(|(_, is_idle)| !is_idle).map(|it| it.0).collect();
        let unused = lent.iter().filter(|remote| remote.only_holds_snapshot.load(Ordering::Relaxed));
        let unused: HashSet<Backend> = unused.map(|remote| remote.backend()).collect();
        let mut lent: Vec<Backend> = lent.iter().map(|remote| remote.backend()).collect();
        let mut state = self.state.lock();
        let (is_connecting, waiting) = (lent.len() < state.lent(), state.waiters().count());
        lent.retain(|backend| !state.pinned.contains(&backend.pid));

        let is_stuck =
            |backend: &&Backend| [&holdups.blocked, &holdups.unread, &unused].iter().any(|it| it.contains(backend));
        let stuck = lent.iter().filter(is_stuck).count() + state.pinned.len().saturating_sub(state.size);
        let replaceable = (state.open + room).saturating_sub(state.limit() - state.overflow);
        state.overflow = stuck.min(most).min(replaceable);
        self.serve(&mut state);

        let stands_still = !is_connecting && state.holder_served.is_none_or(|at| at.elapsed() >= LONG_WAIT);
        if stands_still && lent.iter().all(|backend| is_stuck(&backend) || holdups.queued.contains(backend)) {
            let is_awaited = |backend: &Backend| holdups.awaited.contains(backend);
            let awaited = state.holders.iter().position(|holder| holder.holds.iter().any(is_awaited));
            let waits_for_locks = lent.iter().any(|backend| holdups.blocked.contains(backend));
            if let Some(holder) = awaited.or((!waits_for_locks).then_some(0)).and_then(|at| state.holders.remove(at)) {
                self.give(&mut state, holder, SlotKind::LastResort);
            }
        }
        state.waiters().count() < waiting
    }
}
