//! Does the reads and writes that a worker's streams have queued, a batch at a time.
//!
//! The pump is a task, so it runs after the tasks that are ready now, and by then they have all queued their writes. A
//! worker with few clients gains nothing by batching, so its streams make their own system calls.

use std::cell::OnceCell;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::task::{Poll, Waker};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::ring::{MOST_CALLS, Ring, Transfer};
use super::tcp::{SMALL_BYTES, Shared, consume};

/// A stream may have a read and a write in one batch.
const BATCH: usize = MOST_CALLS / 2;

/// Each write adds 1 to the pressure, and each sleep of the worker takes this much off.
const PRESSURE_PER_SLEEP: u8 = 2;
const BATCH_ABOVE: u8 = 16;
const MOST_PRESSURE: u8 = 64;

thread_local! {
    static PUMP: OnceCell<Arc<Pump>> = const { OnceCell::new() };
}

#[derive(Default)]
pub(super) struct Pump {
    queue: Mutex<WriteQueue>,
    /// Rises when the worker makes many writes between sleeps. It is an estimate, so a lost update does no harm.
    pressure: AtomicU8,
}

#[derive(Default)]
struct WriteQueue {
    streams: Vec<Arc<Shared>>,
    idle_pump: Option<Waker>,
}

impl Pump {
    pub fn current() -> Option<Arc<Self>> {
        PUMP.with(|pump| pump.get().cloned())
    }

    /// Makes this the thread's pump, and starts it on the thread's runtime.
    pub fn start(self: Arc<Self>, ring: Ring) {
        PUMP.with(|pump| _ = pump.set(Arc::clone(&self)));
        tokio::spawn(tokio::task::unconstrained(self.run(ring)));
    }

    #[inline]
    pub fn should_batch(&self) -> bool {
        self.pressure.load(Relaxed) >= BATCH_ABOVE
    }

    /// Counts a write, and returns whether the worker is busy enough to batch.
    #[inline]
    pub fn count_write(&self) -> bool {
        self.pressure.store((self.pressure.load(Relaxed) + 1).min(MOST_PRESSURE), Relaxed);
        self.should_batch()
    }

    pub fn count_sleep(&self) {
        self.pressure.store(self.pressure.load(Relaxed).saturating_sub(PRESSURE_PER_SLEEP), Relaxed);
    }

    pub fn enqueue(&self, stream: Arc<Shared>) {
        let mut queue = self.queue.lock();
        queue.streams.push(stream);
        queue.idle_pump.take().into_iter().for_each(Waker::wake);
    }

    async fn run(self: Arc<Self>, mut ring: Ring) {
        let (mut streams, mut buffers) = (Vec::new(), vec![[0; SMALL_BYTES]; BATCH]);
        poll_fn(|cx| {
            let mut queue = self.queue.lock();
            std::mem::swap(&mut queue.streams, &mut streams);
            queue.idle_pump = Some(cx.waker().clone());
            drop(queue);
            streams.chunks(BATCH).for_each(|batch| serve(batch, &mut ring, &mut buffers));
            streams.clear();
            Poll::Pending
        })
        .await
    }
}

/// Does one batch of transfers. The streams finish whatever the ring leaves undone. Only a pump ever locks several
/// streams at once, so this cannot deadlock.
fn serve(streams: &[Arc<Shared>], ring: &mut Ring, buffers: &mut [[u8; SMALL_BYTES]]) {
    let mut locked: SmallVec<[_; BATCH]> =
        streams.iter().map(|stream| (stream.dequeue(), stream.socket.lock())).collect();
    let mut transfers = SmallVec::<[_; MOST_CALLS]>::new();
    for (at, ((was_woken, socket), buffer)) in locked.iter().zip(&mut *buffers).enumerate() {
        let Some(socket) = &**socket else { continue };
        if !socket.unsent.is_empty() {
            transfers.push((2 * at, Transfer::Send(socket.fd(), &socket.unsent)));
        }
        if *was_woken && socket.is_awaited() {
            transfers.push((2 * at + 1, Transfer::Receive(socket.fd(), buffer)));
        }
    }
    let counts = ring.transfer(&mut transfers);
    drop(transfers);
    for (at, (was_woken, socket)) in locked.iter_mut().enumerate() {
        let Some(socket) = &mut **socket else { continue };
        consume(&mut socket.unsent, counts[2 * at]);
        socket.receive(&buffers[at][..counts[2 * at + 1]]);
        socket.finish_turn(&streams[at], *was_woken);
    }
}
