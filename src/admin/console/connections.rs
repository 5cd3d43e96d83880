//! `SHOW POOLS`, `CLIENTS` and `SERVERS`. A column that PgBouncer has means what it means there.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use foldhash::HashMap;

use super::table::ResultTable;
use crate::router::Router;
use shardwire_cluster::connection::Remote;
use shardwire_cluster::pool::{Pool, PoolCounts};
use shardwire_cluster::shard::Shard;
use shardwire_session::client_handle::{ClientHandle, ClientStatus, TICK};
use shardwire_session::service::Service;

/// The connections to one shard as one role.
struct RolePool {
    service: Arc<Service>,
    shard: Arc<Shard>,
    role: String,
    lanes: Vec<Arc<Pool>>,
}

fn role_pools(router: &Router) -> Vec<RolePool> {
    let mut pools = Vec::new();
    for service in router.services() {
        for shard in &service.database.topology().shards {
            let mut by_role = BTreeMap::<_, Vec<_>>::new();
            for (role, pool) in shard.pools.all() {
                by_role.entry(role).or_default().push(pool);
            }
            pools.extend(by_role.into_iter().map(|(role, lanes)| RolePool {
                service: Arc::clone(&service),
                shard: Arc::clone(shard),
                role: role.unwrap_or_else(|| shard.url().login.role),
                lanes,
            }));
        }
    }
    pools
}

pub fn pool_count(router: &Router) -> usize {
    role_pools(router).len()
}

pub fn shard_pools(router: &Router) -> ResultTable {
    pool_table(counted_pools(router), true)
}

/// One row for each database and role, as in PgBouncer.
pub fn summed_pools(router: &Router) -> ResultTable {
    let mut sums = BTreeMap::new();
    for (pool, counts) in counted_pools(router) {
        let key = (pool.service.database.name().to_owned(), pool.role.clone());
        let (_, sum) = sums.entry(key).or_insert((pool, PoolCounts::default()));
        *sum = [std::mem::take(sum), counts].into_iter().sum();
    }
    pool_table(sums.into_values().collect(), false)
}

fn counted_pools(router: &Router) -> Vec<(RolePool, PoolCounts)> {
    // A pause holds clients before they pick a shard, so they count on their database's first row.
    let mut held = HashMap::<_, usize>::default();
    for client in router.clients.all().iter().filter(|client| client.state() == ClientStatus::Waiting) {
        *held.entry(client.identity.database.clone()).or_default() += 1;
    }
    let counted = role_pools(router).into_iter().map(|pool| {
        let mut counts: PoolCounts = pool.lanes.iter().map(|lane| lane.counts()).sum();
        let database = &pool.service.database;
        counts.waiting += held.remove(database.name()).filter(|_| database.is_paused()).unwrap_or(0);
        (pool, counts)
    });
    counted.collect()
}

fn pool_table(pools: Vec<(RolePool, PoolCounts)>, is_by_shard: bool) -> ResultTable {
    ResultTable::of(pools)
        .text("database", |(pool, _)| pool.service.database.name().to_owned())
        .text("user", |(pool, _)| pool.role.clone())
        .number("cl_active", |(_, counts)| counts.lent)
        .number("cl_waiting", |(_, counts)| counts.waiting)
        .number("sv_active", |(_, counts)| counts.lent)
        .number("sv_idle", |(_, counts)| counts.idle)
        .number("maxwait", |(_, counts)| counts.longest_wait.as_secs())
        .number("maxwait_us", |(_, counts)| counts.longest_wait.subsec_micros())
        .text("pool_mode", |_| "transaction".to_owned())
        .number_or_null("shard", |(pool, _)| is_by_shard.then_some(pool.shard.id.0))
        .number("pool_size", |(pool, _)| pool.service.database.config().pool_size)
        .done()
}

pub fn clients(router: &Router) -> ResultTable {
    let mut clients = router.clients.all();
    clients.sort_by_key(|client| client.connected);
    let links = |remotes: Vec<Arc<Remote>>| {
        let each: Vec<_> = remotes.iter().map(|remote| format!("{}:{}", remote.shard, remote.pid)).collect();
        (!each.is_empty()).then(|| each.join(","))
    };
    let config = router.config();
    // An admin's command needs no shard connection.
    let state = |client: &ClientHandle| match client.state() {
        ClientStatus::Waiting if super::is_named(&client.identity.database, &config) => ClientStatus::Active,
        state => state,
    };
    ResultTable::of(clients)
        .text("type", |_| "C".to_owned())
        .text("user", |client| client.identity.user.clone())
        .text("database", |client| client.identity.database.clone())
        .text("state", |client| state(client).name().to_owned())
        .text("addr", |client| client.identity.address.ip().to_string())
        .number("port", |client| client.identity.address.port())
        .text("connect_time", |client| timestamp(client.connected))
        .text_or_null("link", |client| links(client.cancel.targets()))
        .text("tls", |client| if client.identity.encrypted { "yes" } else { "no" }.to_owned())
        .text("application_name", |client| client.progress().application)
        .number("id", |client| client.pid)
        .number("state_seconds", |client| (TICK * client.ticks()).as_secs())
        .text_or_null("query", |client| {
            (client.state() != ClientStatus::Idle).then(|| client.progress().without_values())
        })
        .done()
}

pub fn servers(router: &Router) -> ResultTable {
    let mut holders = HashMap::default();
    for client in router.clients.all() {
        holders.extend(client.cancel.targets().iter().map(|remote| (Arc::as_ptr(remote), client.pid)));
    }
    let pools = role_pools(router);
    let servers = pools.iter().flat_map(|pool| {
        let remotes = pool.lanes.iter().flat_map(|lane| lane.remotes());
        remotes.map(move |(remote, is_idle)| (pool, remote, is_idle))
    });
    ResultTable::of(servers)
        .text("type", |_| "S".to_owned())
        .text("user", |(pool, ..)| pool.role.clone())
        .text("database", |(pool, ..)| pool.service.database.name().to_owned())
        .text("state", |(.., is_idle)| if *is_idle { "idle" } else { "active" }.to_owned())
        .text("addr", |(_, remote, _)| remote.address.map_or("unix".to_owned(), |address| address.ip().to_string()))
        .number_or_null("port", |(_, remote, _)| remote.address.map(|address| address.port()))
        .text("connect_time", |(_, remote, _)| timestamp(remote.connected))
        .number_or_null("link", |(_, remote, _)| holders.get(&Arc::as_ptr(remote)).copied())
        .number("remote_pid", |(_, remote, _)| remote.pid)
        .number("shard", |(pool, ..)| pool.shard.id.0)
        .done()
}

fn timestamp(time: SystemTime) -> String {
    let seconds = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    let (mut year, mut month, mut day) = (1970_u64, 1, seconds / 86_400);
    loop {
        let is_leap = year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400));
        let length = match month {
            2 => 28 + u64::from(is_leap),
            4 | 6 | 9 | 11 => 30,
            _ => 31,
        };
        if day < length {
            let (hour, minute, second) = (seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
            return format!("{year}-{month:02}-{:02} {hour:02}:{minute:02}:{second:02} UTC", day + 1);
        }
        (year, month, day) = (year + month / 12, month % 12 + 1, day - length);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn timestamps_follow_the_calendar() {
        let at = |seconds| timestamp(UNIX_EPOCH + Duration::from_secs(seconds));
        assert_eq!(at(951_868_799), "2000-02-29 23:59:59 UTC");
        assert_eq!(at(1_798_761_600), "2027-01-01 00:00:00 UTC");
    }
}
