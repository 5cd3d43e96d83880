//! Keeps one router's commits over several shards from becoming visible while its own clients take snapshots.
//!
//! Readers pass together, and so do commits; the two kinds take turns where they share a shard. A reader may be waiting
//! for a lock of the very commit that it holds up, so its pass expires, and it then has to take its snapshots again.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use shardwire_base::placement::{ShardId, ShardSet};

/// After this long a pass counts as stuck, and holds up only those who could see half of its commit.
const STUCK_AFTER: Duration = Duration::from_millis(200);
/// How often a waiter looks for passes that have expired.
const LOOK_EVERY: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct RouterBarrier {
    queue: Mutex<Queue>,
    /// How many commits are in the queue, readable without the lock.
    commits: AtomicUsize,
    changed: Notify,
}

#[derive(Default)]
struct Queue {
    entries: Vec<Entry>,
    serial: u64,
}

struct Entry {
    id: u64,
    /// Lower goes first. All who wait for the same thing share one, so that they pass together.
    turn: u64,
    purpose: Purpose,
    shards: ShardSet,
    is_admitted: bool,
    /// When it arrived, or else was admitted.
    since: Instant,
}

#[derive(Clone, Copy)]
enum Purpose {
    Read { lease: Duration },
    Commit { coordinator: ShardId },
}

pub struct Pass<'a> {
    barrier: &'a RouterBarrier,
    id: u64,
    is_commit: bool,
}

impl Entry {
    fn is_commit(&self) -> bool {
        matches!(self.purpose, Purpose::Commit { .. })
    }

    /// How many shards it shares with one of the other kind, up to 2.
    fn overlap(&self, other: &Self) -> usize {
        let shared = self.shards.iter().filter(|&shard| other.shards.contains(shard));
        if self.is_commit() == other.is_commit() { 0 } else { shared.take(2).count() }
    }

    fn holds_up(&self, waiter: &Self, now: Instant) -> bool {
        let age = now - self.since;
        match (self.overlap(waiter), self.is_admitted, self.purpose) {
            (0, ..) => false,
            (_, false, _) => self.turn < waiter.turn && age < STUCK_AFTER,
            (_, true, Purpose::Read { lease }) => age < lease,
            (overlap, true, Purpose::Commit { .. }) => overlap > 1 || age < STUCK_AFTER,
        }
    }
}

impl RouterBarrier {
    pub async fn admit_read(&self, shards: ShardSet, lease: Duration) -> Pass<'_> {
        self.admit(Purpose::Read { lease }, shards).await
    }

    pub async fn admit_commit(&self, shards: ShardSet, coordinator: ShardId) -> Pass<'_> {
        self.admit(Purpose::Commit { coordinator }, shards).await
    }

    #[inline]
    pub fn has_commits(&self) -> bool {
        self.commits.load(Ordering::SeqCst) > 0
    }

    /// Waits for the commits that may by now be visible elsewhere, and not yet on these shards. Returns false if it left
    /// one behind that is stuck.
    pub async fn await_commits(&self, shards: &ShardSet) -> bool {
        let is_due = |entry: &&Entry| match entry.purpose {
            Purpose::Commit { coordinator } if entry.is_admitted => {
                entry.shards.iter().any(|shard| shard != coordinator && shards.contains(shard))
            }
            _ => false,
        };
        let due: Vec<u64> = self.queue.lock().entries.iter().filter(is_due).map(|entry| entry.id).collect();
        self.until(|queue| {
            let latest = queue.entries.iter().filter(|entry| due.contains(&entry.id)).map(|entry| entry.since).max();
            latest.map_or(Some(true), |since| (since.elapsed() >= STUCK_AFTER).then_some(false))
        })
        .await
    }

    async fn admit(&self, purpose: Purpose, shards: ShardSet) -> Pass<'_> {
        let pass = {
            let mut queue = self.queue.lock();
            queue.serial += 1;
            let id = queue.serial;
            let mut entry = Entry { id, turn: id, purpose, shards, is_admitted: false, since: Instant::now() };
            let is_commit = entry.is_commit();
            let is_alike = |other: &&Entry| {
                !other.is_admitted && other.is_commit() == is_commit && entry.since - other.since < STUCK_AFTER
            };
            entry.turn = queue.entries.iter().find(is_alike).map_or(id, |other| other.turn);
            queue.entries.push(entry);
            self.commits.fetch_add(is_commit.into(), Ordering::SeqCst);
            Pass { barrier: self, id, is_commit }
        };
        self.until(|queue| queue.try_admit(pass.id)).await;
        pass
    }

    async fn until<T>(&self, check: impl Fn(&mut Queue) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(value) = check(&mut self.queue.lock()) {
                return value;
            }
            _ = timeout(LOOK_EVERY, changed).await;
        }
    }
}

impl Queue {
    fn try_admit(&mut self, id: u64) -> Option<()> {
        let (at, now) = (self.entries.iter().position(|entry| entry.id == id)?, Instant::now());
        if self.entries.iter().any(|other| other.holds_up(&self.entries[at], now)) {
            return None;
        }
        let entry = Entry { is_admitted: true, since: now, ..self.entries.remove(at) };
        self.entries.retain(|other| other.is_commit() || !other.is_admitted || other.overlap(&entry) == 0);
        self.entries.push(entry);
        Some(())
    }
}

impl Pass<'_> {
    /// Whether no commit has gone ahead in spite of this reader.
    pub fn is_valid(&self) -> bool {
        self.barrier.queue.lock().entries.iter().any(|entry| entry.id == self.id)
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        self.barrier.queue.lock().entries.retain(|entry| entry.id != self.id);
        self.barrier.commits.fetch_sub(self.is_commit.into(), Ordering::SeqCst);
        self.barrier.changed.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    const LONG: Duration = Duration::from_secs(600);

    fn shards(numbers: &[u16]) -> ShardSet {
        numbers.iter().copied().map(ShardId).collect()
    }

    #[tokio::test]
    async fn a_commit_waits_for_all_readers_of_its_shards_and_no_others() {
        let barrier = RouterBarrier::default();
        let readers =
            [barrier.admit_read(shards(&[0, 1]), LONG).await, barrier.admit_read(shards(&[1, 2]), LONG).await];
        assert!(barrier.admit_commit(shards(&[3, 4]), ShardId(4)).now_or_never().is_some());
        let mut commit = barrier.admit_commit(shards(&[1, 2]), ShardId(2)).boxed();
        assert!((&mut commit).now_or_never().is_none());
        assert!(readers.iter().all(Pass::is_valid));
        drop(readers);
        let _commit = commit.await;
        assert!(barrier.admit_read(shards(&[1, 2]), LONG).now_or_never().is_none());
        assert_eq!(barrier.await_commits(&shards(&[2])).now_or_never(), Some(true));
        assert!(!barrier.await_commits(&shards(&[1])).await);
    }

    #[tokio::test]
    async fn a_reader_whose_lease_has_run_out_loses_its_pass() {
        let barrier = RouterBarrier::default();
        let reader = barrier.admit_read(shards(&[0, 1]), Duration::ZERO).await;
        assert!(reader.is_valid());
        drop(barrier.admit_commit(shards(&[0, 1]), ShardId(1)).await);
        assert!(!reader.is_valid() && !barrier.has_commits());
    }
}
