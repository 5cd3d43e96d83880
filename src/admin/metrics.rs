//! `/metrics`, in Prometheus's text format. Labels come from the config alone, so clients cannot add series.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::UNIX_EPOCH;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use crate::router::Router;
use shardwire_base::counters::{BOUNDS, Counter, Histogram};
use shardwire_cluster::shard::{Health, Shard};
use shardwire_session::client_handle::ClientStatus;
use shardwire_session::meter::stats::Counters;
use shardwire_session::service::Service;

type Labels = Vec<(&'static str, String)>;
type CounterOf = fn(&Counters) -> &Counter;

/// The encoder adds `_total` to each name.
const COUNTERS: [(&str, &str, CounterOf); 10] = [
    ("statements", "Statements that clients sent.", |all| &all.statements),
    ("transactions", "Transactions that ended, by commit or by rollback.", |all| &all.transactions),
    ("received_bytes", "Bytes from clients.", |all| &all.received_bytes),
    ("sent_bytes", "Bytes to clients.", |all| &all.sent_bytes),
    ("plan_cache_hits", "Statements that ran without being planned.", |all| &all.plan_hits),
    ("plan_cache_misses", "Statements that had to be planned.", |all| &all.plan_misses),
    ("errors", "Errors sent to clients, from shards and from the router.", |all| &all.errors),
    ("refusals", "Statements that the router refused with 0A000.", |all| &all.refusals),
    ("unknown_commits", "Commits whose outcome the client could not be told (08007).", |all| &all.unknown_commits),
    ("slow_requests", "Requests in the slow-statement log.", |all| &all.slow_requests),
];

pub fn render(router: &Arc<Router>) -> Result<String, fmt::Error> {
    let mut registry = Registry::with_prefix("shardwire");
    registry.register_collector(Box::new(RouterCollector(Arc::clone(router))));
    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry).map(|()| text)
}

/// Reads the router's own counters at each scrape, so that a statement never looks up a label.
struct RouterCollector(Arc<Router>);

impl fmt::Debug for RouterCollector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("RouterCollector")
    }
}

impl Collector for RouterCollector {
    fn encode(&self, encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let (mut page, services) = (Page(encoder), self.0.services());
        process(&mut page, &self.0)?;
        clients(&mut page, &self.0, &services)?;
        requests(&mut page, &services)?;
        databases(&mut page, &services)?;
        shards(&mut page, &services)
    }
}

fn process(page: &mut Page<'_>, router: &Router) -> fmt::Result {
    let version = vec![("version", env!("CARGO_PKG_VERSION").to_owned())];
    page.gauges("build_info", "The router's version.", [(version, 1)])?;
    let mut gauge = |name, help, value: u64| page.gauges(name, help, [(Labels::new(), value)]);
    let started = router.started.duration_since(UNIX_EPOCH).unwrap_or_default();
    gauge("start_time_seconds", "When the router started, in Unix time.", started.as_secs())?;
    gauge("draining", "Whether the router is shutting down.", router.stopping.is_cancelled().into())?;
    gauge(
        "config_last_reload_successful",
        "Zero if the last reload was refused.",
        router.last_reload_succeeded().into(),
    )?;
    let gathered = router.common.row_usage.memory_bytes.load(Ordering::Relaxed);
    gauge("gathered_bytes", "Bytes that statements hold now, against gather_bytes_per_router.", gathered as u64)
}

fn clients(page: &mut Page<'_>, router: &Router, services: &[Arc<Service>]) -> fmt::Result {
    let mut counts = foldhash::HashMap::<_, u64>::default();
    let clients = router.clients.all();
    clients.iter().for_each(|client| *counts.entry((&*client.identity.database, client.state())).or_default() += 1);
    let samples = services.iter().flat_map(|service| {
        ClientStatus::ALL.map(|state| {
            let count = counts.get(&(service.database.name(), state)).copied().unwrap_or(0);
            (with(&database(service), "state", state.name()), count)
        })
    });
    page.gauges("clients", "Clients that are logged in.", samples)
}

fn requests(page: &mut Page<'_>, services: &[Arc<Service>]) -> fmt::Result {
    let latencies = services.iter().flat_map(|service| {
        service.stats.latencies().map(|(kind, reach, histogram)| {
            (with(&with(&database(service), "kind", kind.name()), "shard", reach), histogram)
        })
    });
    page.histograms("request_duration_seconds", "From a request's first message to its ReadyForQuery.", latencies)?;
    COUNTERS.into_iter().try_for_each(|(name, help, field)| {
        page.counters(name, help, services.iter().map(|service| (database(service), field(&service.stats.counters))))
    })
}

fn databases(page: &mut Page<'_>, services: &[Arc<Service>]) -> fmt::Result {
    let mut gauge = |name, help, value: fn(&Service) -> u64| {
        page.gauges(name, help, services.iter().map(|service| (database(service), value(service))))
    };
    gauge("commits_in_doubt", "Overdue prepared transactions that recovery cannot finish yet.", |service| {
        service.in_doubt.load(Ordering::Relaxed) as u64
    })?;
    gauge("paused", "Whether an admin has paused the database.", |service| service.database.is_paused().into())?;
    gauge("map_epoch", "The epoch of the shard map in use.", |service| service.database.topology().map.epoch.0 as u64)?;
    gauge("pool_size", "The most connections to one shard as one role.", |service| {
        service.database.config().pool_size as u64
    })
}

fn shards(page: &mut Page<'_>, services: &[Arc<Service>]) -> fmt::Result {
    let mut shards: Vec<(Labels, Arc<Shard>)> = Vec::new();
    for service in services {
        let labelled = |shard: &Arc<Shard>| (with(&database(service), "shard", shard.id), shard.clone());
        shards.extend(service.database.topology().shards.iter().map(labelled));
    }
    let up = shards.iter().map(|(labels, shard)| (labels.clone(), (shard.health() == Health::Up).into()));
    page.gauges("shard_up", "Whether the shard answered its last probe.", up)?;
    let connections = shards.iter().flat_map(|(labels, shard)| {
        let counts = shard.pools.counts();
        [("active", counts.lent), ("idle", counts.idle)]
            .map(|(state, count)| (with(labels, "state", state), count as u64))
    });
    page.gauges("pool_connections", "Connections to the shard, over all roles.", connections)?;
    let waiting = shards.iter().map(|(labels, shard)| (labels.clone(), shard.pools.counts().waiting as u64));
    page.gauges("pool_waiting_clients", "Clients that wait for a connection to the shard.", waiting)?;
    let serving = shards.iter().map(|(labels, shard)| (labels.clone(), shard.standbys.count() as u64));
    page.gauges("standbys_serving", "The shard's standbys that may answer reads.", serving)?;
    let reads = shards.iter().map(|(labels, shard)| (labels.clone(), &shard.standbys.reads));
    page.counters("replica_reads", "Reads that a standby of the shard answered.", reads)?;
    let fallbacks = shards.iter().map(|(labels, shard)| (labels.clone(), &shard.standbys.fallbacks));
    page.counters("replica_fallbacks", "Reads that were meant for a standby, and left to the primary.", fallbacks)?;
    let waits = shards.iter().map(|(labels, shard)| (labels.clone(), &shard.pools.waits));
    page.histograms("pool_wait_seconds", "Waits for a connection when none was idle, with the time to open one.", waits)
}

fn database(service: &Service) -> Labels {
    with(&Labels::new(), "database", service.database.name())
}

fn with(labels: &Labels, name: &'static str, value: impl ToString) -> Labels {
    labels.iter().cloned().chain([(name, value.to_string())]).collect()
}

struct Page<'a>(DescriptorEncoder<'a>);

impl Page<'_> {
    fn gauges(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (Labels, u64)>) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, MetricType::Gauge)?;
        samples.into_iter().try_for_each(|(labels, value)| family.encode_family(&labels)?.encode_gauge(&value))
    }

    fn counters<'a>(
        &mut self,
        name: &str,
        help: &str,
        mut samples: impl Iterator<Item = (Labels, &'a Counter)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, MetricType::Counter)?;
        samples.try_for_each(|(labels, counter)| {
            family.encode_family(&labels)?.encode_counter::<NoLabelSet, _, u64>(&counter.get(), None)
        })
    }

    fn histograms<'a>(
        &mut self,
        name: &str,
        help: &str,
        mut samples: impl Iterator<Item = (Labels, &'a Histogram)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, MetricType::Histogram)?;
        let seconds = |micros: u64| micros as f64 / 1e6;
        samples.try_for_each(|(labels, histogram)| {
            let (sum, counts) = (seconds(histogram.total_micros()), histogram.counts());
            let buckets: Vec<_> = BOUNDS.into_iter().map(seconds).zip(counts).collect();
            family.encode_family(&labels)?.encode_histogram::<NoLabelSet>(sum, counts.iter().sum(), &buckets, None)
        })
    }
}
