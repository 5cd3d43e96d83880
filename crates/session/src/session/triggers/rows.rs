//! Runs the `BEFORE` and `INSTEAD OF` triggers of the rows that a write proposes.
//!
//! An insert then stores the rows that come out. An update or a delete runs as the client wrote it, on rows that are
//! locked by now, and each shard looks up what has become of a row.

use std::collections::BTreeMap;

use super::refusal;
use crate::portal::{BoundStatement, PlanRun};
use crate::prepared::{Naming, Prepared};
use crate::session::Session;
use shardwire_base::error::{Error, Result};
use shardwire_catalog::{Timing, WriteCommand};
use shardwire_engine::routine::{record_fields, record_literal};
use shardwire_engine::triggers::{Firing, Results};
use shardwire_planner::triggers::{Proposal, ProposedRow, Target};
use shardwire_sql::lexer::OwnedStatement;

/// What the triggers have made of a row.
enum Outcome {
    NoneFired,
    Skipped,
    Row(String),
}

impl Session {
    /// Runs the triggers in place of a write to a view. Returns the tag, or else leaves the returned rows in `run`.
    pub(super) async fn run_instead(
        &mut self,
        proposal: &Proposal<'_>,
        run: &mut Box<PlanRun>,
    ) -> Result<Option<String>> {
        let mut returned = Vec::new();
        for row in self.proposed_rows(proposal, run).await? {
            let given = row.new.as_ref().or(row.old.as_ref()).map(|fields| literal(fields));
            match self.fire_for_row(&proposal.target, &row, false).await? {
                Outcome::NoneFired => returned.extend(given),
                Outcome::Skipped => {}
                Outcome::Row(row) => returned.push(row),
            }
        }
        let Some(sql) = proposal.returning(&returned) else {
            run.skip();
            return Ok(Some(format!("{} {}", proposal.verb(), returned.len())));
        };
        *run = self.run_in_place_of(run, &sql).await?;
        run.verb = proposal.verb();
        Ok(None)
    }

    /// Runs the `BEFORE` triggers, and readies `run` and the shards. Returns how many old rows have a result.
    pub(super) async fn decide_rows(
        &mut self,
        proposal: &Proposal<'_>,
        run: &mut Box<PlanRun>,
        results: &mut Results,
    ) -> Result<usize> {
        let Target { table, command, .. } = proposal.target;
        let (mut inserted, mut changed, mut has_kept) = (Vec::new(), BTreeMap::new(), false);
        for row in self.proposed_rows(proposal, run).await? {
            if proposal.may_repeat_rows() && row.identity.as_ref().is_some_and(|old| changed.contains_key(old)) {
                continue;
            }
            let result = match self.fire_for_row(&proposal.target, &row, has_kept).await? {
                Outcome::NoneFired => {
                    has_kept = true;
                    inserted.extend(row.new.filter(|_| command == WriteCommand::Insert));
                    continue;
                }
                Outcome::Skipped => None,
                Outcome::Row(text) => Some(text),
            };
            has_kept |= result.is_some();
            let fields = result.as_deref().map(record_fields);
            let Some(old) = row.identity else {
                inserted.extend(fields);
                continue;
            };
            let key = table.key().and_then(|(_, key)| table.column_position(&key.name));
            if key.zip(fields.zip(row.new)).is_some_and(|(at, (stored, new))| stored.get(at) != new.get(at)) {
                let message = format!("a BEFORE UPDATE trigger on {table} changed the shard key");
                return Err(Error::refused(message, "Assign the key in the statement itself."));
            }
            if changed.insert(old, result.clone()).is_some_and(|other| other != result) {
                let message = format!("the BEFORE triggers on {table} treat two equal rows differently");
                return Err(Error::refused(message, "Give the table a primary key."));
            }
        }
        if command == WriteCommand::Insert {
            *run = self.run_in_place_of(run, &proposal.insert(&inserted)).await?;
        }
        let mut shards = run.with_arguments(|plan, arguments| plan.shards(arguments, &self.txn.topology().map));
        if command != WriteCommand::Insert || shards.is_empty() {
            shards.extend(self.txn.participants().iter().map(|it| it.shard()));
        }
        // The shards pass over a row that has no result, even if its trigger has changed it in the meantime.
        changed.retain(|_, new| new.is_some());
        let rows = changed.iter().map(|(old, new)| (old.as_str(), new.as_deref()));
        self.socket.unless_gone(results.give_rows((table, command), rows, &shards, &mut self.txn)).await?;
        Ok(changed.len())
    }

    async fn proposed_rows(&mut self, proposal: &Proposal<'_>, run: &PlanRun) -> Result<Vec<ProposedRow>> {
        let mut width = 0;
        if let Some(source) = proposal.source_to_describe() {
            let description = self.socket.unless_gone(self.txn.describe(&source, run.parameter_types())).await?;
            width = description.columns.as_ref().map_or(0, |columns| columns.len());
        }
        let query = bound_like(run, &proposal.query(width))?;
        let rows = self.run_bound(query).await.map_err(|error| error.without_field(b'P'))?.rows;
        Ok(rows.into_iter().map(|values| proposal.read(values)).collect())
    }

    /// `follows_write` says that Postgres would have written an earlier row of the statement by now.
    async fn fire_for_row(&mut self, target: &Target<'_>, row: &ProposedRow, follows_write: bool) -> Result<Outcome> {
        let catalog = self.txn.catalog().clone();
        let [old, mut new] = [&row.old, &row.new].map(|fields| fields.as_deref().map(literal));
        let mut outcome = Outcome::NoneFired;
        for trigger in
            self.triggers_of(&catalog, target).filter(|it| it.is_for_each_row() && it.timing() != Timing::After)
        {
            let firing =
                Firing { old: old.clone(), new: new.clone(), ..Firing::new(target.table, trigger, target.command) };
            if !self.is_due(&firing).await? {
                continue;
            } else if follows_write && catalog.trigger_uses(trigger, target.table) {
                return Err(refusal(
                    &firing,
                    "and may use its own table, where it would not see the statement's earlier rows",
                ));
            }
            let Some(returned) = self.fire(firing).await? else { return Ok(Outcome::Skipped) };
            new = new.map(|_| returned);
            outcome = new.clone().or_else(|| old.clone()).map_or(Outcome::Skipped, Outcome::Row);
        }
        Ok(outcome)
    }

    /// Plans another statement, with the parameters and the result formats of this one.
    async fn run_in_place_of(&mut self, run: &PlanRun, sql: &str) -> Result<Box<PlanRun>> {
        let bound = BoundStatement { formats: run.bound.formats.clone(), ..bound_like(run, sql)? };
        let route = self.route(&bound.prepared.statement(), bound.prepared.types()).await?;
        self.plan_run(bound, route).await
    }
}

fn literal(fields: &[Option<String>]) -> String {
    record_literal(fields.iter().map(Option::as_deref))
}

fn bound_like(run: &PlanRun, sql: &str) -> Result<BoundStatement> {
    let prepared = Prepared::new(OwnedStatement::new(sql)?, run.parameter_types().to_vec(), Naming::Unnamed);
    Ok(BoundStatement { prepared, parameters: run.bound.parameters.clone(), formats: Default::default() })
}
