//! Asks the shards for their own plans of a write, for an `EXPLAIN` that runs nothing.

use std::sync::Arc;

use super::WriteParameters;
use crate::Execution;
use crate::read;
use crate::read::trace::Trace;
use shardwire_base::access::Access;
use shardwire_base::error::Result;
use shardwire_base::placement::ShardSet;
use shardwire_planner::read::NodeId;
use shardwire_planner::write::{Reach, Step, Write};

/// Covers the first stage only, since the later ones take its rows as parameters.
pub async fn preview(write: &Write, execution: &mut Execution<'_>, trace: &Arc<Trace>) -> Result<()> {
    let mut values = WriteParameters { trace: Some(Arc::clone(trace)), ..WriteParameters::new(write, execution) };
    let (txn, Some(stage)) = (&mut *execution.txn, write.stages.first()) else { return Ok(()) };
    values.read_clock(txn).await?;
    let reads = match &stage.step {
        Step::Read(read) => vec![read],
        Step::Repartition(repartition) => repartition.inputs.iter().map(|input| &input.rows.read).collect(),
        Step::Spread(spread) if !matches!(spread.reach, Reach::Cursor) => {
            let shards = spread.statement.footprint().shards(&values.arguments(), &txn.topology().map);
            let (sql, values, _gathered) = values.completed(&spread.statement, txn).await?;
            let shard = shards.iter().next().unwrap_or_else(|| txn.any_shard());
            txn.join(&ShardSet::one(shard), Access::Read).await?;
            return trace.note_plan(NodeId::of(&stage.step), txn, shard, values.statement(&sql)?.request(&[])).await;
        }
        _ => Vec::new(),
    };
    for read in reads {
        read::open(read, txn, values.binding(&[], false)).await?.finish(txn).await?;
    }
    Ok(())
}
