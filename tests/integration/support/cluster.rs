//! Empty databases to be shards. Each test has its own, so tests can run side by side.

use siphasher::sip::SipHasher24;
use tokio::sync::OnceCell;
use tokio_postgres::Client;

use super::{Postgres, Sql, connect, server_pool, try_connect};

/// Superuser URLs of running servers, with commas between, to use instead of a scratch one.
const SERVERS_VARIABLE: &str = "SHARDWIRE_TEST_SHARDS";

pub struct Cluster {
    shards: Vec<Database>,
}

struct Database {
    /// The URL of another database of the same server, from which this one is made and dropped.
    server: String,
    name: String,
    /// A connection to `server`, kept because a test may count statements hundreds of times.
    statistics: OnceCell<Client>,
}

impl Cluster {
    /// Databases on a server that other tests use too. Roles outlast the test, so give them names of its own.
    pub async fn new(shards: usize) -> Self {
        Self::with_options(shards, "").await
    }

    /// `options` go to `CREATE DATABASE`, such as `LOCALE_PROVIDER icu ICU_LOCALE 'en-US'`.
    pub async fn with_options(shards: usize, options: &str) -> Self {
        let servers = match std::env::var(SERVERS_VARIABLE) {
            Ok(urls) => urls.split(',').map(|url| url.trim().to_owned()).collect(),
            Err(_) => vec![server_pool::url()],
        };
        Self::create(servers.iter().cycle().take(shards).map(|server| (server.clone(), "template0")), options).await
    }

    /// One shard on each of these servers. A server may be named twice.
    pub async fn on(servers: &[&Postgres]) -> Self {
        Self::create(servers.iter().map(|server| (server.url("postgres"), "template0")), "").await
    }

    /// New databases that hold what these do. Nothing may be connected to these.
    pub async fn copy(&self) -> Self {
        Self::create(self.shards.iter().map(|database| (database.server.clone(), database.name.as_str())), "").await
    }

    /// Makes a shard from each pair of a server and a template on it.
    async fn create(templates: impl Iterator<Item = (String, &str)>, options: &str) -> Self {
        let id: u32 = rand::random();
        let mut cluster = Self { shards: Vec::new() };
        for on_one_server in templates.collect::<Vec<_>>().chunk_by(|a, b| a.0 == b.0) {
            let client = connect(&on_one_server[0].0).await;
            for (server, template) in on_one_server {
                let name = format!("test_{id:08x}_{}", cluster.shards.len());
                client.run(&format!("CREATE DATABASE {name} TEMPLATE {template} STRATEGY FILE_COPY {options}")).await;
                cluster.shards.push(Database { server: server.clone(), name, statistics: OnceCell::new() });
            }
        }
        cluster
    }

    fn by_server(&self) -> impl Iterator<Item = &[Database]> {
        self.shards.chunk_by(|a, b| a.server == b.server)
    }

    pub fn shard_count(&self) -> usize {
        self.shards.len()
    }

    /// The shard's database name on its server.
    pub fn name(&self, shard: usize) -> &str {
        &self.shards[shard].name
    }

    pub fn url(&self, shard: usize) -> String {
        let Database { server, name, .. } = &self.shards[shard];
        let (address, rest) = server.rsplit_once('/').unwrap();
        format!("{address}/{name}{}", rest.find('?').map_or("", |start| &rest[start..]))
    }

    pub fn urls(&self) -> Vec<String> {
        (0..self.shard_count()).map(|shard| self.url(shard)).collect()
    }

    /// A superuser's connection straight to the shard.
    pub async fn connect(&self, shard: usize) -> Client {
        connect(&self.url(shard)).await
    }

    /// Runs a statement straight on every shard, and returns each shard's rows.
    pub async fn on_each(&self, sql: &str) -> Vec<Vec<String>> {
        let mut rows = Vec::new();
        for shard in 0..self.shard_count() {
            rows.push(self.connect(shard).await.rows(sql).await);
        }
        rows
    }

    /// Text keys that the default layout puts on this shard.
    pub fn keys_on(&self, shard: usize) -> impl Iterator<Item = String> + use<> {
        let shards = self.shard_count();
        (0..).map(|n| format!("key{n}")).filter(move |key| shard_of(key.as_bytes(), shards) == shard)
    }

    pub fn key_on(&self, shard: usize) -> String {
        self.keys_on(shard).next().unwrap()
    }

    /// Keeps very long or very many statements out of the file that `shards_that_ran` reads.
    /// It holds for connections that are opened later.
    pub async fn stop_tracking(&self) {
        let alter =
            |database: &Database| format!("ALTER DATABASE {} SET pg_stat_statements.track = none;", database.name);
        for databases in self.by_server() {
            connect(&databases[0].server).await.run(&databases.iter().map(alter).collect::<String>()).await;
        }
    }

    /// Starts a new count for `shards_that_ran`. A server of the test's own does not count statements.
    pub async fn forget_statements(&self) {
        for database in &self.shards {
            let reset = "SELECT pg_stat_statements_reset(0, oid, 0) FROM pg_database";
            database.statistics().await.run(&format!("{reset} WHERE datname = '{}'", database.name)).await;
        }
    }

    /// The shards that finished a query or a row change since `forget_statements`, whose text matches this regular
    /// expression in any case. Constants in the text read `$1`, so match on a table's name.
    pub async fn shards_that_ran(&self, pattern: &str) -> Vec<usize> {
        let sql = "SELECT FROM pg_stat_statements JOIN pg_database d ON d.oid = dbid \
                   WHERE CASE WHEN datname = $1 AND calls > 0 THEN query ~* $2 END";
        let mut shards = Vec::new();
        for (shard, database) in self.shards.iter().enumerate() {
            if !database.statistics().await.query(sql, &[&database.name, &pattern]).await.unwrap().is_empty() {
                shards.push(shard);
            }
        }
        shards
    }
}

impl Database {
    async fn statistics(&self) -> &Client {
        let open = async || {
            let client = connect(&self.server).await;
            // The lock keeps two tests from creating the extension at once.
            client.run("SELECT pg_advisory_xact_lock(1); CREATE EXTENSION IF NOT EXISTS pg_stat_statements").await;
            client
        };
        self.statistics.get_or_init(open).await
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let drop_databases = async {
            for databases in self.by_server() {
                // A test may have left its server down, or a transaction prepared.
                let Ok(client) = try_connect(&databases[0].server).await else { continue };
                for Database { name, .. } in databases {
                    let _ = client.try_rows(&format!("DROP DATABASE {name} WITH (FORCE)")).await;
                }
            }
        };
        // The test's own runtime cannot be entered from here.
        std::thread::scope(|scope| {
            let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            let _ = scope.spawn(move || runtime().block_on(drop_databases)).join();
        });
    }
}

/// Where the default layout puts a key, worked out from `docs/placement.md` without the router's code.
pub fn shard_of(key_bytes: &[u8], shards: usize) -> usize {
    const PARTITIONS: usize = 4096;
    let hash = SipHasher24::new_with_keys(0x0706_0504_0302_0100, 0x0f0e_0d0c_0b0a_0908).hash(key_bytes);
    let partition = (hash % PARTITIONS as u64) as usize;
    let end_of = |shard: usize| (shard + 1) * (PARTITIONS / shards) + (shard + 1).min(PARTITIONS % shards);
    (0..shards).find(|&shard| partition < end_of(shard)).unwrap()
}
