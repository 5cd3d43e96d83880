//! `SHOW LISTS`: how many of each thing the router has, under PgBouncer's names.

use super::connections;
use super::table::ResultTable;
use crate::router::Router;
use shardwire_cluster::pool::PoolCounts;

pub fn lists(router: &Router) -> ResultTable {
    let (config, services, clients) = (router.config(), router.services(), router.clients.all().len());
    let topologies: Vec<_> = services.iter().map(|service| service.database.topology()).collect();
    let servers: PoolCounts = topologies.iter().flat_map(|all| &all.shards).map(|shard| shard.pools.counts()).sum();
    let lists = [
        ("databases", services.len()),
        ("users", config.users.len()),
        ("pools", connections::pool_count(router)),
        ("free_clients", config.server.max_clients.saturating_sub(clients)),
        ("used_clients", clients),
        ("login_clients", router.logins.lock().len()),
        ("free_servers", servers.idle),
        ("used_servers", servers.lent),
    ];
    // The router keeps no cache of host names, but exporters fail without these rows.
    let dns = ["dns_names", "dns_zones", "dns_queries", "dns_pending"].map(|name| (name, 0));
    ResultTable::of(lists.into_iter().chain(dns))
        .text("list", |(name, _)| (*name).to_owned())
        .number("items", |(_, count)| *count)
        .done()
}
