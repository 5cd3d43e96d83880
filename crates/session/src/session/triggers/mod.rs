//! Runs a statement together with the triggers that the shards leave to the router.
//!
//! `BEFORE` triggers run first, as far as the statement's text tells which will fire. The statement then runs to its
//! end, and the shards note each firing. Those run next, before the client gets any row.

mod rows;

use super::Session;
use crate::portal::PlanRun;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::sqlstate;
use shardwire_catalog::phrases::Phrases;
use shardwire_catalog::{Catalog, Relation, Timing, Trigger, WriteCommand};
use shardwire_engine::keys;
use shardwire_engine::routine::TriggerCall;
use shardwire_engine::triggers::{Firing, Firings, Results};
use shardwire_planner::Context;
use shardwire_planner::triggers::{self, Proposal, Target};
use shardwire_sql::lexer::{OwnedStatement, Statement};
use shardwire_txn::block::Deferred;

const DEFINITION: &str = "SELECT pg_catalog.pg_get_triggerdef(oid) FROM pg_catalog.pg_trigger \
    WHERE tgrelid = $1::pg_catalog.oid AND tgname = $2";

const MAY_WRITE: &str = "SELECT CASE $2 WHEN 'INSERT' THEN pg_catalog.has_any_column_privilege($1, $2) \
    ELSE pg_catalog.has_table_privilege($1, $2) END";

/// What the router has run ahead of the statement.
#[derive(Default)]
struct Ahead<'a> {
    firings: Vec<Firing<'a>>,
    /// The target whose rows have been through their triggers.
    rows_of: Option<&'a Target<'a>>,
}

impl Session {
    /// Executes a portal over several shards. Returns the command tag, unless the portal is suspended.
    #[inline]
    pub(super) async fn execute_plan(&mut self, run: &mut Box<PlanRun>, max_rows: u32) -> Result<Option<String>> {
        let effects = &run.route().effects;
        if run.is_pending() && effects.needs_router() {
            if let Some(tag) = Box::pin(self.start_with_triggers(run)).await? {
                return Ok(Some(tag));
            }
        } else if run.is_pending() && effects.stages_policies {
            let staged = Box::pin(self.stage_lookups(run)).await?;
            let tag = Box::pin(run.execute(max_rows, &mut self.run_context())).await?;
            return if tag.is_some() { staged.clear(&mut self.txn).map(|()| tag) } else { Ok(None) };
        }
        run.execute(max_rows, &mut self.run_context()).await
    }

    /// Leaves in `run` the rows for the client, or else returns the command tag.
    async fn start_with_triggers(&mut self, run: &mut Box<PlanRun>) -> Result<Option<String>> {
        self.txn.begin_implicit();
        self.start_nesting().await?;
        let (catalog, topology) = (self.txn.catalog().clone(), self.txn.topology().clone());
        let (bound, settings) = (run.bound.clone(), self.txn.settings().clone());
        let context =
            Context { catalog: &catalog, map: &topology.map, search_path: &settings.search_path, parameter_types: &[] };
        let statement = bound.prepared.statement();
        let (targets, proposal) = (triggers::targets(&statement, &context), Proposal::of(&statement, &context));
        let mut ahead = Ahead { firings: self.statement_firings(&catalog, &targets, Timing::Before), rows_of: None };
        if proposal.is_some() || !ahead.firings.is_empty() {
            self.check_rights(run, &targets).await?;
        }
        for firing in &ahead.firings {
            check_unseen(firing, read_by(&statement, &targets, &context), &catalog)?;
            self.fire_if_due(firing).await?;
        }
        let (mut results, mut expected) = (Results::default(), 0);
        if let Some(proposal) = &proposal {
            let Target { table, command, .. } = proposal.target;
            let triggers = self.triggers_of(&catalog, &proposal.target);
            for trigger in triggers.filter(|it| it.is_for_each_row() && it.timing() != Timing::After) {
                let read = proposal.read_afterwards(trigger.has_condition, &context);
                check_unseen(&Firing::new(table, trigger, command), read, &catalog)?;
            }
        }
        if let Some(proposal) = proposal.as_ref().filter(|proposal| proposal.is_instead()) {
            let tag = self.run_instead(proposal, run).await?;
            for firing in self.statement_firings(&catalog, &targets, Timing::After) {
                self.fire_if_due(&firing).await?;
            }
            return Ok(tag);
        } else if let Some(proposal) = &proposal {
            expected = self.decide_rows(proposal, run, &mut results).await?;
            ahead.rows_of = Some(&proposal.target);
        }
        let staged = self.stage_lookups(run).await?;
        if run.route().effects.shares_clock {
            self.socket.unless_gone(results.share_clock(&mut self.txn)).await?;
        }
        run.start(false, &mut self.run_context()).await?;
        run.pause(&mut self.run_context()).await?;
        staged.clear(&mut self.txn)?;
        if self.socket.unless_gone(results.end(&mut self.txn)).await? != expected {
            return Err(Error::refused(
                "the statement no longer matched the rows for which the router had run its BEFORE triggers",
                "Pick the rows by a condition that gives the same result twice, and that the triggers do not affect.",
            ));
        }
        if run.route().effects.fires_in_router {
            if catalog.has_deferrable_routed_triggers() && !self.has_deferred_triggers() {
                self.txn.defer(Deferred::FireTriggers);
            }
            self.fire_noted(&catalog, &ahead, &run.take_dealt()).await?;
        }
        Ok(None)
    }

    /// The statement-level triggers of these targets, whatever their `WHEN`.
    fn statement_firings<'a>(&self, catalog: &'a Catalog, targets: &[Target<'a>], timing: Timing) -> Vec<Firing<'a>> {
        let mut firings = Vec::<Firing>::new();
        for target in targets {
            for trigger in self.triggers_of(catalog, target).filter(|it| !it.is_for_each_row() && it.timing() == timing)
            {
                let firing = Firing::new(target.table, trigger, target.command);
                if !firings.iter().any(|known| known.is_same(&firing)) {
                    firings.push(firing);
                }
            }
        }
        firings
    }

    fn triggers_of<'a>(&self, catalog: &'a Catalog, target: &Target) -> impl Iterator<Item = &'a Trigger> + use<'a> {
        let role = self.txn.settings().get("session_replication_role");
        let is_replica = role.is_some_and(|role| role.eq_ignore_ascii_case("replica"));
        let mut triggers = catalog.routed_triggers(target.table);
        triggers.retain(|trigger| trigger.is_fired_by(target.table, target.command, &target.assigned, is_replica));
        triggers.into_iter()
    }

    /// Postgres checks the rights for a statement before it fires any trigger.
    async fn check_rights(&mut self, run: &PlanRun, targets: &[Target<'_>]) -> Result<()> {
        let statement = run.bound.prepared.statement();
        if statement.is_any(0, "copy truncate") {
            for Target { table, command, .. } in targets {
                if !self.is_true(MAY_WRITE, [Some(table.sql()), Some(command.name().into())]).await? {
                    let message = format!("permission denied for table {}", table.name);
                    return Err(Error::new(sqlstate::INSUFFICIENT_PRIVILEGE, message));
                }
            }
            return Ok(());
        }
        let sql = format!("EXPLAIN {}", statement.sql());
        let request = shardwire_cluster::connection::Request {
            sql: &sql,
            types: run.parameter_types(),
            parameters: &run.bound.parameters,
            result_formats: &[],
        };
        let asked = self.socket.unless_gone(self.txn.ask(|connection| connection.send(&request))).await;
        asked.map(drop).map_err(|error| error.without_field(b'P'))
    }

    #[inline]
    pub(super) fn has_deferred_triggers(&self) -> bool {
        self.txn.deferred().iter().any(|action| matches!(action, Deferred::FireTriggers))
    }

    /// Runs the constraint triggers that the shards have fired. Before a commit, they first fire all that are left.
    pub(super) async fn fire_deferred(&mut self, commits: bool) -> Result<()> {
        if commits {
            keys::check_deferred(None, &mut self.txn).await?;
            self.txn.set_constraints("SET CONSTRAINTS ALL IMMEDIATE").await?;
        }
        self.start_nesting().await?;
        let catalog = self.txn.catalog().clone();
        self.fire_noted(&catalog, &Ahead::default(), &[]).await
    }

    async fn fire_noted<'a>(&mut self, catalog: &'a Catalog, ahead: &Ahead<'a>, dealt: &[ShardId]) -> Result<()> {
        let mut firings = self.socket.unless_gone(Firings::take(catalog, dealt, &mut self.txn)).await?;
        while let Some(firing) = firings.next().await? {
            let Firing { table, trigger, command, .. } = firing;
            if trigger.timing() == Timing::After {
                self.fire(firing).await?;
            } else if command == WriteCommand::Insert
                && trigger.is_for_each_row()
                && ahead.rows_of.is_some_and(|it| it.is(table.oid, command))
            {
                return Err(refusal(&firing, "would run twice for a row"));
            } else if !ahead.firings.iter().any(|known| known.is_same(&firing)) {
                self.fire_late(firing, catalog).await?;
            }
        }
        self.batch.relaying = None;
        Ok(())
    }

    /// Runs a `BEFORE` trigger after its write, which is right if it neither sees the write nor has a say in it.
    async fn fire_late(&mut self, firing: Firing<'_>, catalog: &Catalog) -> Result<()> {
        const LATE: &str = "and in this kind of statement the router can run it only after the write";
        if catalog.trigger_uses(firing.trigger, firing.table) {
            return Err(refusal(&firing, &format!("may use its own table, {LATE}")));
        }
        let (changed, table) = (refusal(&firing, &format!("changes or skips a row, {LATE}")), firing.table.sql());
        let (is_for_row, stored) = (firing.trigger.is_for_each_row(), firing.new.clone());
        match (self.fire(firing).await?, stored) {
            (None, _) if is_for_row => Err(changed),
            (Some(returned), Some(stored)) if returned != stored => {
                let sql = format!("SELECT $1::{table}::pg_catalog.text = $2::{table}::pg_catalog.text");
                if self.is_true(&sql, [Some(returned), Some(stored)]).await? { Ok(()) } else { Err(changed) }
            }
            _ => Ok(()),
        }
    }

    async fn is_true(&mut self, query: &str, texts: [Option<String>; 2]) -> Result<bool> {
        let rows = self.run_nested(query, &[shardwire_base::type_oid::TEXT; 2], &texts).await?.rows;
        Ok(rows.concat().pop().flatten().is_some_and(|value| value == "t"))
    }

    /// Whether the trigger's `WHEN` holds, for a firing that no shard has seen.
    async fn is_due(&mut self, firing: &Firing<'_>) -> Result<bool> {
        let Firing { table, trigger, old, new, .. } = firing;
        if !trigger.has_condition {
            return Ok(true);
        }
        self.txn.join_one(ShardId::HOME, shardwire_base::access::Access::Read).await?;
        let definition = self.txn.query(ShardId::HOME, DEFINITION, &[&table.oid.to_string(), &trigger.name]).await?;
        let owned = OwnedStatement::new(definition.value().unwrap_or_default())?;
        let code = owned.statement();
        let condition = code.inside(code.find_outer(0..usize::MAX, |at| code.is_word(at, "when")) + 1);
        let condition = code.slice(condition.ok_or_else(|| refusal(firing, "changed while the statement ran"))?);
        let rows = |number| format!("pg_catalog.unnest(ARRAY[${number}::{}])", table.sql());
        self.is_true(&format!("SELECT {condition} FROM {} old, {} new", rows(1), rows(2)), [old.clone(), new.clone()])
            .await
    }

    async fn fire_if_due(&mut self, firing: &Firing<'_>) -> Result<()> {
        if self.is_due(firing).await? {
            self.fire(Firing::new(firing.table, firing.trigger, firing.command)).await?;
        }
        Ok(())
    }

    async fn fire(&mut self, firing: Firing<'_>) -> Result<Option<String>> {
        let Firing { table, trigger, command, role, old, new, transition_rows } = firing;
        let tables = trigger.transition_tables.iter().zip(transition_rows);
        let call = TriggerCall {
            function: trigger.function,
            table: table.oid,
            name: trigger.name.clone(),
            arguments: trigger.arguments.clone(),
            when: trigger.timing().name(),
            level: if trigger.is_for_each_row() { "ROW" } else { "STATEMENT" },
            operation: command.name(),
            new,
            old,
            transition_tables: tables.filter_map(|(name, rows)| Some((name.clone()?, rows))).collect(),
            role,
        };
        self.txn.cancel_handle().check()?;
        self.run_trigger(&call).await
    }
}

fn read_by<'a>(statement: &Statement, targets: &[Target], context: &Context<'a>) -> Vec<&'a Relation> {
    let mut read = triggers::named_relations(statement, context);
    for target in targets.iter().filter(|it| matches!(it.command, WriteCommand::Insert | WriteCommand::Truncate)) {
        read.iter().position(|table| table.oid == target.table.oid).map(|at| read.swap_remove(at));
    }
    read
}

/// In Postgres a statement does not see what its own `BEFORE` trigger writes, but here it would.
fn check_unseen(firing: &Firing, read: Vec<&Relation>, catalog: &Catalog) -> Result<()> {
    match read.into_iter().find(|table| catalog.trigger_writes(firing.trigger, table)) {
        Some(table) => Err(refusal(firing, &format!("may write {table}, which the statement reads"))),
        None => Ok(()),
    }
}

fn refusal(firing: &Firing, problem: &str) -> Error {
    Error::refused(
        format!("trigger \"{}\" on {} needs other shards, {problem}", firing.trigger.name, firing.table),
        "Write the table with a plain INSERT, UPDATE or DELETE of one row, or make it an AFTER trigger.",
    )
}
