//! Restarts every sequence above all that was drawn anywhere. Clients are waiting, so each shard is asked only twice.

use futures_util::future::try_join_all;
use tokio_postgres::SimpleQueryMessage;
use tokio_postgres::error::SqlState;

use super::Plan;
use crate::catalog::Relation;
use crate::catalog::sequences::{Layout, Position};
use crate::error::{Error, Result};
use crate::shard::control::Session;
use crate::shard::database::Shard;

/// Returns an obstacle, if a sequence is locked.
pub async fn carry(plan: &Plan, home: &Session) -> Result<Option<String>> {
    let sequences: Vec<_> = plan.catalog.relations().filter(|relation| relation.sequence.is_some()).collect();
    if sequences.is_empty() {
        return Ok(None);
    }
    let by_shard = try_join_all(plan.from.shards.iter().map(|shard| positions(shard, &sequences))).await?;
    let mut scripts =
        vec![String::from("SET LOCAL lock_timeout = 100; SET LOCAL synchronous_commit = on;"); plan.to.shards.len()];
    for (number, sequence) in sequences.iter().enumerate() {
        let positions: Vec<_> = by_shard.iter().filter_map(|positions| positions.get(number).copied()).collect();
        let Some((layout, past)) = Layout::found(sequence, &positions, scripts.len()) else { continue };
        let next = layout.next(past, &positions);
        for (shard, script) in scripts.iter_mut().enumerate() {
            script.extend(layout.settle(shard, next).into_iter().map(|statement| statement + ";"));
        }
    }
    if plan.moved.len() < plan.from.shards.len() {
        let flag = "SET LOCAL synchronous_commit = on; UPDATE shardwire.reshard SET sequences_unsettled = true";
        home.batch_execute(flag).await?;
    }
    let settle = async |shard: &Shard, script: &str| match shard.control().await?.batch_execute(script).await {
        Err(error) if error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE) => {
            Ok(Some(format!("a sequence on {shard} is in use")))
        }
        outcome => outcome.map(|()| None).map_err(|error| shard.blame(error)),
    };
    let obstacles =
        try_join_all(plan.to.shards.iter().zip(&scripts).map(|(shard, script)| settle(shard, script))).await?;
    Ok(obstacles.into_iter().flatten().next())
}

async fn positions(shard: &Shard, sequences: &[&Relation]) -> Result<Vec<Position>> {
    let queries: Vec<_> = sequences.iter().map(|sequence| Position::query(sequence)).collect();
    let answers = shard.control().await?.simple_query(&queries.join(";")).await.map_err(|error| shard.blame(error))?;
    let position = |answer: &SimpleQueryMessage| match answer {
        SimpleQueryMessage::Row(row) => {
            Some(row.try_get(0).map_err(Error::from).and_then(|text| Position::parse(text.unwrap_or_default())))
        }
        _ => None,
    };
    answers.iter().filter_map(position).collect()
}
