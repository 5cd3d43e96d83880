//! Proves that `INSERT`, `UPDATE`, `DELETE` and `MERGE` read and store only rows whose keys belong to this shard.

use super::queries::{Proof, Prover, QueryOutput};
use super::scope::{FromItem, Part, Value};
use super::sources::Constraints;
use super::{Firing, Unproved};
use crate::Relation;
use shardwire_sql::parse::{Action, Assignment, Change, Expr, From, MergeAction, MergeArm};

impl Prover<'_, '_> {
    pub fn change(&mut self, change: &Change) -> Proof<QueryOutput> {
        let tables = self.candidates(&change.target);
        for table in &tables {
            let has_default = table.columns.iter().any(|column| column.default_behavior.reach.touches().sharded);
            if has_default || table.on_read.reach.touches().sharded {
                return Err(Unproved::Unreadable(format!("the definition, a policy or a default of {table}")));
            }
        }
        let mut target = self.relation(&change.target, self.firing.is_some_and(Firing::is_on_every_shard))?;
        let alias = change.target.alias.as_ref();
        let part = match &change.action {
            Action::Insert { columns, source, upsert } => {
                let given = source.as_ref().map_or(Ok(QueryOutput::unknown()), |query| self.query(query))?.source;
                self.check_stored(&tables, columns, &given)?;
                let overrides =
                    |at| self.scope.code.is_word(at, "overriding") && self.scope.code.is_word(at + 1, "user");
                if (0..self.scope.code.tokens.len()).any(overrides) {
                    self.check_stored(&tables, columns, &FromItem::default())?;
                }
                let (catalog, code) = (self.scope.catalog, &self.scope.code);
                if let Some(table) = tables.iter().find(|table| catalog.may_conflict_elsewhere(table, code, change)) {
                    return Err(Unproved::Untied(table.name.clone()));
                }
                // A conflicting row has the same shard key as the new row.
                let tie = given.part.as_ref().map_or(super::Tie::Row, |_| self.driver());
                for key in target.part.take().into_iter().flat_map(|part| part.keys) {
                    target.fields.get_mut(key).into_iter().for_each(|key| key.tie = Some(tie));
                }
                self.add_source(target.clone(), alias);
                if let Some(upsert) = upsert {
                    self.add_source(FromItem { name: Some("excluded".into()), ..target }, None);
                    self.assignments(&tables, &upsert.set)?;
                    upsert.filter.iter().try_for_each(|filter| self.expr(filter))?;
                    self.sources().pop();
                }
                given.part
            }
            Action::Update { set, from, filter } => {
                self.add_source(target, alias);
                let part = self.find(from, filter.as_ref())?;
                self.assignments(&tables, set)?;
                part
            }
            Action::Delete { using, filter } => {
                self.add_source(target, alias);
                self.find(using, filter.as_ref())?
            }
            Action::Merge { source, on, arms } => {
                self.add_source(FromItem { is_nullable: true, ..target }, alias);
                self.merge(&tables, source, on, arms)?
            }
        };
        self.check_shared(part.as_ref())?;
        if let Some(part) = part.as_ref().filter(|_| tables.iter().all(|table| table.key().is_none())) {
            return Err(part.unproved());
        }
        // `RETURNING` shows the stored row, in which `SET` or a trigger may have changed any column but the key.
        let is_key = |name: &String| tables.iter().all(|table| table.key().is_some_and(|(_, key)| key.name == *name));
        for field in self.sources().first_mut().into_iter().flat_map(|target| &mut target.fields) {
            field.tie = field.tie.filter(|_| field.name.as_ref().is_some_and(is_key));
        }
        self.items(&change.returning, part)
    }

    fn find(&mut self, others: &[From], filter: Option<&Expr>) -> Proof<Option<Part>> {
        let mut constraints = Constraints::default();
        others.iter().try_for_each(|from| self.add_from(from, &mut constraints))?;
        constraints.filter(filter);
        self.tie(&constraints)
    }

    /// The target is joined to the source as the right side of a left join is.
    fn merge(&mut self, tables: &[&Relation], source: &From, on: &Expr, arms: &[MergeArm]) -> Proof<Option<Part>> {
        let mut constraints = Constraints::default();
        self.add_from(source, &mut constraints)?;
        constraints.restrict(on, 0..usize::from(arms.iter().all(|arm| !arm.by_source)));
        let part = self.tie(&constraints)?;
        for arm in arms {
            // Where no row matched, a name cannot mean the target's column.
            let is_insert = matches!(arm.action, MergeAction::Insert { .. });
            let hidden = self.sources().first_mut().filter(|_| is_insert).map(std::mem::take);
            arm.condition.iter().try_for_each(|condition| self.expr(condition))?;
            match &arm.action {
                MergeAction::Insert { columns, values } => {
                    let mut given = FromItem::default();
                    for value in values {
                        self.expr(value)?;
                        self.append(&mut given, value, None);
                    }
                    self.check_stored(tables, columns, &given)?;
                }
                MergeAction::Update(set) => self.assignments(tables, set)?,
                MergeAction::Delete | MergeAction::Nothing => {}
            }
            self.sources().first_mut().into_iter().zip(hidden).for_each(|(place, target)| *place = target);
        }
        Ok(part)
    }

    fn assignments(&mut self, tables: &[&Relation], set: &[Assignment]) -> Proof<()> {
        for Assignment { columns, value } in set {
            self.expr(value)?;
            let known = if columns.len() == 1 { self.scope.value(value) } else { Value::Unknown };
            for table in tables {
                let sets_key = table.key().is_some_and(|(_, key)| columns.contains(&key.name));
                if sets_key && !matches!(known, Value::Key(key_type, _) if Some(key_type) == table.key_type) {
                    return Err(Unproved::Misplaced(table.name.clone()));
                }
            }
        }
        Ok(())
    }

    /// Checks that new rows get a key of this shard. `columns` is empty if the values are in the table's own order.
    fn check_stored(&mut self, tables: &[&Relation], columns: &[String], given: &FromItem) -> Proof<()> {
        for table in tables {
            let Some((_, key)) = table.key() else { continue };
            let position = match columns {
                [] => table.column_position(&key.name),
                _ => columns.iter().position(|column| *column == key.name),
            };
            let is_placed = position.and_then(|at| Some((at, given.fields.get(at)?))).is_some_and(|(at, field)| {
                let drives = given.part.as_ref().is_some_and(|part| part.keys.contains(&at));
                field.key_type == table.key_type && (field.tie.is_some() || drives)
            });
            if !is_placed {
                return Err(Unproved::Misplaced(table.name.clone()));
            }
            if !key.not_null {
                self.nullable_target = Some(table.name.clone());
            }
        }
        Ok(())
    }
}
