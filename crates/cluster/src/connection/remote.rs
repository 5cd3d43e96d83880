//! A handle through which other tasks can cancel a connection's statement, or fail the connection, without holding it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::task::Context;
use std::time::SystemTime;

use futures_util::task::AtomicWaker;

use crate::dial::{Canceller, Dialed, Stream};
use crate::pool::Backend;
use shardwire_base::placement::ShardId;

pub struct Remote {
    pub shard: ShardId,
    pub pid: i32,
    /// `None` for a Unix socket.
    pub address: Option<SocketAddr>,
    pub connected: SystemTime,
    /// Its transaction has it only for the sake of a snapshot.
    pub only_holds_snapshot: AtomicBool,
    canceller: Canceller,
    /// Cancels that may still reach the server. While there is one, no other client gets the connection.
    cancels: AtomicUsize,
    severed: AtomicBool,
    waiter: AtomicWaker,
}

impl Remote {
    pub(super) fn new(shard: ShardId, dialed: &Dialed) -> Self {
        let address = match &dialed.stream {
            Stream::Unix(_) => None,
            Stream::Tcp(stream) => stream.peer_addr().ok(),
            Stream::Tls(stream) => stream.get_ref().0.peer_addr().ok(),
        };
        Self {
            shard,
            pid: dialed.pid,
            address,
            connected: SystemTime::now(),
            only_holds_snapshot: AtomicBool::new(false),
            canceller: dialed.canceller.clone(),
            cancels: AtomicUsize::new(0),
            severed: AtomicBool::new(false),
            waiter: AtomicWaker::new(),
        }
    }

    pub fn backend(&self) -> Backend {
        Backend { shard: self.shard, pid: self.pid }
    }

    /// Sends a cancel request. It counts as in flight from this call until the server confirms it, which may be never.
    pub fn cancel(self: &Arc<Self>) -> impl Future<Output = ()> + use<> {
        self.cancels.fetch_add(1, Ordering::SeqCst);
        let this = Arc::clone(self);
        async move {
            if this.canceller.cancel().await.is_ok() {
                this.cancels.fetch_sub(1, Ordering::SeqCst);
            }
        }
    }

    /// Fails the task that waits on the connection. Used when the server has stopped answering.
    pub fn sever(&self) {
        self.severed.store(true, Ordering::SeqCst);
        self.waiter.wake();
    }

    pub(super) fn is_undisturbed(&self) -> bool {
        self.cancels.load(Ordering::SeqCst) == 0 && !self.severed.load(Ordering::SeqCst)
    }

    pub(super) fn poll_severed(&self, cx: &Context<'_>) -> bool {
        self.waiter.register(cx.waker());
        self.severed.load(Ordering::SeqCst)
    }
}
