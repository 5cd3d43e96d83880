//! Mixed clients through reloads and shard restarts. `SOAK_SECONDS` sets the length, and `--nocapture` shows figures.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::task::block_in_place;
use tokio::time::sleep;
use tokio_postgres::{Client, Error};
use tokio_util::sync::CancellationToken;

use super::{Http, READER, admin, show};
use crate::support::{Cluster, Config, Postgres, Router, Sql, connect, eventually, patiently, try_connect};

const ACCOUNTS: u32 = 200;
const SCHEMA: &str = "CREATE TABLE accounts (shard_key varchar PRIMARY KEY, balance bigint NOT NULL);
    CREATE TABLE events (shard_key varchar, id bigint, PRIMARY KEY (shard_key, id))";
const THINK: Duration = Duration::from_millis(40);
/// What a client may hear while a shard is down, besides a lost connection.
const OUTAGE: [&str; 7] = ["08001", "08006", "08007", "57P01", "57P02", "57P03", "40P01"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Work {
    SimpleRead,
    PreparedRead,
    Insert,
    Transfer,
    Report,
    Session,
    Abandon,
}

const WORK: [Work; 7] =
    [Work::SimpleRead, Work::PreparedRead, Work::Insert, Work::Transfer, Work::Report, Work::Session, Work::Abandon];

#[derive(Default)]
struct Ledger {
    done: BTreeMap<Work, u64>,
    errors: BTreeMap<String, u64>,
    acknowledged: Vec<i64>,
}

impl Work {
    async fn run(self, client: &Client, url: &str, random: &mut StdRng, ledger: &Mutex<Ledger>) -> Result<(), Error> {
        let [key, other] = [(); 2].map(|()| format!("key{}", random.random_range(0..ACCOUNTS)));
        let id = random.random_range(0..i64::MAX);
        let change =
            |key: &str, by: i32| format!("UPDATE accounts SET balance = balance + {by} WHERE shard_key = '{key}'");
        match self {
            Self::SimpleRead => {
                let sql = format!("SELECT shard_key FROM accounts WHERE shard_key IN ('{key}') AND balance <> {id}");
                assert_eq!(client.try_rows(&sql).await?, [key]);
            }
            Self::PreparedRead => {
                let rows = client.query("SELECT shard_key FROM accounts WHERE shard_key = $1", &[&key]).await?;
                assert_eq!(rows[0].get::<_, &str>(0), key);
            }
            Self::Insert => {
                client.execute("INSERT INTO events VALUES ($1, $2)", &[&key, &id]).await?;
                ledger.lock().acknowledged.push(id);
            }
            Self::Transfer => {
                for sql in ["BEGIN", &change(&key, -7), &change(&other, 7), "COMMIT"] {
                    client.batch_execute(sql).await?;
                }
            }
            Self::Report => {
                assert_eq!(client.try_rows("SELECT count(*) FROM accounts").await?, [ACCOUNTS.to_string()]);
                assert_eq!(client.try_rows("SELECT shard_key FROM accounts ORDER BY balance LIMIT 5").await?.len(), 5);
            }
            Self::Session => {
                client.batch_execute(&format!("SET application_name = '{key}'; LISTEN {key}")).await?;
                assert_eq!(client.try_rows("SHOW application_name").await?, [key.as_str()]);
                client.batch_execute(&format!("NOTIFY {key}; UNLISTEN {key}")).await?;
                sleep(THINK).await;
            }
            Self::Abandon => {
                sleep(THINK * 5).await;
                try_connect(url).await?.batch_execute(&format!("BEGIN; {}", change(&key, 1000))).await?;
            }
        }
        Ok(())
    }

    /// On one connection throughout: the router must drop no client.
    async fn repeat(self, seed: u64, url: String, ledger: Arc<Mutex<Ledger>>, done: CancellationToken) {
        let (client, mut random) = (connect(&url).await, StdRng::seed_from_u64(seed));
        while !done.is_cancelled() {
            match patiently("a client's work", self.run(&client, &url, &mut random, &ledger)).await {
                Ok(()) => *ledger.lock().done.entry(self).or_default() += 1,
                Err(error) => {
                    let code = error.code().map_or("closed", |code| code.code());
                    assert!(OUTAGE.contains(&code), "{self:?}: {error:?}");
                    *ledger.lock().errors.entry(code.to_owned()).or_default() += 1;
                    client.run("ROLLBACK").await;
                }
            }
            sleep(THINK).await;
        }
    }
}

/// Without the pages of the executable, which come and go with the machine's load.
fn resident_kilobytes(router: &Router) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", router.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim().trim_end_matches(" kB").parse().unwrap()
}

fn open_files(router: &Router) -> usize {
    fs::read_dir(format!("/proc/{}/fd", router.pid())).unwrap().count()
}

fn median(samples: &[u64]) -> u64 {
    let mut sorted = samples.to_vec();
    sorted.sort_unstable();
    sorted[sorted.len() / 2]
}

/// Reloads every second, and stops or crashes a server now and then. Returns the memory in use at each second.
async fn disturb(router: &mut Router, http: Http, servers: &[Postgres; 2], length: Duration) -> Vec<u64> {
    let (config, started, mut memory, mut restarts) = (router.config(), Instant::now(), Vec::new(), 0);
    let between_restarts = (length / 4).min(Duration::from_secs(30));
    while started.elapsed() < length || memory.len() < 4 {
        sleep(Duration::from_secs(1)).await;
        memory.push(resident_kilobytes(router));
        http.scrape().await;
        let resized = config.clone().database(&format!("pool_size = {}", 6 + memory.len() % 5));
        router.reconfigure(if memory.len() % 2 == 0 { resized.append(READER) } else { resized });
        router.signal(libc::SIGHUP);
        if started.elapsed() > between_restarts * (restarts + 1) {
            let server = &servers[restarts as usize % 2];
            block_in_place(|| if restarts % 3 == 0 { server.crash() } else { server.stop() });
            block_in_place(|| server.start());
            restarts += 1;
        }
    }
    println!("{} reloads, {restarts} restarts of a server", memory.len());
    memory
}

#[tokio::test(flavor = "multi_thread")]
async fn mixed_clients_reloads_and_restarts_leak_nothing_and_lose_nothing() {
    let length = Duration::from_secs(std::env::var("SOAK_SECONDS").map_or(10, |text| text.parse().unwrap()));
    let servers = [(); 2].map(|()| Postgres::new(&["synchronous_commit = on"]));
    let cluster = Cluster::on(&[&servers[0], &servers[1], &servers[1]]).await;
    cluster.on_each(SCHEMA).await;
    let (config, http) = Http::add_to(Config::new(&cluster).server("slow_statement_ms = 1000"));
    let mut router = Router::start(config).await;
    let (client, admin) = (router.connect().await, admin(&router).await);
    for account in 0..ACCOUNTS {
        client.run(&format!("INSERT INTO accounts VALUES ('key{account}', 0)")).await;
    }
    admin.run("RECONNECT").await;
    let files_before = open_files(&router);

    let (ledger, done) = (Arc::<Mutex<Ledger>>::default(), CancellationToken::new());
    let start =
        |(work, seed): (&Work, u64)| tokio::spawn(work.repeat(seed, router.url(), ledger.clone(), done.clone()));
    let workers: Vec<_> = WORK.iter().chain(&WORK[..4]).zip(0..).map(start).collect();
    let memory = disturb(&mut router, http, &servers, length).await;
    done.cancel();
    for worker in workers {
        worker.await.unwrap();
    }
    let Ledger { done, errors, acknowledged } = std::mem::take(&mut *ledger.lock());
    let quarters: Vec<_> = memory.chunks_exact(memory.len() / 4).map(median).collect();
    println!("done: {done:?}\nerrors: {errors:?}\nmedian kB by quarter: {quarters:?}");
    assert_eq!(done.len(), WORK.len());

    let unfinished = "SELECT gid FROM pg_prepared_xacts UNION ALL \
        SELECT query FROM pg_stat_activity WHERE state LIKE 'idle in transaction%'";
    eventually("no transaction is left", async || cluster.on_each(unfinished).await.concat().is_empty()).await;
    let is_quiet = async || show(&admin, "POOLS", &["sv_active", "cl_waiting"]).await == ["0|0"; 3];
    eventually("every connection is back in its pool", is_quiet).await;
    eventually("the workers are forgotten", async || show(&admin, "CLIENTS", &["id"]).await.len() == 2).await;
    admin.run("RECONNECT").await;
    let files_after = open_files(&router);
    println!("open files: {files_before} before, {files_after} after");
    // The router keeps a few connections of its own to each shard, and opens them as it needs them.
    assert!(files_after <= files_before + 4 * cluster.shard_count());

    assert_eq!(client.value("SELECT sum(balance) FROM accounts").await, "0");
    let stored: HashSet<_> = client.rows("SELECT id FROM events").await.into_iter().collect();
    assert!(acknowledged.iter().all(|id| stored.contains(&id.to_string())));
    assert!(!router.log().contains("panicked") && !router.log().contains("the old one stays"));
    println!("{}", router.config().run(&["verify"]).await.success());
    // The first quarter warms up the caches, which a short run never finishes doing.
    let slack = if length < Duration::from_secs(300) { 32 << 10 } else { 4 << 10 };
    assert!(quarters[3] <= quarters[1] + slack, "memory grew: {quarters:?}");
}
