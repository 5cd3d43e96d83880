//! Runs `EXPLAIN`: the router's plan, with a shard's own plan under each part and, with `ANALYZE`, what each shard did.

use std::sync::Arc;
use std::time::Instant;

use bytes::{Bytes, BytesMut};

use crate::read::trace::{Trace, lines, milliseconds, under_heading};
use crate::{Execution, read, rows};
use serde_json::json;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardSet;
use shardwire_base::wire::backend;
use shardwire_cluster::connection::Request;
use shardwire_planner::ExplainFormat;
use shardwire_planner::explain::Explain;
use shardwire_planner::{Arguments, Destination, ExplainOptions, Node};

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
            return distributed(explain.options, node, &arguments, execution).await;
        }
    };
    execution.txn.join(&ShardSet::one(shard), explain.access()).await?;
    let Arguments { parameters, types, .. } = arguments;
    let request = Request { sql: execution.statement.sql(), types, parameters, result_formats: &[] };
    // The shard's own JSON is the whole answer, as it is for a statement whose shape alone confines it.
    if explain.options.format == Some(ExplainFormat::Json) {
        execution.txn.connection(shard)?.send(&request);
        return Ok(frames(&Vec::from_iter(execution.txn.connection(shard)?.answer().await?.value().map(String::from))));
    }
    let own_plan = lines(execution.txn, shard, &request).await?;
    let outline = explain.route.outline(&arguments, &topology.map);
    Ok(frames(&outline.notes(under_heading(shard, own_plan)).lines()))
}

async fn distributed(
    options: ExplainOptions,
    node: &Node,
    arguments: &Arguments<'_>,
    execution: &mut Execution<'_>,
) -> Result<Vec<Bytes>> {
    let (trace, started) = (Arc::new(Trace::new(options)), Instant::now());
    let txn = &mut *execution.txn;
    let mut rows = match node {
        Node::Read(read) => rows::Rows::Read(read::open_traced(read, txn, arguments, Arc::clone(&trace)).await?),
        _ if options.analyzes => {
            let statement = *arguments.statement;
            let mut inner =
                Execution { txn, statement, columns: None, result_formats: &[], paced: false, ..*execution };
            Box::pin(rows::open_query(node, &mut inner)).await?
        }
        _ => rows::Rows::Made(Default::default(), String::new()),
    };
    let mut count = 0_u64;
    while rows.next(execution.txn).await?.is_some() {
        count += 1;
    }
    let tag = rows.finish(execution.txn).await?.unwrap_or_else(|| format!("SELECT {count}"));
    let (took, outline) =
        (started.elapsed(), node.outline(arguments, &execution.txn.topology().map, &|fragment| trace.take(fragment)));
    if options.format == Some(ExplainFormat::Json) {
        let mut whole = json!({ "Plan": outline.json() });
        if options.analyzes {
            (whole["Result"], whole["Execution Time"]) = (json!(tag), json!(took.as_secs_f64() * 1000.0));
        }
        return Ok(frames(&[format!("{:#}", json!([whole]))]));
    }
    let mut lines = outline.lines();
    if options.analyzes {
        lines.extend([format!("Result: {tag}"), format!("Execution Time: {}", milliseconds(took))]);
    }
    Ok(frames(&lines))
}

fn frames(lines: &[String]) -> Vec<Bytes> {
    let frame = |line: &String| {
        let mut out = BytesMut::new();
        backend::data_row(&mut out, [Some(line.as_bytes())]);
        out.freeze()
    };
    lines.iter().map(frame).collect()
}
