//! Makes a shard give up a wait for a lock soon, where waiting could close a cycle that one Postgres would not have.

use shardwire_base::error::Error;
use shardwire_base::sqlstate;
use shardwire_cluster::connection::Connection;
use shardwire_txn::deadlock::SHORTEST_DEADLOCK;

/// How long a shard waits where no row is expected to be locked, in milliseconds.
pub const BRIEF: u64 = 5;

/// A wait that grows with each attempt, and stays too short for the deadlock detector. It is random, so that two
/// transactions that wait for each other do not both give up.
pub fn growing(attempt: u64) -> u64 {
    let least = (attempt.max(1) * 20).min(SHORTEST_DEADLOCK.as_millis() as u64 / 4);
    rand::random_range(least..=2 * least)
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
