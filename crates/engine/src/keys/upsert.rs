//! Runs an `INSERT .. ON CONFLICT` whose rows may conflict with those of other shards.
//!
//! The statement first runs as it is, under a savepoint. If a claim then fails, it is undone and runs again, while a
//! trigger diverts the rows that propose such values. `DO NOTHING` drops them. `DO UPDATE` proposes them again on the
//! shard of the conflicting row, where Postgres finds the conflict itself.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;

use super::calls::{self, KeyFunction};
use super::drain::Drain;
use super::modes::ConstraintModes;
use super::unique::Conflicts;
use super::{Pending, written_shards};
use crate::Execution;
use crate::budget::Budget;
use crate::rows::{self, Rows};
use crate::write::row_count;
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::sqlstate;
use shardwire_base::type_oid;
use shardwire_base::wire::Parameter;
use shardwire_catalog::Effects;
use shardwire_cluster::connection::{Reply, Request};
use shardwire_planner::{CrossShardUpsert, Node};
use shardwire_txn::transaction::Transaction;

/// Each attempt after the second answers a writer that got in between.
const MOST_ATTEMPTS: usize = 20;
/// A shard raises this if a diverted row is inserted after all.
const CONFLICT_IS_GONE: &str = "SW001";

/// By key and value: the shard that owns the claim, and the one that holds the row.
type Holders = BTreeMap<String, BTreeMap<String, (ShardId, ShardId)>>;

/// What an attempt has to show the client.
struct Outcome {
    rows: Vec<Bytes>,
    tag: Option<String>,
}

pub async fn run(
    upsert: &CrossShardUpsert,
    node: &Node,
    effects: &Effects,
    execution: &mut Execution<'_>,
) -> Result<Rows> {
    let (mut holders, mut tolerated, mut sources) = (Holders::new(), upsert.keys.clone(), ShardSet::default());
    let mut unheld = 0;
    for _ in 0..MOST_ATTEMPTS {
        execution.txn.begin_attempt();
        let attempted = attempt(upsert, node, effects, (&holders, &sources), &tolerated, execution).await;
        let mut conflicts = match attempted {
            Ok((Outcome { rows, tag }, conflicts)) if conflicts.is_empty() => {
                execution.txn.keep_attempt()?;
                let tag = tag.unwrap_or_else(|| format!("SELECT {}", rows.len()));
                return Ok(Rows::Made(rows.into_iter(), tag));
            }
            Ok((_, conflicts)) => conflicts,
            Err(error) if error.code() == CONFLICT_IS_GONE => Conflicts::new(),
            Err(error) => return execution.txn.forget_attempt().and(Err(error)),
        };
        sources = written_shards(execution.txn);
        execution.txn.undo_attempt().await?;
        if !conflicts.is_empty() {
            if !upsert.is_direct {
                return Err(refusal(upsert, "in a WITH query, or through a view or a partitioned table"));
            }
            let arbiters = arbiters(upsert, execution).await?;
            for (id, entries) in &mut conflicts {
                let is_diverted = |entry: &String| holders.get(id).is_some_and(|known| known.contains_key(entry));
                entries.retain(|(_, entry)| arbiters.contains(id) && !is_diverted(entry));
            }
            if conflicts.values().all(Vec::is_empty) {
                if upsert.has_generated_columns {
                    return Err(refusal(upsert, "in a table with generated columns"));
                }
                // No proposed row explains the duplicates, so the next attempt reports one.
                tolerated.clear();
            }
        }
        // A value that nobody holds now was claimed by the attempt itself, unless its row was deleted just then.
        unheld += usize::from(!find_holders(&mut holders, conflicts, execution.txn).await?);
        if unheld > 3 {
            return Err(repeated_value(upsert));
        }
    }
    let message = format!("ON CONFLICT on {} kept meeting new conflicts on other shards", upsert.table_name);
    Err(Error::new(sqlstate::T_R_SERIALIZATION_FAILURE, message).with_hint("Run the transaction again."))
}

async fn attempt(
    upsert: &CrossShardUpsert,
    node: &Node,
    effects: &Effects,
    (holders, sources): (&Holders, &ShardSet),
    tolerated: &[String],
    execution: &mut Execution<'_>,
) -> Result<(Outcome, Conflicts)> {
    let diverts = holders.values().any(|values| !values.is_empty());
    for shard in sources.iter().filter(|_| diverts) {
        for (id, values) in holders {
            let entries: Vec<_> = values.keys().cloned().collect();
            calls::call(execution.txn, shard, "expect_conflicts", &[id, &calls::json(&entries)]).await?;
        }
    }
    let (mut stream, budget) = (rows::open_query(node, execution).await?, Budget::new(execution.txn));
    let mut rows = Vec::new();
    while let Some(row) = stream.next(execution.txn).await? {
        budget.charge(row.len())?;
        rows.push(row);
    }
    let mut outcome = Outcome { rows, tag: stream.finish(execution.txn).await? };
    if diverts {
        forward(upsert, holders, sources, effects, &mut outcome, execution).await?;
    }
    let txn = &mut *execution.txn;
    let pending = Pending::of(&written_shards(txn), txn).await?;
    Ok((outcome, Drain::new(ConstraintModes::of(txn), effects).tolerating(tolerated).run(pending, txn).await?))
}

/// Ends the diversion, and for `DO UPDATE` proposes the diverted rows where their conflicts are.
async fn forward(
    upsert: &CrossShardUpsert,
    holders: &Holders,
    sources: &ShardSet,
    effects: &Effects,
    outcome: &mut Outcome,
    execution: &mut Execution<'_>,
) -> Result<()> {
    let Some((id, values)) = holders.iter().find(|(_, values)| !values.is_empty()) else { return Ok(()) };
    let (mut by_holder, mut proposers) = (BTreeMap::<ShardId, (Vec<usize>, Vec<String>)>::new(), Vec::new());
    let wanted = if upsert.updates { id.as_str() } else { "" };
    for shard in sources.iter() {
        let diverted =
            calls::call(execution.txn, shard, "take_diverted", &[wanted, &calls::json(&upsert.keys)]).await?;
        let unreadable = || Error::protocol(format!("shard {shard} diverted an unexpected row"));
        for row in diverted {
            let [Some(total), Some(ordinal), Some(entry), Some(row)] = &row[..] else { return Err(unreadable()) };
            let (ordinals, rows) = by_holder.entry(values.get(entry).ok_or_else(unreadable)?.1).or_default();
            ordinals.push(ordinal.parse().map_err(|_| unreadable())?);
            rows.push(row.clone());
            proposers.push((shard, total.parse::<usize>().map_err(|_| unreadable())?));
        }
    }
    if by_holder.is_empty() {
        return Ok(());
    }
    let sql = upsert.forwarding(execution.parameters.len() + 1).map_err(|reason| refusal(upsert, reason))?;
    let (mut count, mut returned) = (row_count(outcome.tag.as_deref().unwrap_or_default()), BTreeMap::new());
    for (holder, (ordinals, proposed)) in &by_holder {
        let (rows, changed) = propose(&sql, *holder, proposed, execution).await?;
        execution.txn.participant(*holder)?.expect(effects);
        count += changed;
        returned.extend(ordinals.iter().copied().zip(rows));
    }
    outcome.tag = Some(format!("INSERT 0 {count}"));
    if returned.is_empty() {
        return Ok(());
    }
    // The rows' order is known only if one shard proposed them all, and each of them was returned.
    let (is_whole, forwarded) = (returned.len() == proposers.len(), proposers.len());
    proposers.dedup();
    if !matches!(proposers[..], [(_, total)] if is_whole && total == forwarded + outcome.rows.len()) && count > 1 {
        return Err(refusal(upsert, "with RETURNING, if the rows have keys of several shards or WHERE skips some"));
    }
    let mut own = std::mem::take(&mut outcome.rows).into_iter();
    for (ordinal, row) in returned {
        outcome.rows.extend(own.by_ref().take(ordinal.saturating_sub(outcome.rows.len())));
        outcome.rows.push(row);
    }
    outcome.rows.extend(own);
    Ok(())
}

/// Returns the rows of `RETURNING`, and how many rows were updated.
async fn propose(
    sql: &str,
    holder: ShardId,
    proposed: &[String],
    execution: &mut Execution<'_>,
) -> Result<(Vec<Bytes>, u64)> {
    execution.txn.join(&ShardSet::one(holder), Access::Write).await?;
    let parameters = [execution.parameters, &[Parameter::text(calls::json(proposed))]].concat();
    let types = [execution.parameter_types, &[type_oid::TEXT]].concat();
    let connection = execution.txn.connection(holder)?;
    connection.run("SET LOCAL shardwire.forwarding = on");
    connection.send(&Request { sql, types: &types, parameters: &parameters, result_formats: execution.result_formats });
    connection.run("SET LOCAL shardwire.forwarding = off");
    let (mut rows, mut count) = (Vec::new(), 0);
    for reply in connection.replies().await? {
        match reply {
            Reply::Row(row) => rows.push(row),
            Reply::Complete(tag) => count = row_count(&tag),
            _ => {}
        }
    }
    Ok((rows, count))
}

/// The ids of the keys that the statement's conflict target stands for, as Postgres infers them.
async fn arbiters(upsert: &CrossShardUpsert, execution: &mut Execution<'_>) -> Result<BTreeSet<String>> {
    let sql = format!("EXPLAIN (FORMAT JSON, COSTS off) {}", execution.statement.sql());
    let request = Request { types: execution.parameter_types, parameters: execution.parameters, ..Request::new(&sql) };
    let (_, replies) = execution.txn.ask(|connection| connection.send(&request)).await?;
    let text = Reply::text_rows(&replies)?.concat().into_iter().flatten().collect::<String>();
    let plan: serde_json::Value = serde_json::from_str(&text).map_err(|error| Error::protocol(error.to_string()))?;
    let names = plan[0]["Plan"]["Conflict Arbiter Indexes"].as_array();
    let is_named = |id: &&String| {
        let key = execution.txn.catalog().cross_shard_key(id);
        names.is_none_or(|names| key.is_some_and(|key| names.iter().any(|name| name == key.name)))
    };
    Ok(upsert.keys.iter().filter(is_named).cloned().collect())
}

/// Looks up who holds the values of `holders` and `conflicts` now. Returns whether each of the latter has a holder.
async fn find_holders(holders: &mut Holders, conflicts: Conflicts, txn: &mut Transaction) -> Result<bool> {
    let mut wanted = BTreeMap::<(String, ShardId), Vec<String>>::new();
    for (id, values) in std::mem::take(holders) {
        values.into_iter().for_each(|(entry, (owner, _))| wanted.entry((id.clone(), owner)).or_default().push(entry));
    }
    for (id, values) in &conflicts {
        values.iter().for_each(|(owner, entry)| wanted.entry((id.clone(), *owner)).or_default().push(entry.clone()));
    }
    for ((id, owner), entries) in wanted {
        let found = KeyFunction::Apply(&id).run(txn, (owner, owner), "holder", &entries).await?;
        let held = entries.into_iter().zip(found).filter_map(|(entry, holder)| Some((entry, holder?.parse().ok()?)));
        holders.entry(id).or_default().extend(held.map(|(entry, holder)| (entry, (owner, ShardId(holder)))));
    }
    let is_held = |id: &String, entry: &String| holders.get(id).is_some_and(|values| values.contains_key(entry));
    Ok(conflicts.iter().all(|(id, values)| values.iter().all(|(_, entry)| is_held(id, entry))))
}

fn repeated_value(upsert: &CrossShardUpsert) -> Error {
    if !upsert.updates {
        return refusal(upsert, "that the same statement inserts");
    }
    Error::new(sqlstate::CARDINALITY_VIOLATION, "ON CONFLICT DO UPDATE command cannot affect row a second time")
        .with_hint(
            "Ensure that no rows proposed for insertion within the same command have duplicate constrained values.",
        )
}

fn refusal(upsert: &CrossShardUpsert, circumstance: &str) -> Error {
    Error::refused(
        format!(
            "ON CONFLICT on {} cannot resolve a conflict with a row of another shard {circumstance}",
            upsert.table_name
        ),
        "Send a plain INSERT for each row, or look the row up and UPDATE it.",
    )
}
