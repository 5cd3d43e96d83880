//! Cancels what one client is running. A connection stops being a target before it goes back to its pool.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;

use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_cluster::connection::Remote;
use shardwire_cluster::pool::Backend;

#[derive(Clone, Default)]
pub struct CancelHandle(Arc<SharedCancel>);

#[derive(Default)]
struct SharedCancel {
    /// Whether `state.reason` is set, readable without the lock.
    requested: AtomicBool,
    state: Mutex<CancelState>,
    changed: Notify,
}

#[derive(Default)]
struct CancelState {
    targets: Vec<Arc<Remote>>,
    reason: Option<Error>,
    in_flight: usize,
    shielded: bool,
}

impl CancelHandle {
    pub async fn cancel(&self) {
        self.cancel_as(Error::new(sqlstate::QUERY_CANCELED, "canceling statement due to user request")).await;
    }

    /// Like a client's cancel, but the statement fails with `reason`.
    pub async fn cancel_as(&self, reason: Error) {
        let cancels: Vec<_> = {
            let mut state = self.0.state.lock();
            if state.shielded {
                return;
            }
            state.reason = Some(reason);
            state.in_flight += 1;
            self.0.requested.store(true, Ordering::SeqCst);
            state.targets.iter().map(Remote::cancel).collect()
        };
        self.0.changed.notify_waiters();
        let shared = Arc::clone(&self.0);
        // A task of its own, so that the count falls even if the caller stops waiting.
        let sent = tokio::spawn(async move {
            join_all(cancels).await;
            shared.state.lock().in_flight -= 1;
            shared.changed.notify_waiters();
        });
        _ = sent.await;
    }

    /// Fails if a cancel request is pending, as when one arrived while no shard was running a statement.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.take_reason().map_or(Ok(()), Err)
    }

    /// Resolves with the reason once a cancel comes.
    pub async fn cancelled(&self) -> Error {
        self.wait_for(|| self.take_reason()).await
    }

    /// Runs `work`, and drops it if a cancel comes first.
    pub async fn unless_cancelled<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            outcome = work => Ok(outcome),
            reason = self.cancelled() => Err(reason),
        }
    }

    #[inline]
    pub fn take_reason(&self) -> Option<Error> {
        if !self.0.requested.load(Ordering::SeqCst) {
            return None;
        }
        let mut state = self.0.state.lock();
        self.0.requested.store(false, Ordering::SeqCst);
        state.reason.take()
    }

    /// Whether the client holds any connection.
    pub fn has_targets(&self) -> bool {
        !self.0.state.lock().targets.is_empty()
    }

    pub fn targets(&self) -> Vec<Arc<Remote>> {
        self.0.state.lock().targets.clone()
    }

    pub fn backends(&self) -> Vec<Backend> {
        self.0.state.lock().targets.iter().map(|target| target.backend()).collect()
    }

    /// Waits until no cancel request is still being sent to a shard.
    pub(super) async fn quiet(&self) {
        self.wait_for(|| (self.0.state.lock().in_flight == 0).then_some(())).await;
    }

    /// Ignores cancels until the targets are cleared.
    pub(super) fn shield(&self) {
        self.0.state.lock().shielded = true;
    }

    pub(super) fn add_target(&self, remote: &Arc<Remote>) {
        self.0.state.lock().targets.push(Arc::clone(remote));
    }

    pub(super) fn remove_target(&self, remote: &Arc<Remote>) {
        let mut state = self.0.state.lock();
        state.targets.retain(|target| !Arc::ptr_eq(target, remote));
        state.shielded &= !state.targets.is_empty();
    }

    async fn wait_for<T>(&self, ready: impl Fn() -> Option<T>) -> T {
        loop {
            let changed = self.0.changed.notified();
            match ready() {
                Some(value) => return value,
                None => changed.await,
            }
        }
    }
}
