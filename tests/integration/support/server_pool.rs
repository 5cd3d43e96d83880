//! Scratch servers that tests take turns on, so that few have to start one.
//!
//! A server has one test at a time, because `CREATE DATABASE` waits for a checkpoint of the whole server, and
//! `DROP DATABASE` for an answer from every backend, even one that another test keeps blocked on its socket.

use parking_lot::Mutex;

use super::Postgres;

const SETTINGS: [&str; 4] = [
    "max_connections = 300",
    // These let `Cluster::shards_that_ran` see statements.
    "shared_preload_libraries = pg_stat_statements",
    "pg_stat_statements.track_utility = off",
    "pg_stat_statements.max = 50000",
];

static IDLE: Mutex<Vec<Postgres>> = Mutex::new(Vec::new());

thread_local! {
    /// Each test runs on a thread of its own, so its turn ends when it does.
    static LEASE: Lease = Lease::take();
}

struct Lease(Option<Postgres>);

impl Lease {
    fn take() -> Self {
        let idle = IDLE.lock().pop();
        Self(idle.or_else(|| Some(Postgres::new(&SETTINGS))))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        IDLE.lock().extend(self.0.take());
    }
}

/// A superuser's URL of the server that the calling test has to itself.
pub fn url() -> String {
    LEASE.with(|lease| lease.0.as_ref().unwrap().url("postgres"))
}
