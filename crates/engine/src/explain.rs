//! Runs `EXPLAIN`: the router's plan, with a shard's own plan under each part and, with `ANALYZE`, what each shard did.

use std::sync::Arc;
use std::time::Instant;

use bytes::{Bytes, BytesMut};

use crate::read::trace::{Trace, lines, milliseconds, under_heading};
use crate::rows::{Query, Rows, open_query};
use crate::write::preview;
use crate::{Execution, ddl, planning};
use serde_json::json;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardSet;
use shardwire_base::wire::backend;
use shardwire_cluster::connection::Request;
use shardwire_planner::ExplainFormat;
use shardwire_planner::explain::Explain;
use shardwire_planner::{Arguments, Destination, ExplainOptions, Node, Outline};

/// Returns whole `DataRow` frames.
pub async fn explain(explain: &Explain, execution: &mut Execution<'_>) -> Result<Vec<Bytes>> {
    let statement = explain.explained.statement();
    let arguments =
        Arguments { statement: &statement, parameters: execution.parameters, types: execution.parameter_types };
    let topology = Arc::clone(execution.txn.topology());
    let (route, settings) = (&explain.route, Arc::clone(execution.txn.settings()));
    let (mut destination, mut outline) =
        (route.destination(&arguments, &topology.map), route.outline(&arguments, &topology.map));
    if let Some(by_settings) = route.by_settings.as_ref().filter(|_| destination == Destination::Distributed)
        && let Some(keys) = by_settings.keys(|name| settings.get(name), &route.effects, &arguments, &topology.map)
    {
        destination = planning::destination_by_settings(&keys, &arguments, execution.txn).await?;
        outline = Outline::relay(destination).detail("Because", "a setting of this session gives the key");
    }
    let shard = match destination {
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
    Ok(frames(&outline.notes(under_heading(shard, own_plan)).lines()))
}

async fn distributed(
    options: ExplainOptions,
    node: &Node,
    arguments: &Arguments<'_>,
    execution: &mut Execution<'_>,
) -> Result<Vec<Bytes>> {
    if matches!(node, Node::Write(_)) && !options.analyzes {
        // Postgres checks privileges, and looks for the index of `ON CONFLICT`, only when it plans.
        let (Arguments { parameters, types, .. }, sql) = (*arguments, execution.statement.sql());
        execution
            .txn
            .ask(|connection| connection.send(&Request { sql, types, parameters, result_formats: &[] }))
            .await?;
    }
    let (trace, started) = (Arc::new(Trace::new(options)), Instant::now());
    let (statement, txn) = (*arguments.statement, &mut *execution.txn);
    let (query, description) = match node {
        Node::Read(read) => (Some(Query::Read(read)), None),
        Node::Write(write) if options.analyzes => {
            (Some(Query::Write(write)), Some(txn.describe(statement.sql(), arguments.types).await?))
        }
        _ => (None, None),
    };
    let columns = description.as_ref().and_then(|description| description.columns.as_deref());
    let mut inner = Execution { txn, statement, columns, result_formats: &[], paced: false, ..*execution };
    let mut rows = match (query, node) {
        (Some(query), _) => Box::pin(open_query(query, &mut inner, Some(&trace))).await?,
        (None, Node::Ddl(change)) => Rows::Made(Default::default(), Box::pin(ddl::run(change, &mut inner)).await?.tag),
        (None, Node::Write(write)) => {
            Box::pin(preview(write, &mut inner, &trace)).await?;
            Rows::Made(Default::default(), String::new())
        }
        (None, _) => Rows::Made(Default::default(), String::new()),
    };
    let mut count = 0_u64;
    while rows.next(execution.txn).await?.is_some() {
        count += 1;
    }
    let tag = rows.finish(execution.txn).await?.unwrap_or_else(|| format!("SELECT {count}"));
    let (took, outline) =
        (started.elapsed(), node.outline(arguments, &execution.txn.topology().map, &|node| trace.take(node)));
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
