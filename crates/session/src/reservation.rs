//! Counts the large messages that all clients hold in the router at once, so that together they cannot exhaust it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;

/// Less than this is not counted.
const LARGE_BYTES: usize = 256 << 10;
/// The limit, in messages of the largest size.
const LARGEST_AT_ONCE: usize = 3;
const LEAST_LIMIT: usize = 64 << 20;

/// One client's part of the count.
pub struct MemoryReservation {
    router: Arc<AtomicUsize>,
    own: usize,
    pub largest_frame: usize,
}

impl MemoryReservation {
    pub fn new(router: Arc<AtomicUsize>, largest_frame: usize) -> Self {
        Self { router, own: 0, largest_frame }
    }

    /// Notes how much the client holds now.
    #[inline]
    pub fn hold(&mut self, bytes: usize) -> Result<()> {
        if bytes < LARGE_BYTES && self.own == 0 { Ok(()) } else { self.recount(bytes) }
    }

    #[cold]
    fn recount(&mut self, bytes: usize) -> Result<()> {
        let before = std::mem::replace(&mut self.own, if bytes < LARGE_BYTES { 0 } else { bytes });
        let Some(more) = self.own.checked_sub(before).filter(|&more| more > 0) else {
            self.router.fetch_sub(before - self.own, Relaxed);
            return Ok(());
        };
        let limit = self.largest_frame.saturating_mul(LARGEST_AT_ONCE).max(LEAST_LIMIT);
        if self.router.fetch_add(more, Relaxed) + more <= limit {
            return Ok(());
        }
        // The bytes are released at once, so that no other client is refused because of them.
        self.router.fetch_sub(std::mem::take(&mut self.own), Relaxed);
        Err(Error::new(
            sqlstate::OUT_OF_MEMORY,
            format!("clients are sending more than {limit} bytes of large messages at once"),
        )
        .with_hint("Try again, or raise max_message_bytes.")
        .with_severity("FATAL"))
    }
}

impl Drop for MemoryReservation {
    fn drop(&mut self) {
        self.router.fetch_sub(self.own, Relaxed);
    }
}
