//! What the router is running with: its config, its shards and their map. Never a password.

use std::path::PathBuf;
use std::sync::Arc;

use super::table::ResultTable;
use crate::router::Router;
use crate::router::reload::FIXED;
use shardwire_cluster::config::ServerConfig;
use shardwire_cluster::shard::{Health, Shard};

type ConfigKey = (&'static str, fn(&ServerConfig) -> String);

const SETTINGS: [ConfigKey; 27] = [
    ("connect_timeout_ms", |server| server.connect_timeout.as_millis().to_string()),
    ("drain_timeout_ms", |server| server.drain_timeout.as_millis().to_string()),
    ("gather_bytes_per_router", |server| server.gather_bytes_per_router.to_string()),
    ("gather_bytes_per_statement", |server| server.gather_bytes_per_statement.to_string()),
    ("idle_in_transaction_timeout_ms", |server| server.idle_in_transaction_timeout.as_millis().to_string()),
    ("io_uring", |server| server.io_uring.to_string()),
    ("listen", |server| server.listen.to_string()),
    ("log_format", |server| format!("{:?}", server.log_format).to_lowercase()),
    ("log_level", |server| server.log_level.as_str().to_lowercase()),
    ("login_timeout_ms", |server| server.login_timeout.as_millis().to_string()),
    ("max_clients", |server| server.max_clients.to_string()),
    ("max_logins", |server| server.max_logins.to_string()),
    ("max_message_bytes", |server| server.max_message_bytes.to_string()),
    ("max_prepared_statements", |server| server.max_prepared_statements.to_string()),
    ("metrics_listen", |server| server.metrics_listen.map(|address| address.to_string()).unwrap_or_default()),
    ("plan_cache_bytes", |server| server.plan_cache_bytes.to_string()),
    ("pool_timeout_ms", |server| server.pool_timeout.as_millis().to_string()),
    ("shard_timeout_ms", |server| server.shard_timeout.as_millis().to_string()),
    ("slow_statement_ms", |server| server.slow_statement.as_millis().to_string()),
    ("temp_file_bytes", |server| server.temp_file_bytes.to_string()),
    ("threads", |server| server.threads.to_string()),
    ("tls_cert", |server| path(&server.tls_cert)),
    ("tls_client_ca", |server| path(&server.tls_client_ca)),
    ("tls_client_cert", |server| server.tls_client_cert.map(|mode| mode.name().to_owned()).unwrap_or_default()),
    ("tls_client_crl", |server| path(&server.tls_client_crl)),
    ("tls_key", |server| path(&server.tls_key)),
    ("tls_required", |server| server.tls_required.to_string()),
];

fn path(path: &Option<PathBuf>) -> String {
    path.as_ref().map(|path| path.display().to_string()).unwrap_or_default()
}

fn yes_or_no(yes: bool) -> String {
    if yes { "yes" } else { "no" }.to_owned()
}

pub fn is_setting(name: &str) -> bool {
    name == "pool_size" || SETTINGS.iter().any(|(known, _)| *known == name)
}

pub fn config(router: &Router) -> ResultTable {
    let (config, defaults) = (router.config(), ServerConfig::default());
    ResultTable::of(SETTINGS)
        .text("key", |(name, _)| (*name).to_owned())
        .text("value", |(_, read)| read(&config.server))
        .text("default", |(_, read)| read(&defaults))
        .text("changeable", |(name, _)| yes_or_no(!FIXED.contains(name)))
        .done()
}

pub fn databases(router: &Router) -> ResultTable {
    let connections = |shard: &Arc<Shard>| {
        let counts = shard.pools.counts();
        counts.idle + counts.lent
    };
    ResultTable::of(router.services().into_iter().map(|service| Arc::clone(&service.database)))
        .text("name", |database| database.name().to_owned())
        .number("pool_size", |database| database.config().pool_size)
        .text("pool_mode", |_| "transaction".to_owned())
        .number("current_connections", |database| database.topology().shards.iter().map(connections).sum::<usize>())
        .number("paused", |database| database.is_paused())
        .number("shards", |database| database.topology().shards.len())
        .number("epoch", |database| database.topology().map.epoch.0)
        // PgBouncer's exporters label their figures with this, its name for the database on the server.
        .text("database", |database| database.name().to_owned())
        .number("reserve_pool", |database| database.config().pool_overflow)
        .done()
}

pub fn users(router: &Router) -> ResultTable {
    ResultTable::of(&router.config().users)
        .text("name", |user| user.name.clone())
        .text("pool_mode", |_| "transaction".to_owned())
        .text("admin", |user| yes_or_no(user.admin))
        .text_or_null("databases", |user| user.databases.as_ref().map(|names| names.join(",")))
        .text_or_null("shard_user", |user| user.shard_login.as_ref().map(|login| login.role.clone()))
        .done()
}

pub fn shards(router: &Router) -> ResultTable {
    let mut shards = Vec::new();
    for service in router.services() {
        let topology = service.database.topology();
        shards.extend(topology.shards.iter().map(|shard| {
            let partitions: usize = topology.map.layouts().iter().map(|layout| layout.partitions_on(shard.id)).sum();
            let (state, error) = match shard.health() {
                Health::Up => ("up", None),
                Health::Down(error) => ("down", Some(error)),
                Health::Hung(error) => ("hung", Some(error)),
            };
            (service.database.name().to_owned(), Arc::clone(shard), partitions, state, error)
        }));
    }
    ResultTable::of(shards)
        .text("database", |(database, ..)| database.clone())
        .number("shard", |(_, shard, ..)| shard.id.0)
        .text("address", |(_, shard, ..)| shard.url().to_string())
        .number("partitions", |(_, _, partitions, ..)| *partitions)
        .text("state", |(.., state, _)| (*state).to_owned())
        .text_or_null("error", |(.., error)| error.as_ref().map(|error| error.message().into_owned()))
        .done()
}

pub fn shard_map(router: &Router) -> ResultTable {
    let services = router.services();
    let topologies: Vec<_> = services.iter().map(|each| (each.database.name(), each.database.topology())).collect();
    let mut ranges = Vec::new();
    for (database, topology) in &topologies {
        for layout in topology.map.layouts() {
            ranges.extend(layout.ranges().map(|(range, shard)| (*database, topology.map.epoch, layout, range, shard)));
        }
    }
    ResultTable::of(ranges)
        .text("database", |(database, ..)| (*database).to_owned())
        .number("epoch", |(_, epoch, ..)| epoch.0)
        .text("colo", |(_, _, layout, ..)| layout.name.clone())
        .text("hash", |(_, _, layout, ..)| layout.hash.to_string())
        .number("first_partition", |(.., range, _)| *range.start())
        .number("last_partition", |(.., range, _)| *range.end())
        .number("shard", |(.., shard)| shard.0)
        .done()
}

pub fn state(router: &Router) -> ResultTable {
    let paused = router.services().iter().all(|service| service.database.is_paused());
    let draining = router.stopping.is_cancelled();
    ResultTable::of([("active", !paused && !draining), ("paused", paused), ("draining", draining)])
        .text("key", |(name, _)| (*name).to_owned())
        .text("value", |(_, value)| yes_or_no(*value))
        .done()
}

pub fn version(_: &Router) -> ResultTable {
    ResultTable::of([()]).text("version", |()| concat!("shardwire ", env!("CARGO_PKG_VERSION")).to_owned()).done()
}
