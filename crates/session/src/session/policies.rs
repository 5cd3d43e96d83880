//! Runs the look-ups of the row security policies that a statement meets, before the statement itself.
//!
//! A role that no such policy applies to pays one question in ten seconds. If the answer is out of date, a policy finds
//! nothing staged and fails the statement.

use std::time::{Duration, Instant};

use super::Session;
use crate::portal::PlanRun;
use shardwire_base::error::Result;
use shardwire_base::placement::ShardId;
use shardwire_catalog::{Catalog, Lookup};
use shardwire_engine::planning;
use shardwire_engine::policies::{self, Staged};
use shardwire_engine::routine::record_literal;
use shardwire_planner::{Node, triggers};
use shardwire_sql::lexer::Statement;
use shardwire_txn::settings::{AUTHORIZATION, ROLE};

const ANSWER_LIFETIME: Duration = Duration::from_secs(10);

/// The policies with look-ups that apply to the client's role.
pub(super) struct ApplyingPolicies {
    generation: u64,
    role: [Option<String>; 2],
    asked: Instant,
    /// Each is a schema, a table and a name.
    names: Vec<Vec<String>>,
}

impl Session {
    /// The look-ups that the statement may need.
    pub(super) async fn lookups<'c>(
        &mut self,
        statement: &Statement<'_>,
        catalog: &'c Catalog,
    ) -> Result<Vec<&'c Lookup>> {
        let reads_rows = statement.is_any(0, "select with insert update delete merge values table copy explain create");
        if !reads_rows && !statement.is_symbol(0, "(") {
            return Ok(Vec::new());
        }
        self.learn_applying_policies(catalog).await?;
        let Some(applying) = self.applying_policies.as_ref().filter(|it| !it.names.is_empty()) else {
            return Ok(Vec::new());
        };
        let context = planning::context(&self.txn, &[]);
        let read =
            catalog.read_as_caller(triggers::named_relations(statement, &context).iter().map(|it| it.oid).collect());
        let (targets, mut lookups) = (triggers::targets(statement, &context), Vec::<&Lookup>::new());
        for (table, plan) in catalog.staged_policies().filter(|(table, _)| read.contains(&table.oid)) {
            let commands: Vec<_> = targets.iter().filter(|it| it.table.oid == table.oid).map(|it| it.command).collect();
            for policy in plan.staged.iter().filter(|policy| policy.covers(&commands, statement.locks_rows())) {
                if applying.names.iter().any(|name| name.iter().eq([&table.schema, &table.name, &policy.name])) {
                    lookups.extend(&policy.lookups);
                }
            }
        }
        lookups.sort_by_key(|lookup| &lookup.id);
        lookups.dedup_by_key(|lookup| &lookup.id);
        Ok(lookups)
    }

    async fn learn_applying_policies(&mut self, catalog: &Catalog) -> Result<()> {
        let role = [ROLE, AUTHORIZATION].map(|name| self.txn.settings().get(name).map(str::to_owned));
        let is_current = |known: &ApplyingPolicies| {
            known.generation == catalog.generation && known.role == role && known.asked.elapsed() < ANSWER_LIFETIME
        };
        if self.applying_policies.as_ref().is_some_and(is_current) {
            return Ok(());
        }
        self.drain().await?;
        let mut names = self.socket.unless_gone(policies::applying(&mut self.txn)).await?;
        names.retain(|name| {
            let [schema, table, name] = &name[..] else { return false };
            let plan = catalog.relation(Some(schema), table, &[]).and_then(|table| catalog.policy_plan(table.oid));
            plan.is_some_and(|plan| plan.staged.iter().any(|policy| policy.name == *name))
        });
        self.applying_policies =
            Some(ApplyingPolicies { generation: catalog.generation, role, asked: Instant::now(), names });
        Ok(())
    }

    /// Runs the look-ups of a statement that is about to start, and stages their rows on its shards.
    pub(super) async fn stage_lookups(&mut self, run: &PlanRun) -> Result<Staged> {
        let (catalog, mut fetched) = (self.txn.catalog().clone(), Vec::new());
        if !run.route().effects.stages_policies {
            return Ok(Staged::default());
        }
        for lookup in self.lookups(&run.bound.prepared.statement(), &catalog).await? {
            let text = |mut row: Vec<Option<String>>| {
                if lookup.is_row { Some(record_literal(row.iter().map(Option::as_deref))) } else { row.pop().flatten() }
            };
            let rows = self.run_nested(&lookup.sql, &[], &[]).await?.rows;
            fetched.push((lookup.id.clone(), rows.into_iter().map(text).collect()));
        }
        if fetched.is_empty() {
            return Ok(Staged::default());
        }
        let map = &self.txn.topology().map;
        let mut shards = run.with_arguments(|plan, arguments| match (&plan.root, run.route().footprint()) {
            (Node::Read(_) | Node::CopyOut(_), _) => plan.shards(arguments, map),
            // A write's plan may find more shards while it runs.
            (_, Some(footprint)) => footprint.possible_shards(arguments, map),
            _ => map.all_shards().clone(),
        });
        if shards.len() != 1 {
            shards.extend(
                self.txn.participants().iter().map(|it| it.shard()).chain(shards.is_empty().then_some(ShardId::HOME)),
            );
        }
        self.socket.unless_gone(Staged::new(fetched, shards, &mut self.txn)).await
    }
}
