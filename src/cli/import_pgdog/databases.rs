//! PgDog has a `[[databases]]` entry for each server. Its `shard` number, not its place in the file, gives the order.

use std::collections::BTreeMap;
use std::path::Path;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;

use super::section::{Notes, Section, invalid};
use shardwire_base::error::Result;
use shardwire_cluster::config::{ChannelBinding, Host, Login, Password, ShardUrl, SslMode};

#[derive(Serialize)]
pub struct DatabaseSection {
    name: String,
    shards: Vec<String>,
    pool_size: u32,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    reference_tables: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    multi_shard: Option<&'static str>,
}

/// What `[general]` says of all databases.
pub struct Defaults {
    pool_size: u32,
    ssl_mode: SslMode,
    ssl_root_cert: Option<String>,
    multi_shard: Option<&'static str>,
}

pub struct ImportedDatabase {
    pub name: String,
    pub reference_tables: Vec<String>,
    /// The login to put in the shard URLs, for entries that name no user.
    pub owner: Option<Login>,
    shards: Vec<ImportedShard>,
    pool_size: u32,
}

struct ImportedShard {
    /// The primary first. The router uses whichever is writable.
    hosts: Vec<Host>,
    database: String,
    user: Option<String>,
    password: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    Primary,
    Auto,
    Replica,
}

struct Server {
    role: Role,
    shard: ImportedShard,
    pool_size: Option<u32>,
    rest: Section,
}

impl Defaults {
    pub fn read(general: &mut Section, folder: &Path) -> Result<Self> {
        let ssl_mode = match general.text("tls_verify")?.as_deref() {
            Some("none" | "disabled") => SslMode::Disable,
            Some("prefer") | None => SslMode::Prefer,
            Some("verify_ca") => SslMode::VerifyCa,
            Some("verify_full") => SslMode::VerifyFull,
            Some(other) => return Err(invalid(format!("{general}: `tls_verify` cannot be {other:?}"))),
        };
        Ok(Self {
            pool_size: general.number("default_pool_size")?.unwrap_or(10),
            ssl_mode,
            ssl_root_cert: general.path("tls_server_ca_certificate", folder)?,
            multi_shard: general.flag("cross_shard_disabled")?.then_some("refuse"),
        })
    }
}

pub fn read(entries: Vec<Section>, defaults: &Defaults, notes: &mut Notes) -> Result<Vec<ImportedDatabase>> {
    let mut clusters = BTreeMap::<String, BTreeMap<usize, Vec<Server>>>::new();
    for mut entry in entries {
        let (name, number) = (entry.required("name")?, entry.number("shard")?.unwrap_or(0));
        let server = Server::read(entry, &name)?;
        clusters.entry(name).or_default().entry(number).or_default().push(server);
    }
    // Of two databases that share a shard, the one with more shards is kept. The other only reaches a shard directly.
    let mut clusters = Vec::from_iter(clusters);
    clusters.sort_by_key(|(_, shards)| std::cmp::Reverse(shards.len()));
    let mut databases: Vec<ImportedDatabase> = Vec::new();
    for (name, shards) in clusters {
        let what = format!("database {name:?}");
        if shards.values().flatten().all(|server| server.role == Role::Replica) {
            notes.dropped(what, "it has only replicas, and every statement runs on a primary");
            continue;
        }
        let database = ImportedDatabase::assemble(name, shards, defaults, notes)?;
        match databases.iter().find(|other| other.overlaps(&database)) {
            Some(other) => notes.dropped(what, format!("it is part of {:?}; use a routing hint there", other.name)),
            None => databases.push(database),
        }
    }
    Ok(databases)
}

impl Server {
    fn read(mut entry: Section, cluster: &str) -> Result<Self> {
        let role = match entry.text("role")?.as_deref() {
            Some("primary") | None => Role::Primary,
            Some("auto") => Role::Auto,
            Some("replica") => Role::Replica,
            Some(other) => return Err(invalid(format!("{entry}: `role` is {other:?}, not primary, replica or auto"))),
        };
        entry.accept("pooler_mode", &["transaction"]);
        let shard = ImportedShard {
            hosts: vec![Host { name: entry.required("host")?, port: entry.number("port")?.unwrap_or(5432) }],
            database: entry.text("database_name")?.unwrap_or_else(|| cluster.into()),
            user: entry.text("user")?,
            password: entry.text("password")?,
        };
        Ok(Self { role, shard, pool_size: entry.number("pool_size")?, rest: entry })
    }
}

impl ImportedShard {
    /// `servers` starts with the one most likely to be writable.
    fn assemble(what: &str, servers: Vec<Server>, notes: &mut Notes) -> Result<Self> {
        let mut whole: Option<Self> = None;
        for Server { role, shard, rest, .. } in servers {
            match (&mut whole, role) {
                (None, Role::Replica) => break,
                (None, _) => whole = Some(shard),
                (Some(_), Role::Primary) => {
                    let hint = "Give each entry its `shard` number, or role = \"replica\".";
                    return Err(invalid(format!("{rest}: {what} has two primaries")).with_hint(hint));
                }
                (Some(whole), _) if whole.database != shard.database => {
                    notes.dropped(&rest, "a replica must have its primary's `database_name`");
                }
                (Some(whole), _) => {
                    let why = "it takes reads only if you add `replica_reads = true`, and it gets the primary's login";
                    notes.dropped(format!("{rest}: reading from the replica"), why);
                    whole.hosts.extend(shard.hosts);
                }
            }
            rest.finish(notes);
        }
        whole.ok_or_else(|| invalid(format!("{what} has no primary")))
    }

    fn is_same(&self, other: &Self) -> bool {
        self.database == other.database && self.hosts.iter().any(|host| other.hosts.contains(host))
    }

    /// What `pgdog.toml` says wins over what `users.toml` does.
    fn login(&self, of_user: &Login) -> Login {
        let password = self.password.clone().map(Password::text).or_else(|| of_user.password.clone());
        Login { role: self.user.clone().unwrap_or_else(|| of_user.role.clone()), password }
    }

    fn url(&self, owner: &Login, defaults: &Defaults) -> String {
        let url = ShardUrl {
            hosts: self.hosts.clone(),
            login: self.login(owner),
            channel_binding: ChannelBinding::default(),
            database: self.database.clone(),
            ssl_mode: defaults.ssl_mode,
            ssl_root_cert: defaults.ssl_root_cert.as_ref().map(Into::into),
            ssl_cert: None,
            ssl_key: None,
            options: None,
        };
        let password = url
            .login
            .password
            .as_ref()
            .and_then(Password::as_text)
            .map(|text| utf8_percent_encode(text, NON_ALPHANUMERIC));
        url.without_password().replacen('@', &password.map_or("@".into(), |password| format!(":{password}@")), 1)
    }
}

impl ImportedDatabase {
    fn assemble(
        name: String,
        numbered: BTreeMap<usize, Vec<Server>>,
        defaults: &Defaults,
        notes: &mut Notes,
    ) -> Result<Self> {
        let (mut shards, mut sizes) = (Vec::new(), Vec::new());
        for (number, mut servers) in numbered {
            if number != shards.len() {
                let message = format!("database {name:?} has a shard {number}, but no shard {}", shards.len());
                return Err(invalid(message).with_hint("Shard numbers start at 0 and leave no gap."));
            }
            servers.sort_by_key(|server| server.role);
            sizes.extend(servers.first().map(|server| server.pool_size.unwrap_or(defaults.pool_size)));
            shards.push(ImportedShard::assemble(&format!("shard {number} of database {name:?}"), servers, notes)?);
        }
        let pool_size = sizes.iter().copied().min().unwrap_or(defaults.pool_size);
        if sizes.iter().any(|&size| size != pool_size) {
            notes.dropped(format!("database {name:?}: pool_size by shard"), format!("all get the least, {pool_size}"));
        }
        Ok(Self { name, reference_tables: Vec::new(), owner: None, shards, pool_size })
    }

    /// Whether the two share a shard. A second name for exactly the same shards does not count.
    fn overlaps(&self, other: &Self) -> bool {
        let is_alias = self.shards.len() == other.shards.len()
            && self.shards.iter().zip(&other.shards).all(|(ours, theirs)| ours.is_same(theirs));
        !is_alias && self.shards.iter().any(|ours| other.shards.iter().any(|theirs| ours.is_same(theirs)))
    }

    pub fn is_sharded(&self) -> bool {
        self.shards.len() > 1
    }

    /// How PgDog logs in to each shard for this user.
    pub fn logins(&self, of_user: &Login) -> Vec<Login> {
        self.shards.iter().map(|shard| shard.login(of_user)).collect()
    }

    pub fn into_entry(self, defaults: &Defaults) -> DatabaseSection {
        let owner = self.owner.unwrap_or_else(|| Login { role: "postgres".into(), password: None });
        DatabaseSection {
            shards: self.shards.iter().map(|shard| shard.url(&owner, defaults)).collect(),
            name: self.name,
            pool_size: self.pool_size,
            reference_tables: self.reference_tables,
            multi_shard: defaults.multi_shard,
        }
    }
}
