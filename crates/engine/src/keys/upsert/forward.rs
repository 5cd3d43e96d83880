//! Proposes the diverted rows of a `DO UPDATE` again, on the shards that have their conflicting rows.

use std::collections::BTreeMap;

use bytes::{Bytes, BytesMut};

use super::diversion::{Proposal, Proposals, take_diverted};
use super::{Outcome, Run};
use crate::budget::Budget;
use crate::keys::calls;
use crate::write::{Moves, row_count};
use crate::{Execution, planning};
use shardwire_base::access::Access;
use shardwire_base::error::Result;
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::type_oid;
use shardwire_base::wire::{Format, Parameter, backend};
use shardwire_cluster::connection::{Reply, Request};
use shardwire_planner::{Forwarding, KeyColumn, clock};
use shardwire_sql::lexer::OwnedStatement;

/// Adds what these rows change and return to `outcome`, which has that of the other rows.
pub async fn run(
    run: &Run<'_>,
    by_holder: BTreeMap<ShardId, Vec<&Proposal>>,
    proposals: &Proposals,
    outcome: &mut Outcome,
    execution: &mut Execution<'_>,
) -> Result<()> {
    if by_holder.is_empty() {
        return Ok(());
    }
    let forwarding = run.upsert.forwarding.as_ref().map_err(|reason| run.refusal(reason))?;
    if forwarding.is_whole_statement && (by_holder.len() > 1 || proposals.total != proposals.diverted.len()) {
        return Err(run.refusal("by DO UPDATE in a WITH query, unless all its rows conflict on one shard"));
    }
    let (mut count, mut returned) = (row_count(outcome.tag.as_deref().unwrap_or_default()), Vec::new());
    let (mut moves, budget) = (Moves::default(), Budget::new(execution.txn));
    for (holder, proposed) in by_holder {
        let (mut rows, tag) = propose(run, forwarding, holder, &proposed, execution).await?;
        execution.txn.participant(holder)?.expect(run.effects);
        if forwarding.is_whole_statement {
            *outcome = Outcome { rows, tag: Some(tag) };
            return Ok(());
        }
        if let Some(key) = &forwarding.assigned_key {
            rows = note_moves(rows, key, holder, (&mut moves, &budget), execution)?;
        }
        count += row_count(&tag);
        returned.extend(proposed.iter().map(|proposal| proposal.rank).zip(rows));
    }
    if let Some(key) = &forwarding.assigned_key {
        moves.run(key, execution.txn).await?;
    }
    outcome.tag = Some(format!("INSERT 0 {count}"));
    let returns_all = proposals.is_ordered && proposals.total == returned.len() + outcome.rows.len();
    if !returned.is_empty() && count > 1 && !returns_all && !proposals.has_any_order {
        return Err(run.refusal("with RETURNING, if WHERE skips some rows"));
    }
    returned.sort_by_key(|&(rank, _)| rank);
    let mut own = std::mem::take(&mut outcome.rows).into_iter();
    for (rank, row) in returned {
        outcome.rows.extend(own.by_ref().take(rank.saturating_sub(outcome.rows.len())));
        outcome.rows.push(row);
    }
    outcome.rows.extend(own);
    Ok(())
}

/// Returns the statement's rows and its command tag.
async fn propose(
    run: &Run<'_>,
    forwarding: &Forwarding,
    holder: ShardId,
    proposed: &[&Proposal],
    execution: &mut Execution<'_>,
) -> Result<(Vec<Bytes>, String)> {
    let proposed: Vec<String> = proposed.iter().map(|proposal| proposal.row.clone()).collect();
    let (json, keys, txn) = (calls::json(&proposed), &run.upsert.keys, &mut *execution.txn);
    txn.join(&ShardSet::one(holder), Access::Write).await?;
    // The table's triggers have made these rows, and what they make of them a second time must not count.
    let restoring = keys.first().filter(|_| forwarding.has_before_trigger);
    if let Some(id) = restoring {
        calls::call(txn, holder, "expect_forwarded", &[id, &json]).await?;
    }
    let mut parameters = [execution.parameters, &[Parameter::text(json)]].concat();
    let mut types = [execution.parameter_types, &[type_oid::TEXT]].concat();
    let mut sql = forwarding.sql(parameters.len());
    sql = clock::spell_out_defaults(&OwnedStatement::new(&sql)?.statement(), &planning::context(txn, &types))?
        .unwrap_or(sql);
    if let Some(pinned) = clock::pin(&OwnedStatement::new(&sql)?.statement(), parameters.len() + 1) {
        sql = pinned;
        parameters.extend(txn.clock_parameters().await?);
        types.extend(clock::TYPES);
    }
    let shown = (0..execution.columns.map_or(0, <[_]>::len)).map(|at| Format::at(execution.result_formats, at));
    let formats: Vec<Format> = shown.chain(forwarding.assigned_key.as_ref().map(|_| Format::Binary)).collect();
    let connection = txn.connection(holder)?;
    connection.run("SET LOCAL shardwire.forwarding = on");
    connection.send(&Request { sql: &sql, types: &types, parameters: &parameters, result_formats: &formats });
    connection.run("SET LOCAL shardwire.forwarding = off");
    let (mut rows, mut tag) = (Vec::new(), String::new());
    for reply in connection.replies().await? {
        match reply {
            Reply::Row(row) => rows.push(row),
            Reply::Complete(given) => tag = given,
            _ => {}
        }
    }
    if let Some(id) = restoring
        && take_diverted(holder, id, keys, txn).await?.0 != proposed.len()
    {
        return Err(run.refusal("by DO UPDATE, if a BEFORE INSERT trigger skips the row when it sees it again"));
    }
    Ok((rows, tag))
}

/// Takes the new key off the end of each row. None is left if the client asked for no column.
fn note_moves(
    rows: Vec<Bytes>,
    key: &KeyColumn,
    holder: ShardId,
    (moves, budget): (&mut Moves, &Budget),
    execution: &Execution<'_>,
) -> Result<Vec<Bytes>> {
    let mut shown = Vec::new();
    for row in rows {
        let mut values: Vec<Option<&[u8]>> = backend::row_values(&row)?.collect::<Result<_>>()?;
        let value = values.pop().flatten();
        let owner =
            key.shard_of_field(value, Format::Binary, &execution.txn.topology().map).ok_or_else(|| key.moved())?;
        if owner != holder {
            moves.add(holder, owner, value.and_then(|value| key.key_type.read_binary(value)), budget)?;
        }
        if !values.is_empty() {
            let mut frame = BytesMut::new();
            backend::data_row(&mut frame, values);
            shown.push(frame.freeze());
        }
    }
    Ok(shown)
}
