//! Starts the plan of a statement that needs several shards. This is a session's entry point for running a plan.

use super::copy::{self, CopyStream, unless_gone};
use super::rows::{self, Rows};
use super::{Execution, ddl, explain, keys, planning};
use shardwire_base::error::Result;
use shardwire_base::fail_point;
use shardwire_base::placement::ShardId;
use shardwire_planner::{CrossShardUpsert, Node, Plan, Route};
use shardwire_txn::transaction::Transaction;

/// A `COPY` talks to `client` itself, and has ended when this returns. Any other plan stops if the client leaves.
pub async fn start(
    route: &Route,
    plan: &Plan,
    execution: &mut Execution<'_>,
    client: &mut dyn CopyStream,
) -> Result<Rows> {
    execution.txn.expect_sequence_use(&route.effects, route.needs.currval, false);
    execution.txn.start_plan(only_claims_rows(route, execution));
    let only_tag = |tag| Rows::Made(Default::default(), tag);
    let opened = match &plan.root {
        Node::CopyIn(node) => Box::pin(copy::load(node, execution, client)).await.map(only_tag),
        Node::CopyOut(node) => Box::pin(copy::unload(node, execution, client)).await.map(only_tag),
        node => match route.effects.changes_keys.then(|| cross_shard_upsert(execution)).flatten() {
            Some(upsert) => {
                let run = Box::pin(keys::upsert::run(&upsert, node, &route.effects, execution));
                let rows = unless_gone(client, run).await;
                note_effects(route, execution.txn);
                return rows;
            }
            None => unless_gone(client, open(node, execution)).await,
        },
    };
    execution.txn.confine(None);
    let opened = match opened {
        Ok(rows) if route.effects.changes_keys => {
            unless_gone(client, Box::pin(check_keys(rows, route, execution.txn))).await
        }
        other => other,
    };
    note_effects(route, execution.txn);
    note_clock(route, execution.txn);
    opened
}

/// Whether all that the statement reads is one table, with `SKIP LOCKED`. It may also write the rows that it finds.
fn only_claims_rows(route: &Route, execution: &Execution<'_>) -> bool {
    let statement = &execution.statement;
    if !statement.skips_locked() {
        return false;
    }
    let context = planning::context(execution.txn, execution.parameter_types);
    let relation = |at: usize| {
        let is_name = !statement.is_symbol(at + 1, ".") && !statement.is_word(at.wrapping_sub(1), "of");
        let schema = at.checked_sub(2).filter(|_| statement.is_symbol(at - 1, ".")).and_then(|at| statement.name(at));
        context.catalog.relation(schema.as_deref(), &statement.name(at).filter(|_| is_name)?, context.search_path)
    };
    let named = (0..statement.tokens.len()).filter_map(relation).count();
    !route.uses_view && named <= 1 + usize::from(!statement.is_word(0, "select"))
}

fn cross_shard_upsert(execution: &Execution<'_>) -> Option<CrossShardUpsert> {
    CrossShardUpsert::of(&execution.statement, &planning::context(execution.txn, execution.parameter_types))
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
        query => rows::open_query(query, execution).await?,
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
