//! Runs `EXPLAIN`: the router's plan, with a shard's own plan under each part and, with `ANALYZE`, what each shard did.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use parking_lot::Mutex;

use super::Run;
use crate::shard_rows::ShardRows;
use crate::{Execution, rows};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::wire::backend;
use shardwire_cluster::connection::Request;
use shardwire_planner::explain::{Explain, Options};
use shardwire_planner::{Arguments, Destination, Node};
use shardwire_txn::transaction::Transaction;

/// Collects lines about each statement that a read sends.
pub struct Trace {
    options: Options,
    notes: Mutex<Vec<(String, String)>>,
}

/// Returns whole `DataRow` frames.
pub async fn explain(explain: &Explain, execution: &mut Execution<'_>) -> Result<Vec<Bytes>> {
    let statement = explain.explained.statement();
    let arguments =
        Arguments { statement: &statement, parameters: execution.parameters, types: execution.parameter_types };
    let topology = Arc::clone(execution.txn.topology());
    let shard = match explain.route.destination(&arguments, &topology.map) {
        Destination::Shard(shard) => shard,
        Destination::Anywhere => execution.txn.any_shard(),
        Destination::Distributed => {
            let node = explain.node.as_ref().map_err(Error::clone)?;
            return Ok(frames(&distributed(explain.options, node, &arguments, execution).await?));
        }
    };
    execution.txn.join(&ShardSet::one(shard), explain.access()).await?;
    let Arguments { parameters, types, .. } = arguments;
    let request = Request { sql: execution.statement.sql(), types, parameters, result_formats: &[] };
    let own_plan = lines(execution.txn, shard, &request).await?;
    let outline = explain.route.outline(&arguments, &topology.map);
    Ok(frames(&outline.notes(under_heading(shard, own_plan)).lines()))
}

async fn distributed(
    options: Options,
    node: &Node,
    arguments: &Arguments<'_>,
    execution: &mut Execution<'_>,
) -> Result<Vec<String>> {
    let (trace, started) = (Arc::new(Trace { options, notes: Mutex::default() }), Instant::now());
    let txn = &mut *execution.txn;
    let mut rows = match node {
        Node::Read(read) => {
            let run = Run { trace: Some(Arc::clone(&trace)), ..Run::new(txn, arguments.parameters, arguments.types) };
            rows::Rows::Read(run.open(read, txn, &[], false).await?)
        }
        _ if options.analyzes => {
            let statement = *arguments.statement;
            let mut inner =
                Execution { txn, statement, columns: None, result_formats: &[], paced: false, ..*execution };
            Box::pin(rows::open_node(node, &mut inner)).await?
        }
        _ => rows::Rows::Made(Default::default(), String::new()),
    };
    let mut count = 0_u64;
    while rows.next(execution.txn).await?.is_some() {
        count += 1;
    }
    let tag = rows.finish(execution.txn).await?.unwrap_or_else(|| format!("SELECT {count}"));
    let notes = |sql: &str| trace.notes.lock().iter().filter(|note| note.0 == sql).map(|note| note.1.clone()).collect();
    let mut lines = node.outline(arguments, &execution.txn.topology().map, &notes).lines();
    if options.analyzes {
        lines.extend([format!("Result: {tag}"), format!("Execution Time: {}", milliseconds(started.elapsed()))]);
    }
    Ok(lines)
}

impl Trace {
    pub fn runs(&self) -> bool {
        self.options.analyzes
    }

    /// Asks the first shard for its plan. Returns whether the statement is then to run.
    pub async fn note_plan(&self, txn: &mut Transaction, shards: &ShardSet, request: Request<'_>) -> Result<bool> {
        if let Some(shard) = shards.iter().next() {
            let Options { is_verbose, shows_costs, .. } = self.options;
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

async fn lines(txn: &mut Transaction, shard: ShardId, request: &Request<'_>) -> Result<Vec<String>> {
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

fn under_heading(shard: ShardId, own_plan: Vec<String>) -> impl Iterator<Item = String> {
    std::iter::once(format!("Plan on shard {}:", shard.0)).chain(own_plan.into_iter().map(|line| format!("  {line}")))
}

fn milliseconds(time: Duration) -> String {
    format!("{:.3} ms", time.as_secs_f64() * 1000.0)
}

fn frames(lines: &[String]) -> Vec<Bytes> {
    let frame = |line: &String| {
        let mut out = BytesMut::new();
        backend::data_row(&mut out, [Some(line.as_bytes())]);
        out.freeze()
    };
    lines.iter().map(frame).collect()
}
