//! `/metrics`, in Prometheus's text format. Labels come from the config alone, so clients cannot add series.

use std::fmt::{Display, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::UNIX_EPOCH;

use crate::router::Router;
use shardwire_base::counters::{BOUNDS, Counter, Histogram};
use shardwire_cluster::database::{Health, Shard};
use shardwire_session::client_handle::State;
use shardwire_session::meter::stats::Counters;
use shardwire_session::service::Service;

type Field = fn(&Counters) -> &Counter;

const COUNTERS: [(&str, &str, Field); 10] = [
    ("statements_total", "Statements that clients sent.", |all| &all.statements),
    ("transactions_total", "Transactions that ended, by commit or by rollback.", |all| &all.transactions),
    ("received_bytes_total", "Bytes from clients.", |all| &all.received_bytes),
    ("sent_bytes_total", "Bytes to clients.", |all| &all.sent_bytes),
    ("plan_cache_hits_total", "Statements that ran without being planned.", |all| &all.plan_hits),
    ("plan_cache_misses_total", "Statements that had to be planned.", |all| &all.plan_misses),
    ("errors_total", "Errors sent to clients, from shards and from the router.", |all| &all.errors),
    ("refusals_total", "Statements that the router refused with 0A000.", |all| &all.refusals),
    ("unknown_commits_total", "Commits whose outcome the client could not be told (08007).", |all| {
        &all.unknown_commits
    }),
    ("slow_requests_total", "Requests in the slow-statement log.", |all| &all.slow_requests),
];

pub fn render(router: &Router) -> String {
    let (mut page, services) = (Page::default(), router.services());
    process(&mut page, router);
    clients(&mut page, router, &services);
    requests(&mut page, &services);
    databases(&mut page, &services);
    shards(&mut page, &services);
    page.text
}

fn process(page: &mut Page, router: &Router) {
    page.family("build_info", "gauge", "The router's version.");
    page.sample(&label("version", env!("CARGO_PKG_VERSION")), 1);
    page.family("start_time_seconds", "gauge", "When the router started, in Unix time.");
    page.sample("", router.started.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs());
    page.family("draining", "gauge", "Whether the router is shutting down.");
    page.sample("", u8::from(router.stopping.is_cancelled()));
    page.family("config_last_reload_successful", "gauge", "Zero if the last reload was refused.");
    page.sample("", u8::from(router.last_reload_succeeded()));
    page.family("gathered_bytes", "gauge", "Bytes that statements hold now, against gather_bytes_per_router.");
    page.sample("", router.common.gathered_bytes.load(Ordering::Relaxed));
}

fn clients(page: &mut Page, router: &Router, services: &[Arc<Service>]) {
    let mut counts = foldhash::HashMap::<_, usize>::default();
    let clients = router.clients.all();
    clients.iter().for_each(|client| *counts.entry((&*client.identity.database, client.state())).or_default() += 1);
    page.family("clients", "gauge", "Clients that are logged in.");
    for service in services {
        for state in State::ALL {
            let labels = format!("{},{}", database(service), label("state", state.name()));
            page.sample(&labels, counts.get(&(service.database.name(), state)).unwrap_or(&0));
        }
    }
}

fn requests(page: &mut Page, services: &[Arc<Service>]) {
    page.family("request_duration_seconds", "histogram", "From a request's first message to its ReadyForQuery.");
    for service in services {
        for (kind, reach, histogram) in service.stats.latencies() {
            let labels = [database(service), label("kind", kind.name()), label("shard", reach)];
            page.histogram(&labels.join(","), histogram);
        }
    }
    for (name, help, field) in COUNTERS {
        page.family(name, "counter", help);
        services.iter().for_each(|service| page.sample(&database(service), field(&service.stats.counters).get()));
    }
}

fn databases(page: &mut Page, services: &[Arc<Service>]) {
    let mut gauge = |name, help, value: fn(&Service) -> i64| {
        page.family(name, "gauge", help);
        services.iter().for_each(|service| page.sample(&database(service), value(service)));
    };
    gauge("commits_in_doubt", "Overdue prepared transactions that recovery cannot finish yet.", |service| {
        service.in_doubt.load(Ordering::Relaxed) as i64
    });
    gauge("paused", "Whether an admin has paused the database.", |service| service.database.is_paused().into());
    gauge("map_epoch", "The epoch of the shard map in use.", |service| service.database.topology().map.epoch.0);
    gauge("pool_size", "The most connections to one shard as one role.", |service| {
        service.database.config().pool_size as i64
    });
}

fn shards(page: &mut Page, services: &[Arc<Service>]) {
    let mut shards: Vec<(String, Arc<Shard>)> = Vec::new();
    for service in services {
        let labelled =
            |shard: &Arc<Shard>| (format!("{},{}", database(service), label("shard", shard.id)), shard.clone());
        shards.extend(service.database.topology().shards.iter().map(labelled));
    }
    page.family("shard_up", "gauge", "Whether the shard answered its last probe.");
    shards.iter().for_each(|(labels, shard)| page.sample(labels, u8::from(shard.health() == Health::Up)));
    page.family("pool_connections", "gauge", "Connections to the shard, over all roles.");
    for (labels, shard) in &shards {
        let census = shard.pools.census();
        page.sample(&format!("{labels},{}", label("state", "active")), census.lent);
        page.sample(&format!("{labels},{}", label("state", "idle")), census.idle);
    }
    page.family("pool_waiting_clients", "gauge", "Clients that wait for a connection to the shard.");
    shards.iter().for_each(|(labels, shard)| page.sample(labels, shard.pools.census().waiting));
    page.family(
        "pool_wait_seconds",
        "histogram",
        "Waits for a connection when none was idle, with the time to open one.",
    );
    shards.iter().for_each(|(labels, shard)| page.histogram(labels, &shard.pools.waits));
}

fn database(service: &Service) -> String {
    label("database", service.database.name())
}

fn label(name: &str, value: impl Display) -> String {
    format!("{name}=\"{}\"", value.to_string().replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"))
}

#[derive(Default)]
struct Page {
    text: String,
    family: &'static str,
}

impl Page {
    fn family(&mut self, name: &'static str, kind: &str, help: &str) {
        self.family = name;
        _ = writeln!(self.text, "# HELP shardwire_{name} {help}\n# TYPE shardwire_{name} {kind}");
    }

    fn sample(&mut self, labels: &str, value: impl Display) {
        self.line("", labels, value);
    }

    fn histogram(&mut self, labels: &str, histogram: &Histogram) {
        let seconds = |micros: u64| micros as f64 / 1e6;
        let bounds = BOUNDS.iter().map(|&bound| seconds(bound).to_string()).chain(["+Inf".to_owned()]);
        let mut total = 0;
        for (bound, count) in bounds.zip(histogram.counts()) {
            total += count;
            self.line("_bucket", &format!("{labels},le=\"{bound}\""), total);
        }
        self.line("_sum", labels, seconds(histogram.total_micros()));
        self.line("_count", labels, total);
    }

    fn line(&mut self, suffix: &str, labels: &str, value: impl Display) {
        let (open, close) = if labels.is_empty() { ("", "") } else { ("{", "}") };
        _ = writeln!(self.text, "shardwire_{}{suffix}{open}{labels}{close} {value}", self.family);
    }
}
