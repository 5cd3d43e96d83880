//! What `advise` found, as text or JSON. Statements are shown without their values, so a report can be passed around.

use std::fmt;

use indicatif::HumanCount;
use serde::Serialize;

use super::judge::{Cost, Finding, Tally, Workload};
use super::source::SourceDatabase;
use super::spread::ColoSpread;
use crate::cli::figures::{bar, share};
use shardwire_base::error::Error;
use shardwire_base::placement::Distribution;
use shardwire_catalog::{Catalog, CrossShardKey, RelationKind};

const COSTS: [(Cost, &str); 7] = [
    (Cost::SingleShard, "single-shard"),
    (Cost::Merged, "merged"),
    (Cost::Gathered, "gathered"),
    (Cost::DistributedWrite, "distributed write"),
    (Cost::SchemaChange, "schema change"),
    (Cost::Refused, "refused"),
    (Cost::NotPlanned, "not planned"),
];

#[derive(Serialize)]
pub struct Report {
    shards: usize,
    total: Tally,
    /// The calls that use none of the application's objects, which `total` leaves out.
    housekeeping: Tally,
    costs: Vec<CostShare>,
    worst: Vec<Finding>,
    broken_constraints: Vec<Fault>,
    /// The hint of each says what it costs.
    keys_across_shards: Vec<Fault>,
    refused_functions: Vec<Fault>,
    colos: Vec<ColoSpread>,
    unsharded_tables: Vec<String>,
}

#[derive(Serialize)]
struct CostShare {
    cost: Cost,
    #[serde(flatten)]
    tally: Tally,
    share_of_calls: f64,
    share_of_time: f64,
}

#[derive(Serialize)]
struct Fault {
    problem: String,
    hint: String,
}

impl Report {
    pub fn new(source: &SourceDatabase, workload: Workload, colos: Vec<ColoSpread>, top: usize) -> Self {
        let mut total = Tally::default();
        workload.costs.values().for_each(|&tally| total.add(tally));
        let costs = COSTS.iter().map(|&(cost, _)| {
            let tally = workload.costs.get(&cost).copied().unwrap_or_default();
            let share_of_calls = share(tally.calls as f64, total.calls as f64);
            CostShare { cost, tally, share_of_calls, share_of_time: share(tally.millis, total.millis) }
        });
        let fault = |error: &Error| Fault {
            problem: error.message().into(),
            hint: error.field(b'H').unwrap_or_default().into(),
        };
        let tables =
            source.catalog.relations().filter(|table| table.kind == RelationKind::Table && table.parents.is_empty());
        let unsharded = tables.filter(|table| table.distribution == Distribution::Unsharded && table.fault.is_none());
        let mut unsharded_tables: Vec<_> = unsharded.map(|table| format!("{}.{}", table.schema, table.name)).collect();
        unsharded_tables.sort();
        Self {
            shards: source.map.shard_count(),
            total,
            housekeeping: workload.housekeeping,
            costs: costs.collect(),
            worst: worst(workload.findings.into_values().collect(), top),
            broken_constraints: source.catalog.problems().map(fault).collect(),
            keys_across_shards: keys_across_shards(&source.catalog),
            refused_functions: source.catalog.refused_functions().iter().map(fault).collect(),
            colos,
            unsharded_tables,
        }
    }

    fn write_costs(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "On {} shards: {}", self.shards, self.total)?;
        writeln!(f, "  {:18} {:28} share of time", "", "share of calls")?;
        for CostShare { cost, share_of_calls, share_of_time, .. } in &self.costs {
            writeln!(f, "  {:18} {}  {}", name(*cost), bar(*share_of_calls), bar(*share_of_time))?;
        }
        writeln!(f, "  Left out, as they use no table of yours: {}", self.housekeeping)
    }

    fn write_worst(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "\nWorst statements:{}", if self.worst.is_empty() { " none" } else { "" })?;
        for (Finding { cost, tally, sql, reasons }, rank) in self.worst.iter().zip(1..) {
            writeln!(f, "{rank:>3}. {}, {tally}\n     {sql}", name(*cost))?;
            reasons.iter().try_for_each(|reason| writeln!(f, "     - {reason}"))?;
        }
        Ok(())
    }
}

fn write_faults(f: &mut fmt::Formatter<'_>, heading: &str, faults: &[Fault]) -> fmt::Result {
    writeln!(f, "\n{heading}:{}", if faults.is_empty() { " none" } else { "" })?;
    faults.iter().try_for_each(|Fault { problem, hint }| writeln!(f, "  {problem}\n    {hint}"))
}

/// Refusals first, since they stop an application; then whatever takes the most time.
fn worst(mut findings: Vec<Finding>, top: usize) -> Vec<Finding> {
    let urgency = |finding: &Finding| match finding.cost {
        Cost::Refused => 0,
        Cost::SchemaChange | Cost::NotPlanned => 2,
        _ => 1,
    };
    findings.sort_by(|a, b| {
        let by_load = b.tally.millis.total_cmp(&a.tally.millis).then(b.tally.calls.cmp(&a.tally.calls));
        urgency(a).cmp(&urgency(b)).then(by_load).then_with(|| a.sql.cmp(&b.sql))
    });
    findings.truncate(top);
    findings
}

fn name(cost: Cost) -> &'static str {
    COSTS.iter().find(|(of, _)| *of == cost).map_or("", |(_, name)| name)
}

fn keys_across_shards(catalog: &Catalog) -> Vec<Fault> {
    let keys = catalog.relations().flat_map(|table| catalog.cross_shard_keys(table));
    let describe = |key: CrossShardKey| {
        let cost = match key.parent() {
            None => "A write of a value mostly commits on two shards, unless the value is an integer from a sequence.",
            Some(_) => "A write commits on two shards if its parent is on another. A parent's delete asks every shard.",
        };
        Fault { problem: key.to_string(), hint: cost.into() }
    };
    let mut keys: Vec<_> = keys.map(describe).collect();
    keys.sort_by(|one, other| one.problem.cmp(&other.problem));
    keys
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_costs(f)?;
        self.write_worst(f)?;
        write_faults(f, "Constraints that would break", &self.broken_constraints)?;
        write_faults(
            f,
            "Keys that the router would enforce across shards, and that reshard refuses",
            &self.keys_across_shards,
        )?;
        write_faults(f, "Functions that could not be called", &self.refused_functions)?;
        self.colos.iter().try_for_each(|colo| colo.fmt(f))?;
        let tables = if self.unsharded_tables.is_empty() { "none".into() } else { self.unsharded_tables.join(", ") };
        write!(f, "\nUnsharded tables, all on shard 0: {tables}")
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} call{}, {:.1} ms", HumanCount(self.calls), if self.calls == 1 { "" } else { "s" }, self.millis)
    }
}

impl fmt::Display for ColoSpread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let skew = self.skew.map_or("no rows".into(), |skew| format!("skew {skew:.2}"));
        writeln!(f, "\nRows of colo {:?}: {skew}", self.name)?;
        let total = self.rows.iter().sum::<u64>() as f64;
        for (shard, &rows) in self.rows.iter().enumerate() {
            writeln!(f, "  shard {shard:<3} {}  {}", bar(share(rows as f64, total)), HumanCount(rows))?;
        }
        for table in &self.tables {
            let (keys, largest) = (HumanCount(table.keys_seen), table.largest_key_share * 100.0);
            write!(f, "  {}: {keys} keys, the largest with {largest:.1}% of its rows", table.name)?;
            if table.sampled < 1.0 {
                write!(f, ", in a sample of {:.2}%", table.sampled * 100.0)?;
            }
            if table.rows_without_key > 0 {
                write!(f, "; {} rows have a NULL key, which no shard takes", HumanCount(table.rows_without_key))?;
            }
            writeln!(f)?;
        }
        Ok(())
    }
}
