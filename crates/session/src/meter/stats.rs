//! What one database's clients have done since the router started. Its size does not depend on what they send.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::frequent::Frequent;
use super::hot_keys::HotKeys;
use super::{RequestKind, ShardsUsed};
use shardwire_base::counters::{Counter, Histogram, micros};
use shardwire_base::placement::ShardId;

/// No config can have more shards.
const MOST_SHARDS: usize = 1024;

type ByKind = [Histogram; RequestKind::ALL.len()];

pub struct Stats {
    pub counters: Counters,
    pub hot_keys: HotKeys,
    /// The statements that used several shards, by their text without values.
    pub fan_outs: Mutex<Frequent<String, FanOutCounts>>,
    /// Indexed by the shards that a request used: none, several, and then each single shard.
    latencies: Box<[OnceLock<Box<ByKind>>]>,
    slow_micros: AtomicU64,
    /// The totals at the start of the current period, and of the previous one.
    periods: Mutex<[(Instant, Totals); 2]>,
}

#[derive(Default)]
pub struct Counters {
    pub statements: Counter,
    pub transactions: Counter,
    pub transaction_micros: Counter,
    pub received_bytes: Counter,
    pub sent_bytes: Counter,
    pub plan_hits: Counter,
    pub plan_misses: Counter,
    pub errors: Counter,
    pub refusals: Counter,
    pub unknown_commits: Counter,
    pub slow_requests: Counter,
}

#[derive(Clone, Copy, Default)]
pub struct FanOutCounts {
    pub calls: u64,
    /// Summed over the calls.
    pub shards: u64,
}

/// The figures that PgBouncer reports.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub transactions: u64,
    pub statements: u64,
    pub received_bytes: u64,
    pub sent_bytes: u64,
    pub transaction_micros: u64,
    pub request_micros: u64,
    pub wait_micros: u64,
}

impl Stats {
    pub fn new(slow: Duration) -> Self {
        Self {
            counters: Counters::default(),
            hot_keys: HotKeys::default(),
            fan_outs: Mutex::default(),
            latencies: (0..2 + MOST_SHARDS).map(|_| OnceLock::new()).collect(),
            slow_micros: AtomicU64::new(micros(slow)),
            periods: Mutex::new([(Instant::now(), Totals::default()); 2]),
        }
    }

    /// Zero turns the slow-statement log off.
    pub fn set_slow(&self, slow: Duration) {
        self.slow_micros.store(micros(slow), Ordering::Relaxed);
    }

    #[inline]
    pub(super) fn slow_micros(&self) -> Option<u64> {
        Some(self.slow_micros.load(Ordering::Relaxed)).filter(|&micros| micros > 0)
    }

    #[inline]
    pub(super) fn record(&self, kind: RequestKind, reach: ShardsUsed, duration: Duration) {
        let position = match reach {
            ShardsUsed::None => 0,
            ShardsUsed::Several => 1,
            ShardsUsed::One(shard) => 2 + shard.index(),
        };
        if let Some(by_kind) = self.latencies.get(position) {
            by_kind.get_or_init(Box::default)[kind as usize].record(duration);
        }
    }

    /// The histograms that have counted anything.
    pub fn latencies(&self) -> impl Iterator<Item = (RequestKind, ShardsUsed, &Histogram)> {
        let reaches =
            [ShardsUsed::None, ShardsUsed::Several].into_iter().chain((0..u16::MAX).map(ShardId).map(ShardsUsed::One));
        (reaches.zip(&self.latencies))
            .filter_map(|(reach, by_kind)| Some((reach, by_kind.get()?)))
            .flat_map(|(reach, by_kind)| RequestKind::ALL.map(|kind| (kind, reach, &by_kind[kind as usize])))
            .filter(|(_, _, histogram)| histogram.counts().iter().any(|&count| count > 0))
    }

    /// `wait_micros` is the time that clients have waited for connections, which the pools count.
    pub fn totals(&self, wait_micros: u64) -> Totals {
        let counters = &self.counters;
        Totals {
            transactions: counters.transactions.get(),
            statements: counters.statements.get(),
            received_bytes: counters.received_bytes.get(),
            sent_bytes: counters.sent_bytes.get(),
            transaction_micros: counters.transaction_micros.get(),
            request_micros: self.latencies().map(|(_, _, histogram)| histogram.total_micros()).sum(),
            wait_micros,
        }
    }

    pub fn start_period(&self, totals: Totals) {
        self.hot_keys.start_period();
        let mut periods = self.periods.lock();
        *periods = [(Instant::now(), totals), periods[0]];
    }

    /// When the previous period started, and the totals then.
    pub fn baseline(&self) -> (Instant, Totals) {
        self.periods.lock()[1]
    }
}
