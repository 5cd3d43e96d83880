//! The threads that serve clients. A client and its shard connections are on one thread, so a query wakes no other.
//!
//! Clients are packed onto as few workers as can carry the load, because a busy thread takes many events from each
//! wake-up. More workers are put to use as those fill, up to one for each core.

mod pump;
mod ring;
mod tcp;
#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use rustix::time::{ClockId, clock_gettime};
use tokio::net::{TcpStream, UnixStream};
use tokio::runtime::{Builder, Handle};

use self::pump::Pump;
use self::ring::Ring;
pub use self::tcp::BatchedTcp;

const BALANCE_EVERY: Duration = Duration::from_millis(200);
/// More workers are put to use once one of them takes more than this share of a core.
const GROW_ABOVE: f64 = 0.7;
/// A worker is taken out of use when the others would on average stay below this share of a core.
const SHRINK_BELOW: f64 = 0.45;

thread_local! {
    static CURRENT_WORKER: Cell<WorkerId> = const { Cell::new(WorkerId::Shared) };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkerId {
    Worker(u16),
    /// The work-stealing runtime, where logins, background work and very long statements hold up no client.
    Shared,
}

impl WorkerId {
    #[inline]
    pub fn current() -> Self {
        CURRENT_WORKER.get()
    }
}

pub struct Workers {
    workers: Vec<Handle>,
    shared: Handle,
    in_use: AtomicUsize,
}

impl Workers {
    /// Call this on the shared runtime. The threads last as long as the process.
    pub fn start(count: usize, batches: bool) -> io::Result<Arc<Self>> {
        let start = |number| start_worker(number, if batches { open_ring } else { || None });
        let workers = (0..u16::MAX).take(count.max(1)).map(start).collect::<io::Result<_>>()?;
        let this = Arc::new(Self { workers, shared: Handle::current(), in_use: AtomicUsize::new(1) });
        tokio::spawn(Arc::clone(&this).balance());
        Ok(this)
    }

    /// The worker that should serve a client at present. `client` is a random number that stays the same for that
    /// client.
    #[inline]
    pub fn worker_of(&self, client: u32) -> WorkerId {
        WorkerId::Worker((client % self.in_use.load(Ordering::Relaxed) as u32) as u16)
    }

    pub fn runtime(&self, worker_id: WorkerId) -> &Handle {
        match worker_id {
            WorkerId::Worker(number) => &self.workers[usize::from(number)],
            WorkerId::Shared => &self.shared,
        }
    }

    async fn balance(self: Arc<Self>) {
        loop {
            let in_use = self.in_use.load(Ordering::Relaxed);
            let loads = join_all(self.workers[..in_use].iter().map(measure_load)).await;
            self.in_use.store(workers_needed(&loads).clamp(1, self.workers.len()), Ordering::Relaxed);
        }
    }
}

fn open_ring() -> Option<Ring> {
    let unavailable = |error: &_| tracing::info!(%error, "no io_uring, so each read and write is a system call");
    Ring::open().inspect_err(unavailable).ok()
}

fn start_worker(number: u16, open_ring: fn() -> Option<Ring>) -> io::Result<Handle> {
    let pump = Arc::<Pump>::default();
    let sleeper = Arc::clone(&pump);
    let runtime = Builder::new_current_thread()
        .thread_stack_size(shardwire_sql::STACK_BYTES)
        .enable_all()
        .on_thread_park(move || sleeper.count_sleep())
        .build()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new().name(format!("worker {number}")).stack_size(shardwire_sql::STACK_BYTES).spawn(
        move || {
            CURRENT_WORKER.set(WorkerId::Worker(number));
            runtime.block_on(async {
                if let Some(ring) = open_ring() {
                    pump.start(ring);
                }
                std::future::pending::<()>().await;
            });
        },
    )?;
    Ok(handle)
}

/// The share of a core that a worker uses over the next interval. The caller does the waiting, because a timer on the
/// worker's runtime would make each of its sleeps more expensive.
async fn measure_load(worker: &Handle) -> f64 {
    let used = async || {
        let read = worker.spawn(async { Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)) });
        read.await.ok().and_then(Result::ok).unwrap_or_default()
    };
    let (started, before) = (Instant::now(), used().await);
    tokio::time::sleep(BALANCE_EVERY).await;
    used().await.saturating_sub(before).div_duration_f64(started.elapsed())
}

/// Doubles when a worker is overloaded, and shrinks by one at a time.
fn workers_needed(loads: &[f64]) -> usize {
    if loads.iter().any(|&load| load > GROW_ABOVE) {
        loads.len() * 2
    } else if loads.iter().sum::<f64>() < SHRINK_BELOW * (loads.len() as f64 - 1.0) {
        loads.len() - 1
    } else {
        loads.len()
    }
}

/// A socket whose events can be moved to the current thread. It works from any thread regardless, only slower.
pub trait Migrate {
    fn migrate(&mut self) -> io::Result<()>;
}

fn register_here(stream: &TcpStream) -> io::Result<TcpStream> {
    TcpStream::from_std(stream.as_fd().try_clone_to_owned()?.into())
}

impl Migrate for TcpStream {
    fn migrate(&mut self) -> io::Result<()> {
        *self = register_here(self)?;
        Ok(())
    }
}

impl Migrate for UnixStream {
    fn migrate(&mut self) -> io::Result<()> {
        *self = Self::from_std(self.as_fd().try_clone_to_owned()?.into())?;
        Ok(())
    }
}
