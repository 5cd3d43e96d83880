//! Collects what `EXPLAIN` shows of each statement that a read sends: a shard's own plan, and what each shard did.

use std::time::Duration;

use parking_lot::Mutex;

use crate::shard_rows::ShardRows;
use shardwire_base::error::Result;
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::wire::backend;
use shardwire_cluster::connection::Request;
use shardwire_planner::ExplainOptions;
use shardwire_txn::transaction::Transaction;

pub struct Trace {
    options: ExplainOptions,
    notes: Mutex<Vec<(String, String)>>,
}

impl Trace {
    pub fn new(options: ExplainOptions) -> Self {
        Self { options, notes: Mutex::default() }
    }

    /// The lines that were collected about one statement.
    pub fn notes_on(&self, sql: &str) -> Vec<String> {
        self.notes.lock().iter().filter(|note| note.0 == sql).map(|note| note.1.clone()).collect()
    }

    pub fn runs(&self) -> bool {
        self.options.analyzes
    }

    /// Asks the first shard for its plan. Returns whether the statement is then to run.
    pub async fn note_plan(&self, txn: &mut Transaction, shards: &ShardSet, request: Request<'_>) -> Result<bool> {
        if let Some(shard) = shards.iter().next() {
            let ExplainOptions { is_verbose, shows_costs, .. } = self.options;
            let sql = format!("EXPLAIN (VERBOSE {is_verbose}, COSTS {shows_costs}) {}", request.sql);
            let own_plan = lines(txn, shard, &Request { sql: &sql, ..request }).await?;
            self.notes.lock().extend(under_heading(shard, own_plan).map(|line| (request.sql.to_owned(), line)));
        }
        Ok(self.runs())
    }

    pub fn note_visit(&self, sql: &str, shard: ShardId, rows: u64, took: Duration) {
        self.notes.lock().push((sql.to_owned(), format!("Shard {}: rows={rows} time={}", shard.0, milliseconds(took))));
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
