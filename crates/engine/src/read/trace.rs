//! Collects what `EXPLAIN` shows of each statement that a plan sends: a shard's own plan, and what each shard did.

use std::time::Duration;

use parking_lot::Mutex;

use crate::shard_rows::ShardRows;
use foldhash::HashMap;
use shardwire_base::error::Result;
use shardwire_base::placement::ShardId;
use shardwire_base::wire::backend;
use shardwire_cluster::connection::Request;
use shardwire_planner::ExplainOptions;
use shardwire_planner::read::{NodeId, Observation};
use shardwire_txn::transaction::Transaction;

pub struct Trace {
    options: ExplainOptions,
    observed: Mutex<HashMap<NodeId, Vec<Observation>>>,
}

impl Trace {
    pub fn new(options: ExplainOptions) -> Self {
        Self { options, observed: Mutex::default() }
    }

    /// Takes what was collected about a part of the plan.
    pub fn take(&self, node: NodeId) -> Vec<Observation> {
        self.observed.lock().remove(&node).unwrap_or_default()
    }

    pub fn runs(&self) -> bool {
        self.options.analyzes
    }

    /// Asks a shard for its plan.
    pub async fn note_plan(
        &self,
        node: NodeId,
        txn: &mut Transaction,
        shard: ShardId,
        request: Request<'_>,
    ) -> Result<()> {
        let ExplainOptions { is_verbose, shows_costs, .. } = self.options;
        let sql = format!("EXPLAIN (VERBOSE {is_verbose}, COSTS {shows_costs}) {}", request.sql);
        let own_plan = lines(txn, shard, &Request { sql: &sql, ..request }).await?;
        self.observed.lock().insert(node, under_heading(shard, own_plan).map(Observation::Line).collect());
        Ok(())
    }

    pub fn note_visit(&self, node: NodeId, shard: ShardId, rows: u64, took: Duration) {
        let line = format!("Shard {}: rows={rows} time={}", shard.0, milliseconds(took));
        self.observed.lock().entry(node).or_default().push(Observation::Line(line));
    }

    /// How many rows an exchange moved, or a write changed.
    pub fn note_rows(&self, node: NodeId, rows: u64) {
        if self.runs() {
            self.observed.lock().entry(node).or_default().insert(0, Observation::Rows(rows));
        }
    }
}

pub async fn lines(txn: &mut Transaction, shard: ShardId, request: &Request<'_>) -> Result<Vec<String>> {
    /// A plan shows the values of parameters, and those may be whole tables.
    const LONGEST_LINE: usize = 1000;
    let (mut rows, mut lines) = (ShardRows::open(txn, shard, request, false).await?, Vec::new());
    while let Some(row) = rows.next(txn).await? {
        let line = backend::row_text(&row)?.into_iter().flatten().next().unwrap_or_default();
        lines.push(match line.char_indices().nth(LONGEST_LINE) {
            Some((cut, _)) => format!("{}...", &line[..cut]),
            None => line,
        });
    }
    rows.finish(txn).await?;
    Ok(lines)
}

pub fn under_heading(shard: ShardId, own_plan: Vec<String>) -> impl Iterator<Item = String> {
    std::iter::once(format!("Plan on shard {}:", shard.0)).chain(own_plan.into_iter().map(|line| format!("  {line}")))
}

pub fn milliseconds(time: Duration) -> String {
    format!("{:.3} ms", time.as_secs_f64() * 1000.0)
}
