//! Restarts every sequence above the highest value that any shard has given out.
//!
//! The targets' sequences are set before clients wait, so the cutover need only redo those that have advanced since.
//! Those of a shard that stays in service can be changed only during the cutover.

use std::collections::HashMap;

use futures_util::future::try_join_all;
use tokio_postgres::SimpleQueryMessage;
use tokio_postgres::error::SqlState;

use super::ReshardPlan;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_catalog::Relation;
use shardwire_catalog::sequences::{Position, SequenceLayout};
use shardwire_cluster::control::ControlSession;
use shardwire_cluster::shard::Shard;

pub struct Sequences<'a> {
    plan: &'a ReshardPlan,
    all: Vec<&'a Relation>,
    /// For each target, the statements that were run for each sequence before the cutover.
    ahead: HashMap<ShardId, Vec<String>>,
}

impl<'a> Sequences<'a> {
    pub async fn lay_out_targets(plan: &'a ReshardPlan) -> Result<Self> {
        let all = plan.catalog.relations().filter(|relation| relation.sequence.is_some()).collect();
        let mut this = Self { plan, all, ahead: HashMap::new() };
        let scripts = this.scripts(&plan.targets).await?;
        if this.settle(&scripts).await?.is_none() {
            this.ahead = scripts;
        }
        Ok(this)
    }

    /// Sets the sequences on all shards of the new map. Returns a reason to give the attempt up, if a sequence is
    /// locked.
    pub async fn carry(&self, home: &ControlSession) -> Result<Option<String>> {
        let scripts = self.scripts(self.plan.to.map.all_shards()).await?;
        if self.plan.moved.len() < self.plan.from.shards.len() && !self.all.is_empty() {
            let flag = "SET LOCAL synchronous_commit = on; UPDATE shardwire.reshard SET sequences_unsettled = true";
            home.batch_execute(flag).await?;
        }
        self.settle(&scripts).await
    }

    async fn scripts(&self, shards: &ShardSet) -> Result<HashMap<ShardId, Vec<String>>> {
        let by_shard = try_join_all(self.plan.from.shards.iter().map(|shard| positions(shard, &self.all))).await?;
        let mut scripts: HashMap<_, _> = shards.iter().map(|shard| (shard, Vec::new())).collect();
        for (number, sequence) in self.all.iter().enumerate() {
            let positions: Vec<_> = by_shard.iter().filter_map(|positions| positions.get(number).copied()).collect();
            let found = SequenceLayout::found(sequence, &positions, self.plan.to.shards.len());
            for (shard, script) in &mut scripts {
                let settle = |(layout, past): &(SequenceLayout, _)| {
                    layout.settle(shard.index(), layout.aligned(layout.next(*past, &positions)))
                };
                script.push(found.as_ref().map(settle).unwrap_or_default().join(";"));
            }
        }
        Ok(scripts)
    }

    async fn settle(&self, scripts: &HashMap<ShardId, Vec<String>>) -> Result<Option<String>> {
        let settle = async |(&id, statements): (&ShardId, &Vec<String>)| {
            let (shard, done) = (self.plan.to.shard(id)?, self.ahead.get(&id));
            let mut script = String::from("SET LOCAL lock_timeout = 100; SET LOCAL synchronous_commit = on;");
            if self.plan.targets.contains(id) {
                // Otherwise event triggers would write rows that the sources lack.
                script += "SET LOCAL session_replication_role = replica;";
            }
            let due =
                statements.iter().enumerate().filter(|(at, sql)| done.and_then(|done| done.get(*at)) != Some(sql));
            script.extend(due.flat_map(|(_, sql)| [sql, ";"]));
            match shard.control().await?.batch_execute(&script).await {
                Err(error) if error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE) => {
                    Ok(Some(format!("a sequence on {shard} is in use")))
                }
                outcome => outcome.map(|()| None).map_err(|error| shard.tag_error(error)),
            }
        };
        Ok(try_join_all(scripts.iter().map(settle)).await?.into_iter().flatten().next())
    }
}

async fn positions(shard: &Shard, sequences: &[&Relation]) -> Result<Vec<Position>> {
    let queries: Vec<_> = sequences.iter().map(|sequence| Position::query(sequence)).collect();
    let answers =
        shard.control().await?.simple_query(&queries.join(";")).await.map_err(|error| shard.tag_error(error))?;
    let position = |answer: &SimpleQueryMessage| match answer {
        SimpleQueryMessage::Row(row) => {
            Some(row.try_get(0).map_err(Error::from).and_then(|text| Position::parse(text.unwrap_or_default())))
        }
        _ => None,
    };
    answers.iter().filter_map(position).collect()
}
