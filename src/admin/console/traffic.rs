//! What clients have been asking for: totals, the hottest keys, and the statements that fan out.

use std::cmp::Reverse;

use super::table::ResultTable;
use crate::router::Router;
use shardwire_base::counters::micros;
use shardwire_session::meter::stats::Totals;

const MOST_ROWS: usize = 100;

struct TrafficReport {
    database: String,
    total: Totals,
    earlier: Totals,
    micros_since: u64,
}

type Figure = fn(&Totals) -> u64;

impl TrafficReport {
    /// How much a figure has grown. It saturates, because a reshard resets the pools' wait times.
    fn growth(&self, figure: Figure) -> u64 {
        figure(&self.total).saturating_sub(figure(&self.earlier))
    }

    fn per_second(&self, figure: Figure) -> u128 {
        u128::from(self.growth(figure)) * 1_000_000 / u128::from(self.micros_since.max(1))
    }

    fn mean(&self, time: Figure, count: Figure) -> u64 {
        self.growth(time).checked_div(self.growth(count)).unwrap_or(0)
    }
}

/// Times are in microseconds, as in PgBouncer.
pub fn stats(router: &Router) -> ResultTable {
    let reports = router.services().into_iter().map(|service| {
        let (since, earlier) = service.stats.baseline();
        let database = service.database.name().to_owned();
        TrafficReport { database, total: service.totals(), earlier, micros_since: micros(since.elapsed()) }
    });
    ResultTable::of(reports)
        .text("database", |report| report.database.clone())
        .number("total_xact_count", |report| report.total.transactions)
        .number("total_query_count", |report| report.total.statements)
        .number("total_received", |report| report.total.received_bytes)
        .number("total_sent", |report| report.total.sent_bytes)
        .number("total_xact_time", |report| report.total.transaction_micros)
        .number("total_query_time", |report| report.total.request_micros)
        .number("total_wait_time", |report| report.total.wait_micros)
        .number("avg_xact_count", |report| report.per_second(|all| all.transactions))
        .number("avg_query_count", |report| report.per_second(|all| all.statements))
        .number("avg_recv", |report| report.per_second(|all| all.received_bytes))
        .number("avg_sent", |report| report.per_second(|all| all.sent_bytes))
        .number("avg_xact_time", |report| report.mean(|all| all.transaction_micros, |all| all.transactions))
        .number("avg_query_time", |report| report.mean(|all| all.request_micros, |all| all.statements))
        .number("avg_wait_time", |report| report.mean(|all| all.wait_micros, |all| all.transactions))
        // The name of `total_query_count` before PgBouncer 1.8, which Debian's exporter reads.
        .number("total_requests", |report| report.total.statements)
        .done()
}

pub fn totals(router: &Router) -> ResultTable {
    ResultTable::of(router.services().into_iter().map(|service| (service.totals(), service)))
        .text("database", |(_, service)| service.database.name().to_owned())
        .number("xact_count", |(total, _)| total.transactions)
        .number("query_count", |(total, _)| total.statements)
        .number("bytes_received", |(total, _)| total.received_bytes)
        .number("bytes_sent", |(total, _)| total.sent_bytes)
        .number("xact_time", |(total, _)| total.transaction_micros)
        .number("query_time", |(total, _)| total.request_micros)
        .number("wait_time", |(total, _)| total.wait_micros)
        .done()
}

pub fn hot_keys(router: &Router) -> ResultTable {
    let (services, mut keys) = (router.services(), Vec::new());
    for service in &services {
        let estimates = service.stats.hot_keys.estimates();
        keys.extend(estimates.into_iter().map(|(key, statements)| (&service.database, key, statements)));
    }
    ResultTable::of(highest(keys, |(.., statements)| *statements))
        .text("database", |(database, ..)| database.name().to_owned())
        .text("colo", |(database, key, _)| database.topology().map.colo_name(key.colo).to_owned())
        .text("key", |(_, key, _)| key.text.clone())
        .number("shard", |(_, key, _)| key.shard.0)
        .number("statements", |(.., statements)| *statements)
        .done()
}

pub fn fan_outs(router: &Router) -> ResultTable {
    let (services, mut statements) = (router.services(), Vec::new());
    for service in &services {
        let fan_outs = service.stats.fan_outs.lock();
        statements.extend(fan_outs.iter().map(|(text, fan_out)| (service.database.name(), text.clone(), *fan_out)));
    }
    ResultTable::of(highest(statements, |(.., fan_out)| fan_out.shards))
        .text("database", |(database, ..)| (*database).to_owned())
        .number("calls", |(.., fan_out)| fan_out.calls)
        .number("shard_calls", |(.., fan_out)| fan_out.shards)
        .text("statement", |(_, text, _)| text.clone())
        .done()
}

fn highest<T>(mut items: Vec<T>, rank: impl Fn(&T) -> u64) -> Vec<T> {
    items.sort_by_key(|item| Reverse(rank(item)));
    items.truncate(MOST_ROWS);
    items
}
