//! Lets transactions in, unless the database is paused or held. An open gate costs a few atomic operations.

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
pub struct Gate {
    /// A bit for each `Reason`.
    closed: AtomicU8,
    inside: AtomicUsize,
    /// Transactions inside that are themselves asking for a hold, which cannot wait for them.
    excused: AtomicUsize,
    changed: Notify,
}

/// Held for the length of a client's transaction.
pub struct Permit(Arc<Gate>);

pub struct Excuse(Arc<Gate>);

impl Gate {
    pub fn try_admit(self: &Arc<Self>) -> Option<Permit> {
        if self.closed.load(SeqCst) != 0 {
            return None;
        }
        self.inside.fetch_add(1, SeqCst);
        let permit = Permit(Arc::clone(self));
        // Whoever closed the gate meanwhile may not have seen this transaction.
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

    /// Waits until the open transactions have ended, or the gate is opened again.
    pub async fn drained(&self, reason: Reason) {
        let excused = || if matches!(reason, Reason::Held) { self.excused.load(SeqCst) } else { 0 };
        self.when(|| (self.inside.load(SeqCst) <= excused() || !self.is_closed(reason)).then_some(())).await;
    }

    pub fn excuse(self: &Arc<Self>) -> Excuse {
        self.excused.fetch_add(1, SeqCst);
        self.changed.notify_waiters();
        Excuse(Arc::clone(self))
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
        let gate = &self.0;
        let left = gate.inside.fetch_sub(1, SeqCst) - 1;
        if gate.closed.load(SeqCst) != 0 && left <= gate.excused.load(SeqCst) {
            gate.changed.notify_waiters();
        }
    }
}

impl Drop for Excuse {
    fn drop(&mut self) {
        self.0.excused.fetch_sub(1, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_closed_gate_drains_and_opens_only_when_every_reason_is_gone() {
        let gate = Arc::<Gate>::default();
        let open_transaction = gate.try_admit().unwrap();
        gate.close(Reason::Paused);
        gate.close(Reason::Held);
        let (mut drained, mut admitted) = (gate.drained(Reason::Paused).boxed(), gate.admit().boxed());
        assert!((&mut drained).now_or_never().is_none());
        drop(open_transaction);
        assert!(drained.now_or_never().is_some());
        gate.open(Reason::Held);
        assert!((&mut admitted).now_or_never().is_none());
        gate.open(Reason::Paused);
        assert!(admitted.now_or_never().is_some());
    }

    #[test]
    fn a_hold_does_not_wait_for_the_transaction_that_asked_for_it() {
        let gate = Arc::<Gate>::default();
        let (_permit, _excuse) = (gate.try_admit().unwrap(), gate.excuse());
        gate.close(Reason::Held);
        gate.close(Reason::Paused);
        assert!(gate.drained(Reason::Held).now_or_never().is_some());
        assert!(gate.drained(Reason::Paused).now_or_never().is_none());
    }
}
