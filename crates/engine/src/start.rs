//! Starts the plan of a statement that needs several shards. This is a session's entry point for running a plan.

use super::copy::{self, CopyStream, unless_gone};
use super::rows::{self, Query, Rows};
use super::{Execution, ddl, explain, keys};
use shardwire_base::error::Result;
use shardwire_base::fail_point;
use shardwire_base::placement::ShardId;
use shardwire_planner::{Node, Plan, Route};
use shardwire_txn::transaction::Transaction;

/// A `COPY` talks to `client` itself, and has ended when this returns. Any other plan stops if the client leaves.
pub async fn start(
    route: &Route,
    plan: &Plan,
    execution: &mut Execution<'_>,
    client: &mut dyn CopyStream,
) -> Result<Rows> {
    execution.txn.expect_sequence_use(&route.effects, route.needs.currval, false);
    execution.txn.start_plan(route.only_claims_rows);
    let only_tag = |tag| Rows::Made(Default::default(), tag);
    let opened = match &plan.root {
        Node::CopyIn(node) => Box::pin(copy::load(node, execution, client)).await.map(only_tag),
        Node::CopyOut(node) => Box::pin(copy::unload(node, execution, client)).await.map(only_tag),
        node => unless_gone(client, open(node, execution)).await,
    };
    execution.txn.confine(None);
    // An upsert across shards has checked its keys already.
    let is_checked = matches!(&plan.root, Node::Write(write) if write.upsert.is_some());
    let opened = match opened {
        Ok(rows) if route.effects.changes_keys && !is_checked => {
            unless_gone(client, Box::pin(check_keys(rows, route, execution.txn))).await
        }
        other => other,
    };
    note_effects(route, execution.txn);
    note_clock(route, execution.txn);
    opened
}

/// Runs a write to its end and enforces its keys across shards, before the client gets any of its rows.
async fn check_keys(mut rows: Rows, route: &Route, txn: &mut Transaction) -> Result<Rows> {
    rows.pause(txn).await?;
    keys::settle(&route.effects, txn).await.map(|()| rows)
}

async fn open(node: &Node, execution: &mut Execution<'_>) -> Result<Rows> {
    let rows = match node {
        Node::Explain(node) => {
            Rows::Made(Box::pin(explain::explain(node, execution)).await?.into_iter(), "EXPLAIN".into())
        }
        Node::Ddl(change) => {
            let ddl::DdlOutcome { rows, tag } = Box::pin(ddl::run(change, execution)).await?;
            Rows::Made(rows.into_iter(), tag)
        }
        query => rows::open_query(Query::of(query)?, execution, None).await?,
    };
    fail_point::reach("plan.opened").await;
    Ok(rows)
}

/// Notes what the statement may have left on its connections. Every shard that is held is assumed to have run it.
fn note_effects(route: &Route, txn: &mut Transaction) {
    if !route.describable {
        let effects = route.effects.clone().left_on_connection();
        if !effects.is_empty() {
            txn.participants_mut().for_each(|participant| participant.expect(&effects));
        }
        return;
    }
    for participant in txn.participants_mut() {
        let was_unpreparable = participant.unpreparable;
        participant.expect(&route.effects);
        // The client's temporary tables are on the home shard, which can then still coordinate the commit.
        participant.unpreparable &= was_unpreparable || route.effects.notifies || participant.shard() == ShardId::HOME;
    }
}

/// The first statement of a transaction picks its clock. A default that the plan left to a shard read that shard's.
fn note_clock(route: &Route, txn: &mut Transaction) {
    let first = txn.participants().iter().min_by_key(|participant| !participant.may_have_written);
    if let Some(shard) = first.map(|participant| participant.shard()) {
        txn.clock().note_statement(shard, route.needs.clock);
    }
}
