//! Runs an `INSERT .. ON CONFLICT` whose rows may conflict with those of other shards.
//!
//! The statement first runs as it is, under a savepoint. If a claim then fails, it is undone and runs again, while a
//! trigger diverts the rows that propose such values. `DO NOTHING` drops them. `DO UPDATE` proposes them again on the
//! shard of the conflicting row, where Postgres finds the conflict itself.

mod diversion;
mod forward;

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use serde_json::Value;

use self::diversion::{Diversion, Proposals, Survey};
use super::drain::Drain;
use super::modes::ConstraintModes;
use super::unique::Conflicts;
use super::{Pending, written_shards};
use crate::Execution;
use crate::budget::Budget;
use crate::read::trace::Trace;
use crate::rows::{Query, Rows};
use crate::write::moving_rows;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::sqlstate;
use shardwire_catalog::Effects;
use shardwire_cluster::connection::{Reply, Request};
use shardwire_planner::CrossShardUpsert;
use shardwire_planner::write::{Step, Write};

/// Each attempt after the second answers a writer that got in between.
const MOST_ATTEMPTS: usize = 20;
/// How often a value may conflict although nobody holds it. Its row was deleted just then, or else the statement itself
/// proposes it twice.
const MOST_UNHELD: usize = 4;
/// If a conflicting row vanishes more often, the statement itself is taken to be the cause.
const MOST_GONE: usize = 10;
/// A shard raises this if a diverted row is inserted after all.
const CONFLICT_IS_GONE: &str = "SW001";

/// What an attempt has to show the client.
struct Outcome {
    rows: Vec<Bytes>,
    tag: Option<String>,
}

struct Run<'a> {
    upsert: &'a CrossShardUpsert,
    write: &'a Write,
    trace: Option<&'a Arc<Trace>>,
    effects: &'a Effects,
    diversion: Diversion,
    /// The keys whose duplicates are collected, and not raised.
    tolerated: Vec<String>,
    unheld: usize,
    has_surveyed_all: bool,
}

pub async fn run(
    upsert: &CrossShardUpsert,
    write: &Write,
    execution: &mut Execution<'_>,
    trace: Option<&Arc<Trace>>,
) -> Result<Rows> {
    let (diversion, tolerated, effects) = (Diversion::default(), upsert.keys.clone(), &write.effects);
    let mut run = Run { upsert, write, trace, effects, diversion, tolerated, unheld: 0, has_surveyed_all: false };
    let mut gone = 0;
    for _ in 0..MOST_ATTEMPTS {
        execution.txn.begin_attempt();
        match run.attempt(execution).await {
            Ok((Outcome { rows, tag }, conflicts)) if conflicts.is_empty() => {
                execution.txn.keep_attempt()?;
                let tag = tag.unwrap_or_else(|| format!("SELECT {}", rows.len()));
                return Ok(Rows::Made(rows.into_iter(), tag));
            }
            Ok((_, conflicts)) => {
                run.undo(execution).await?;
                run.resolve(conflicts, execution).await?;
            }
            Err(error) if error.code() == CONFLICT_IS_GONE => {
                run.undo(execution).await?;
                gone += 1;
                if gone > MOST_GONE {
                    return Err(run.refusal("if DO UPDATE changes a value that a later row proposes"));
                }
                run.diversion.find_holders(&Conflicts::new(), execution.txn).await?;
            }
            // A row that would have been diverted may have broken another unique index of its own shard.
            Err(error) if error.code() == sqlstate::UNIQUE_VIOLATION && run.may_survey_all() => {
                run.undo(execution).await?;
                if !run.find_any_conflict(execution).await? {
                    return Err(error);
                }
            }
            Err(error) => return execution.txn.forget_attempt().and(Err(error)),
        }
    }
    let message = format!("ON CONFLICT on {} kept meeting new conflicts on other shards", upsert.table_name);
    Err(Error::new(sqlstate::T_R_SERIALIZATION_FAILURE, message).with_hint("Run the transaction again."))
}

impl Run<'_> {
    async fn attempt(&self, execution: &mut Execution<'_>) -> Result<(Outcome, Conflicts)> {
        let wanted = self.diversion.held_key().filter(|_| self.upsert.updates);
        let (mut outcome, proposals) = self.execute(None, wanted, execution).await?;
        if let Some(id) = wanted {
            forward::run(self, self.diversion.by_holder(id, &proposals)?, &proposals, &mut outcome, execution).await?;
        }
        let txn = &mut *execution.txn;
        let pending = Pending::of(&written_shards(txn), txn).await?;
        let drain = Drain::new(ConstraintModes::of(txn), self.effects).tolerating(&self.tolerated);
        let conflicts = drain.run(pending, txn).await?;
        if conflicts.is_empty() && !self.diversion.were_first_rows_stored(txn).await? {
            return Err(self.repeated_value());
        }
        Ok((outcome, conflicts))
    }

    /// Runs the client's statement, and also returns the rows that the key `wanted` has diverted.
    async fn execute(
        &self,
        survey: Option<&Survey>,
        wanted: Option<&str>,
        execution: &mut Execution<'_>,
    ) -> Result<(Outcome, Proposals)> {
        let is_diverting = self.diversion.begin(survey, execution.txn).await?;
        let mut stream = moving_rows::open(Query::Write(self.write), execution, self.trace).await?;
        let (mut rows, budget) = (Vec::new(), Budget::new(execution.txn));
        while let Some(row) = stream.next(execution.txn).await? {
            budget.charge(row.len())?;
            rows.push(row);
        }
        let dealt: Vec<ShardId> =
            if let Rows::Written(written) = &mut stream { written.take_dealt() } else { Vec::new() };
        let outcome = Outcome { rows, tag: stream.finish(execution.txn).await? };
        if !is_diverting {
            return Ok((outcome, Proposals::default()));
        }
        let mut proposals = self.diversion.end(wanted, &self.upsert.keys, &dealt, execution.txn).await?;
        // The rows that shards select for themselves have no order among shards, unless the statement sorts them.
        let is_spread = self.write.stages.iter().all(|it| matches!(it.step, Step::Spread(_)));
        let statement = &execution.statement;
        proposals.has_any_order = is_spread && !(0..statement.tokens.len()).any(|at| statement.is_word(at, "order"));
        Ok((outcome, proposals))
    }

    async fn undo(&mut self, execution: &mut Execution<'_>) -> Result<()> {
        self.diversion.sources = written_shards(execution.txn);
        for participant in execution.txn.participants_mut() {
            // Other shards may have failed as well.
            _ = participant.settle().await;
        }
        execution.txn.undo_attempt().await
    }

    /// Runs the statement only to learn which rows propose some values.
    async fn survey(&mut self, survey: &Survey, execution: &mut Execution<'_>) -> Result<Proposals> {
        execution.txn.begin_attempt();
        match self.execute(Some(survey), Some(&survey.key), execution).await {
            Ok((_, proposals)) => self.undo(execution).await.map(|()| proposals),
            Err(error) => execution.txn.forget_attempt().and(Err(error)),
        }
    }

    /// Prepares the next attempt for the values that the last one could not claim.
    async fn resolve(&mut self, mut conflicts: Conflicts, execution: &mut Execution<'_>) -> Result<()> {
        if let Some(obstacle) = self.upsert.obstacle {
            return Err(self.refusal(obstacle));
        }
        let (arbiters, is_single) = self.arbiters(execution).await?;
        for (id, entries) in &mut conflicts {
            entries.retain(|(_, entry)| arbiters.contains(id) && !self.diversion.is_held(id, entry));
        }
        if conflicts.values().all(Vec::is_empty) {
            if self.upsert.has_generated_columns {
                return Err(self.refusal("in a table with generated columns"));
            }
            // No proposed row explains the duplicates, so the next attempt reports one.
            self.tolerated.clear();
        }
        let Some((key, unheld)) = self.diversion.find_holders(&conflicts, execution.txn).await? else { return Ok(()) };
        self.unheld += 1;
        if self.unheld > MOST_UNHELD {
            return Err(self.repeated_value());
        } else if self.upsert.updates {
            return Ok(());
        }
        let survey = Survey { key, entries: Some(unheld.iter().map(|(_, entry)| entry.clone()).collect()) };
        let proposals = self.survey(&survey, execution).await?;
        let is_decided = self.diversion.prefer_first_rows(&survey.key, &unheld, &proposals, is_single);
        if is_decided { Ok(()) } else { Err(self.repeated_value()) }
    }

    fn may_survey_all(&self) -> bool {
        !self.has_surveyed_all && !self.tolerated.is_empty() && self.upsert.obstacle.is_none()
    }

    /// Returns whether a proposed row conflicts with one of another shard, as the last attempt did not know.
    async fn find_any_conflict(&mut self, execution: &mut Execution<'_>) -> Result<bool> {
        self.has_surveyed_all = true;
        let mut is_found = false;
        for key in self.arbiters(execution).await?.0 {
            let survey = Survey { key, entries: None };
            let proposals = self.survey(&survey, execution).await?;
            is_found |= self.diversion.search_holders(&survey.key, &proposals, execution.txn).await?;
        }
        Ok(is_found)
    }

    /// The ids of the keys that the conflict target stands for, as Postgres infers them, and whether it is only one index.
    async fn arbiters(&self, execution: &mut Execution<'_>) -> Result<(BTreeSet<String>, bool)> {
        let sql = format!("EXPLAIN (FORMAT JSON, COSTS off) {}", self.write.sql);
        let request =
            Request { types: execution.parameter_types, parameters: execution.parameters, ..Request::new(&sql) };
        let (_, replies) = execution.txn.ask(|connection| connection.send(&request)).await?;
        let text = Reply::text_rows(&replies)?.concat().into_iter().flatten().collect::<String>();
        let plan: Value = serde_json::from_str(&text).map_err(|error| Error::protocol(error.to_string()))?;
        // The plans of `WITH` queries hang directly under the top node.
        let top = &plan[0]["Plan"];
        let mut nodes = top["Plans"].as_array().into_iter().flatten().chain([top]);
        let names = nodes.find_map(|node| node["Conflict Arbiter Indexes"].as_array());
        let is_named = |id: &&String| {
            let key = execution.txn.catalog().cross_shard_key(id);
            names.is_none_or(|names| key.is_some_and(|key| names.iter().any(|name| name == key.name)))
        };
        let is_single = names.map_or(self.upsert.has_one_unique_index, |names| names.len() == 1);
        Ok((self.upsert.keys.iter().filter(is_named).cloned().collect(), is_single))
    }

    fn repeated_value(&self) -> Error {
        if !self.upsert.updates {
            return self.refusal("that the same statement inserts, since it cannot tell which of the two comes first");
        }
        Error::new(sqlstate::CARDINALITY_VIOLATION, "ON CONFLICT DO UPDATE command cannot affect row a second time")
            .with_hint(
                "Ensure that no rows proposed for insertion within the same command have duplicate constrained values.",
            )
    }

    fn refusal(&self, circumstance: &str) -> Error {
        let table = &self.upsert.table_name;
        Error::refused(
            format!("ON CONFLICT on {table} cannot resolve a conflict with a row of another shard {circumstance}"),
            "Send a plain INSERT for each row, or look the row up and UPDATE it.",
        )
    }
}
