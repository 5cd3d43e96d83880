//! The keys that statements named most in the last two periods, from a sample. No client ever waits to be counted.

use foldhash::HashMap;
use parking_lot::Mutex;

use super::frequent::Frequent;
use shardwire_base::placement::{ColoId, Key, ShardId, ShardMap};
use shardwire_planner::{Arguments, Route};

/// One statement in this many is sampled.
pub const SAMPLE: u8 = 16;
/// A statement with a long list of keys must not crowd out all others.
const KEYS_PER_STATEMENT: usize = 8;
const LONGEST_KEY: usize = 128;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct HotKey {
    pub colo: ColoId,
    pub shard: ShardId,
    pub text: String,
}

/// The current period's samples, and the previous one's.
#[derive(Default)]
pub struct HotKeys(Mutex<[Frequent<HotKey, u64>; 2]>);

impl HotKeys {
    #[cold]
    pub(super) fn sample(&self, route: &Route, arguments: &Arguments<'_>, map: &ShardMap) {
        let mut keys = Vec::new();
        route.each_key(arguments, &mut |colo, key| {
            if keys.len() < KEYS_PER_STATEMENT {
                let key = HotKey { colo, shard: map.shard_of(colo, key), text: spell(key) };
                // The tables of a join share their key.
                if !keys.contains(&key) {
                    keys.push(key);
                }
            }
        });
        let Some(mut periods) = self.0.try_lock() else { return };
        for key in &keys {
            periods[0].see(key).into_iter().for_each(|samples| *samples += 1);
        }
    }

    pub(super) fn start_period(&self) {
        let mut periods = self.0.lock();
        periods[1] = std::mem::take(&mut periods[0]);
    }

    /// Each key with about how many statements named it.
    pub fn estimates(&self) -> HashMap<HotKey, u64> {
        let mut estimates = HashMap::default();
        for (key, samples) in self.0.lock().iter().flat_map(Frequent::iter) {
            *estimates.entry(key.clone()).or_default() += samples * u64::from(SAMPLE);
        }
        estimates
    }
}

fn spell(key: &Key<'_>) -> String {
    match key {
        Key::Text(text) if text.len() > LONGEST_KEY => format!("{}...", String::from_utf8_lossy(&text[..LONGEST_KEY])),
        Key::Text(text) => String::from_utf8_lossy(text).into_owned(),
        _ => key.to_string(),
    }
}
