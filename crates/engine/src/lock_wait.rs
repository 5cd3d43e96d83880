//! Makes a shard give up a wait for a lock soon, where waiting could close a cycle that one Postgres would not have.

use shardwire_base::error::Error;
use shardwire_base::placement::ShardId;
use shardwire_base::sqlstate;
use shardwire_cluster::connection::Connection;
use shardwire_txn::deadlock::SHORTEST_DEADLOCK;

/// How long a shard waits where no row is expected to be locked, in milliseconds.
const BRIEF: u64 = 5;

/// A wait that grows with each attempt, and stays too short for the deadlock detector. It is random, so that two
/// transactions that wait for each other do not both give up.
pub fn growing(attempt: u64) -> u64 {
    let least = (attempt.max(1) * 20).min(SHORTEST_DEADLOCK.as_millis() as u64 / 4);
    rand::random_range(least..=2 * least)
}

/// For each round of a statement that locks rows on several shards: the shard that goes first and may wait for as long
/// as it takes, and how long the others may.
///
/// The first round runs all at once. Then they take turns. One starts on the `lowest` shard, so that statements for the
/// same rows queue there. The next waits out the lock that stopped it, and hopes that the other rows are free by then.
pub fn turn(round: u64, lowest: Option<ShardId>, contended: Option<ShardId>) -> (Option<ShardId>, u64) {
    match round {
        0 => (None, BRIEF),
        _ if round % 2 == 1 => (lowest, growing(round)),
        _ => (contended, BRIEF),
    }
}

/// Queues the limit, and keeps the client's own `lock_timeout` in another setting meanwhile. It must follow a
/// savepoint.
pub fn limit(connection: &mut Connection, milliseconds: u64) {
    connection.run(&format!(
        "SELECT pg_catalog.set_config('lock_timeout', '{milliseconds}ms', true) WHERE pg_catalog.set_config(\
         'shardwire.lock_timeout', pg_catalog.current_setting('lock_timeout'), true) IS NOT NULL"
    ));
}

pub fn restore(connection: &mut Connection) {
    connection.run(
        "SELECT pg_catalog.set_config('lock_timeout', pg_catalog.current_setting('shardwire.lock_timeout'), true)",
    );
}

pub fn gave_up(error: &Error) -> bool {
    error.code() == sqlstate::LOCK_NOT_AVAILABLE
}
