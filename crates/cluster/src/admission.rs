//! Admits new transactions, unless an operator has paused the database or a [`Hold`](crate::hold::Hold) is in force.
//! While neither is, admission costs a few atomic operations.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicUsize};

use parking_lot::Mutex;
use tokio::sync::Notify;

#[derive(Clone, Copy)]
pub enum Reason {
    Paused = 1,
    Held = 2,
}

#[derive(Default)]
pub struct Admission {
    /// A bit for each `Reason`.
    closed: AtomicU8,
    /// The open transactions of two generations. New ones count in the one that `generation` names.
    inside: [AtomicUsize; 2],
    generation: AtomicUsize,
    revisions: Mutex<Revisions>,
    /// Admitted transactions that are themselves asking for a hold. The hold does not wait for them, or it would
    /// deadlock.
    exempt: AtomicUsize,
    changed: Notify,
}

/// The revisions of the map under which transactions began.
#[derive(Default)]
struct Revisions {
    /// No open transaction began under an earlier one.
    oldest: i64,
    /// What `oldest` becomes when the older generation has ended.
    next: Option<i64>,
}

/// Held for the length of a client's transaction.
pub struct Permit(Arc<Admission>, usize);

pub struct HoldExemption(Arc<Admission>);

impl Admission {
    pub fn try_admit(self: &Arc<Self>) -> Option<Permit> {
        while self.closed.load(SeqCst) == 0 {
            let generation = self.generation.load(SeqCst);
            self.inside[generation].fetch_add(1, SeqCst);
            let permit = Permit(Arc::clone(self), generation);
            // Checked again, because whoever changed either meanwhile may not have counted this transaction.
            if self.closed.load(SeqCst) == 0 && self.generation.load(SeqCst) == generation {
                return Some(permit);
            }
        }
        None
    }

    fn count(&self) -> usize {
        self.inside.iter().map(|count| count.load(SeqCst)).sum()
    }

    /// A revision of the map that no open transaction is older than. New transactions must be getting `present`, which
    /// repeated calls return once the older ones have ended. Nobody is kept waiting for that.
    pub fn oldest_revision(&self, present: i64) -> i64 {
        let mut revisions = self.revisions.lock();
        loop {
            match revisions.next {
                Some(_) if self.inside[1 - self.generation.load(SeqCst)].load(SeqCst) > 0 => return revisions.oldest,
                Some(next) => *revisions = Revisions { oldest: next, next: None },
                None if revisions.oldest >= present => return revisions.oldest,
                None => {
                    self.generation.fetch_xor(1, SeqCst);
                    revisions.next = Some(present);
                    self.changed.notify_waiters();
                }
            }
        }
    }

    /// Resolves once somebody waits for open transactions to end.
    pub async fn closed(&self) {
        self.when(|| (self.closed.load(SeqCst) != 0 || self.revisions.lock().next.is_some()).then_some(())).await;
    }

    pub async fn admit(self: &Arc<Self>) -> Permit {
        self.when(|| self.try_admit()).await
    }

    pub fn close(&self, reason: Reason) {
        self.closed.fetch_or(reason as u8, SeqCst);
        self.changed.notify_waiters();
    }

    pub fn open(&self, reason: Reason) {
        if self.closed.fetch_and(!(reason as u8), SeqCst) & reason as u8 != 0 {
            self.changed.notify_waiters();
        }
    }

    pub fn is_closed(&self, reason: Reason) -> bool {
        self.closed.load(SeqCst) & reason as u8 != 0
    }

    /// Waits until the admitted transactions have ended, or `reason` no longer closes admission.
    pub async fn drained(&self, reason: Reason) {
        let exempt = || if matches!(reason, Reason::Held) { self.exempt.load(SeqCst) } else { 0 };
        self.when(|| (self.count() <= exempt() || !self.is_closed(reason)).then_some(())).await;
    }

    pub fn exempt_from_hold(self: &Arc<Self>) -> HoldExemption {
        self.exempt.fetch_add(1, SeqCst);
        self.changed.notify_waiters();
        HoldExemption(Arc::clone(self))
    }

    async fn when<T>(&self, check: impl Fn() -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(value) = check() {
                return value;
            }
            changed.await;
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let admission = &self.0;
        admission.inside[self.1].fetch_sub(1, SeqCst);
        if admission.closed.load(SeqCst) != 0 && admission.count() <= admission.exempt.load(SeqCst) {
            admission.changed.notify_waiters();
        }
    }
}

impl Drop for HoldExemption {
    fn drop(&mut self) {
        self.0.exempt.fetch_sub(1, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_closed_gate_drains_and_opens_only_when_every_reason_is_gone() {
        let admission = Arc::<Admission>::default();
        let open_transaction = admission.try_admit().unwrap();
        admission.close(Reason::Paused);
        admission.close(Reason::Held);
        let (mut drained, mut admitted) = (admission.drained(Reason::Paused).boxed(), admission.admit().boxed());
        assert!((&mut drained).now_or_never().is_none());
        drop(open_transaction);
        assert!(drained.now_or_never().is_some());
        admission.open(Reason::Held);
        assert!((&mut admitted).now_or_never().is_none());
        admission.open(Reason::Paused);
        assert!(admitted.now_or_never().is_some());
    }

    #[test]
    fn a_revision_is_the_oldest_once_the_transactions_from_before_it_have_ended() {
        let admission = Arc::<Admission>::default();
        let first = admission.try_admit().unwrap();
        assert_eq!(admission.oldest_revision(1), 0);
        let second = admission.try_admit().unwrap();
        assert_eq!(admission.oldest_revision(2), 0);
        drop(first);
        assert_eq!(admission.oldest_revision(2), 1);
        let _third = admission.try_admit().unwrap();
        drop(second);
        assert_eq!(admission.oldest_revision(2), 2);
    }

    #[test]
    fn a_hold_does_not_wait_for_the_transaction_that_asked_for_it() {
        let admission = Arc::<Admission>::default();
        let (_permit, _excuse) = (admission.try_admit().unwrap(), admission.exempt_from_hold());
        admission.close(Reason::Held);
        admission.close(Reason::Paused);
        assert!(admission.drained(Reason::Held).now_or_never().is_some());
        assert!(admission.drained(Reason::Paused).now_or_never().is_none());
    }
}
