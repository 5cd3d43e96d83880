//! Counts that many threads add to without a lock. A reader may be one addition behind, and is never wrong by more.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

/// The upper bounds of the buckets, in microseconds. One more bucket takes the rest.
pub const BOUNDS: [u64; 15] = [
    100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000, 1_000_000, 5_000_000,
    30_000_000,
];

#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Ordering::Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

#[derive(Default)]
pub struct Histogram {
    micros: Counter,
    buckets: [Counter; BOUNDS.len() + 1],
}

#[inline]
pub fn micros(duration: Duration) -> u64 {
    duration.as_micros() as u64
}

impl Histogram {
    #[inline]
    pub fn record(&self, duration: Duration) {
        let micros = micros(duration);
        self.micros.add(micros);
        self.buckets[BOUNDS.iter().take_while(|&&bound| bound < micros).count()].add(1);
    }

    /// Records the time until the result is dropped, so that work which is given up counts too.
    pub fn time(&self) -> Timer<'_> {
        Timer(self, Instant::now())
    }

    pub fn total_micros(&self) -> u64 {
        self.micros.get()
    }

    /// How many fell in each bucket, not counting the buckets below it.
    pub fn counts(&self) -> [u64; BOUNDS.len() + 1] {
        self.buckets.each_ref().map(Counter::get)
    }
}

pub struct Timer<'a>(&'a Histogram, Instant);

impl Drop for Timer<'_> {
    fn drop(&mut self) {
        self.0.record(self.1.elapsed());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bound_belongs_to_its_own_bucket() {
        let histogram = Histogram::default();
        [0, 100, 101, 30_000_001].into_iter().for_each(|micros| histogram.record(Duration::from_micros(micros)));
        assert_eq!(histogram.counts(), [2, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1]);
        assert_eq!(histogram.total_micros(), 30_000_202);
    }
}
