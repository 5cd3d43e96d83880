//! Admits new transactions, unless an operator has paused the database or a [`Hold`](crate::hold::Hold) is in force.
//! While neither is, admission costs a few atomic operations.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicUsize};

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
    inside: AtomicUsize,
    /// Admitted transactions that are themselves asking for a hold. The hold does not wait for them, or it would
    /// deadlock.
    exempt: AtomicUsize,
    changed: Notify,
}

/// Held for the length of a client's transaction.
pub struct Permit(Arc<Admission>);

pub struct HoldExemption(Arc<Admission>);

impl Admission {
    pub fn try_admit(self: &Arc<Self>) -> Option<Permit> {
        if self.closed.load(SeqCst) != 0 {
            return None;
        }
        self.inside.fetch_add(1, SeqCst);
        let permit = Permit(Arc::clone(self));
        // Checked again, because whoever closed admission meanwhile may not have counted this transaction.
        (self.closed.load(SeqCst) == 0).then_some(permit)
    }

    pub async fn admit(self: &Arc<Self>) -> Permit {
        self.when(|| self.try_admit()).await
    }

    pub fn close(&self, reason: Reason) {
        self.closed.fetch_or(reason as u8, SeqCst);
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
        self.when(|| (self.inside.load(SeqCst) <= exempt() || !self.is_closed(reason)).then_some(())).await;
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
        let left = admission.inside.fetch_sub(1, SeqCst) - 1;
        if admission.closed.load(SeqCst) != 0 && left <= admission.exempt.load(SeqCst) {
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
    fn a_hold_does_not_wait_for_the_transaction_that_asked_for_it() {
        let admission = Arc::<Admission>::default();
        let (_permit, _excuse) = (admission.try_admit().unwrap(), admission.exempt_from_hold());
        admission.close(Reason::Held);
        admission.close(Reason::Paused);
        assert!(admission.drained(Reason::Held).now_or_never().is_some());
        assert!(admission.drained(Reason::Paused).now_or_never().is_none());
    }
}
