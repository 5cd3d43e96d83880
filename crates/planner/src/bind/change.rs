//! Binds `INSERT`, `UPDATE`, `DELETE` and `MERGE`. Every key that one stores confines it, as a table does.

use std::ops::Range;

use super::expr::expands;
use super::from::Rows;
use super::graph::{Bound, Var};
use super::notes::{Fields, QueryNote};
use super::scope::{Namespace, Visible};
use super::spread::{KeyColumn, Product, Spread};
use super::{Access, Binder, Scan};
use crate::footprint::Purpose;
use crate::key_column::KeyLength;
use crate::write_target::{Storage, catalog_write_refusal, recall_refusal};
use shardwire_base::error::Error;
use shardwire_base::placement::{ColoId, Distribution, KeyType};
use shardwire_catalog::{Generated, PolicyCommand, Relation, RelationKind, WriteCommand};
use shardwire_sql::parse::*;

/// Keeps planning linear. With more tables, the router checks each key that a write stores.
pub(super) const MOST_COMPARED_TABLES: usize = 256;

/// The table or view that is written.
struct Target<'a> {
    at: usize,
    relation: Option<&'a Relation>,
    storage: Option<Storage<'a>>,
    /// `None` also for a view that hides the key of its table.
    key: Option<TargetKey<'a>>,
    vars: Range<Var>,
    /// `OVERRIDING USER VALUE`.
    ignores_given_identity: bool,
}

#[derive(Clone, Copy)]
struct TargetKey<'a> {
    /// The sharded table, which is not the target if that is a view.
    table: &'a Relation,
    colo: ColoId,
    key_type: KeyType,
    /// Among the target's columns.
    position: usize,
    name: &'a str,
    var: Var,
}

impl<'a> Binder<'a, '_> {
    pub fn change(&mut self, change: &Change, span: Span) -> QueryNote {
        self.found.access = Access::Write;
        self.found.findings.changes_rows = true;
        self.notes.unrepeatable.push(span.start);
        let (start, first_scan) = (self.found.graph.next(), self.found.scans.len());
        let filtered_as = match change.action {
            Action::Update { .. } => Some(PolicyCommand::Update),
            Action::Delete { .. } => Some(PolicyCommand::Delete),
            Action::Insert { .. } | Action::Merge { .. } => None,
        };
        let (rows, target) = self.under_command(filtered_as, |binder| binder.target(change));
        self.found.findings.uses_cursor |= change.clauses.cursor.is_some();
        let spread = match &change.action {
            Action::Insert { columns, source, upsert } => {
                // The rows that an insert may conflict with have its own keys.
                self.found.scans.truncate(first_scan);
                let is_local = self.insert(&target, columns, source.as_ref());
                let spread = if is_local { rows.product.spread(target.vars.clone()) } else { Spread::Apart };
                self.level.namespaces.push(rows.namespace);
                upsert.iter().for_each(|upsert| self.upsert(&target, upsert));
                spread
            }
            Action::Update { set, from, filter } => {
                let spread = self.rows(start, Some(rows), from, filter.as_ref());
                self.assign(&target, set, &spread);
                spread
            }
            Action::Delete { using, filter } => {
                self.fire(&target, WriteCommand::Delete);
                self.rows(start, Some(rows), using, filter.as_ref())
            }
            Action::Merge { source, on, arms } => self.merge(&target, rows, source, on, arms),
        };
        self.see_new_values(&target, &change.action);
        let outputs = self.items(&change.returning);
        let spread = spread.with(std::mem::take(&mut self.level.demands), start..self.found.graph.next());
        let spread = if target.sharded_table().is_some() { spread.renamed(outputs.copies()) } else { Spread::Apart };
        QueryNote::new(self.depth(), outputs.fields, spread)
    }

    /// `RETURNING` shows the rows as they become, of which nothing is known but a key that stays.
    fn see_new_values(&mut self, target: &Target, action: &Action) {
        let stays = !self.found.findings.moves_key && !matches!(action, Action::Merge { .. });
        let kept = target.key.map(|key| key.var).filter(|_| stays);
        let mut namespaces = std::mem::take(&mut self.level.namespaces);
        for Namespace { relations, fields } in &mut namespaces {
            let lists = relations.iter_mut().map(|relation| &mut relation.fields).chain([fields]);
            for field in lists.flat_map(|fields| &mut fields.list) {
                if target.vars.contains(&field.var) && Some(field.var) != kept {
                    field.var = self.untyped();
                }
            }
        }
        self.level.namespaces = namespaces;
    }

    fn target(&mut self, change: &Change) -> (Rows, Target<'a>) {
        let start = self.found.graph.next();
        let (rows, relation) = self.stored(&change.target);
        let mut target = Target {
            at: change.target.name_span.start,
            relation,
            storage: relation.and_then(|relation| Storage::of(relation, self.context.catalog)),
            key: None,
            vars: start..self.found.graph.next(),
            ignores_given_identity: change.clauses.ignores_given_identity,
        };
        let Some(relation) = relation else { return (rows, target) };
        if let Some(refusal) = catalog_write_refusal(relation) {
            self.refuse(refusal);
        }
        let (spread, reads) = (rows.product.spread(target.vars.clone()), relation.on_read.reach.touches());
        let is_safe = match target.storage.as_ref().map(|storage| (storage, storage.table.distribution)) {
            Some((storage, Distribution::Sharded { colo, column })) => {
                let (table, shown) = (storage.table, storage.shown(column).collect::<Vec<_>>());
                target.key = shown.first().and_then(|&position| {
                    let (var, name) = (rows.namespace.fields.at(position)?, &*relation.columns.get(position)?.name);
                    Some(TargetKey { table, colo, key_type: table.key_type?, position, name, var })
                });
                let is_merge = matches!(change.action, Action::Merge { .. });
                spread.is_split() && (shown.len() == 1 || shown.is_empty() && !is_merge)
            }
            Some((_, distribution)) => {
                self.found.findings.writes_reference |= distribution == Distribution::Reference;
                !reads.sharded
            }
            None => !reads.sharded && !reads.reference,
        };
        if !is_safe && matches!(relation.kind, RelationKind::View { .. }) {
            self.refuse(Error::refused(
                format!("cannot tell which shards a write to view \"{}\" belongs on", relation.name),
                "Write to its table, or to a view without triggers or rules that each shard can compute by itself.",
            ));
        }
        (rows, target)
    }

    /// Triggers see their own shard, so only their effects on the session count here.
    fn fire(&mut self, target: &Target, command: WriteCommand) {
        for relation in target.relation.into_iter().chain(target.storage.as_ref().map(|storage| storage.table)) {
            self.found.effects.merge(&relation.on_write(command).effects);
            if let Some(fault) = relation.write_fault(command) {
                self.refuse(fault.clone());
            }
        }
    }

    /// Takes account of the defaults of the target's columns for which `is_defaulted` holds. An insert also fills the
    /// columns that a view hides.
    fn defaults(&mut self, target: &Target, command: WriteCommand, is_defaulted: impl Fn(usize, &str) -> bool) {
        let Some(relation) = target.relation else { return };
        let is_shown_defaulted = |at: usize| relation.columns.get(at).is_some_and(|it| is_defaulted(at, &it.name));
        let storage = target.storage.as_ref().filter(|_| command == WriteCommand::Insert);
        let (table, columns) = storage.map_or_else(
            || (relation, relation.columns.iter().collect()),
            |storage| (storage.table, storage.defaults.clone()),
        );
        let is_filled = |at: usize| match storage {
            Some(storage) => storage.shown(at).all(is_shown_defaulted),
            None => is_shown_defaulted(at),
        };
        if let Some(refusal) = recall_refusal(table, |at, _| is_filled(at)) {
            self.refuse(refusal);
        }
        for (_, column) in columns.iter().enumerate().filter(|(at, _)| is_filled(*at)) {
            self.run(&column.default_behavior, target.at, || format!("the default of column \"{}\"", column.name));
        }
    }

    /// Notes that rows get keys within this bound; any keys without one.
    fn store(&mut self, target: &Target<'a>, bound: Option<Bound>) {
        let Some(key) = target.key else {
            // A view hides the key, which then gets its default.
            if let Some(table) = target.sharded_table() {
                let key = self.keyed(table.key_type);
                self.found.scans.push(Scan { at: target.at, relation: table, key, purpose: Purpose::Store });
            }
            return;
        };
        let column = key.table.key().map(|(_, column)| column);
        let may_be_null = self.found.findings.makes_nulls && column.is_none_or(|column| !column.not_null);
        // `OVERRIDING USER VALUE` would store another key than the one that is given.
        let is_identity = target.ignores_given_identity && column.is_some_and(|it| it.generated != Generated::Never);
        let stored = self.keyed(Some(key.key_type));
        match bound {
            _ if is_identity => {}
            Some(bound) if !may_be_null || matches!(bound, Bound::Keys(_)) => self.found.graph.bound(stored, bound),
            _ => {}
        }
        self.found.scans.push(Scan { at: target.at, relation: key.table, key: stored, purpose: Purpose::Store });
    }

    /// The bound of a stored value. A scalar subquery gives none, as it is NULL when it finds no row.
    fn stored_bound(&self, value: &Expr, key: TargetKey) -> Option<Bound> {
        self.bound(value, key.key_type).filter(|_| !matches!(value.kind, ExprKind::Subquery(..)))
    }

    /// Returns whether each row is made on the shard that it belongs on.
    fn insert(&mut self, target: &Target<'a>, columns: &[String], source: Option<&Query>) -> bool {
        let note = source.map(|source| self.query(source));
        let rows = match source.map(|source| &source.body) {
            Some(Body::Values(rows)) => &rows[..],
            _ => &[],
        };
        let width = note.as_ref().map_or(0, |note| note.fields.list.len());
        self.insert_defaults(target, columns, width, rows);
        let Some(key) = target.key else {
            self.store(target, None);
            return false;
        };
        let position = key.position_in(columns);
        let column = position.and_then(|position| note.as_ref()?.fields.at(position));
        let bound = position.zip(column).and_then(|(position, column)| {
            let given = |row: &Vec<Expr>| self.stored_bound(row.get(position)?, key);
            match &source?.body {
                Body::Values(_) => rows.iter().map(given).collect::<Option<_>>().map(Bound::any_of),
                // An untyped constant takes the type of the column that it goes to.
                Body::Select(select) if !select.items.iter().any(|item| expands(&item.expr)) => {
                    self.stored_bound(&select.items.get(position)?.expr, key)
                }
                _ => self.found.graph.are_comparable(column, key.var).then_some(Bound::Var(column)),
            }
        });
        let takes_default = position.is_none() && target.relation.is_some_and(|own| own.oid == key.table.oid);
        let bound = if takes_default { self.default_bound(key.table) } else { bound };
        if let Some(bound) = &bound {
            self.found.graph.bound(key.var, bound.clone());
        }
        self.store(target, bound);
        note.zip(column).is_some_and(|(note, column)| self.is_own_key(key, &note.spread, Some(column)))
    }

    fn insert_defaults(&mut self, target: &Target, columns: &[String], width: usize, rows: &[Vec<Expr>]) {
        self.fire(target, WriteCommand::Insert);
        self.defaults(target, WriteCommand::Insert, |at, name| {
            let given = if columns.is_empty() { Some(at) } else { columns.iter().position(|column| column == name) };
            let is_default =
                |at, row: &Vec<Expr>| row.get(at).is_some_and(|e: &Expr| matches!(e.kind, ExprKind::Default));
            given.is_none_or(|at| at >= width || rows.iter().any(|row| is_default(at, row)))
        });
    }

    /// Whether a column holds keys that belong on the shard where its rows are.
    fn is_own_key(&self, key: TargetKey, spread: &Spread, column: Option<Var>) -> bool {
        let found = column.and_then(|column| spread.key(column));
        found.is_some_and(|found| {
            found.colo == key.colo && found.is_never_null && self.found.graph.are_comparable(found.var, key.var)
        }) && self.holds_keys_unchanged(key)
    }

    /// Whether the target's key column has room for the keys of every table of its colo that was bound so far.
    fn holds_keys_unchanged(&self, key: TargetKey) -> bool {
        let Some((_, own)) = key.table.key() else { return false };
        let (catalog, scans) = (self.context.catalog, &self.found.scans);
        let room = KeyLength::of(own, catalog);
        let fits = |(colo, other)| colo != key.colo || room.holds(KeyLength::of(other, catalog));
        room == KeyLength::Unlimited
            || scans.len() <= MOST_COMPARED_TABLES && scans.iter().filter_map(|scan| scan.relation.key()).all(fits)
    }

    fn upsert(&mut self, target: &Target<'a>, upsert: &Upsert) {
        let fields =
            target.relation.map_or_else(|| Fields { list: vec![], is_open: true }, |table| self.fields_of(table));
        let proposed = target.key.and_then(|key| fields.at(key.position));
        let relations = vec![Visible { schema: None, name: "excluded".into(), fields }];
        self.level.namespaces.push(Namespace { relations, fields: Fields::default() });
        let mut product = Product::default();
        if let Some((key, proposed)) = target.key.zip(proposed) {
            // The row that conflicts is on the shard of the proposed one, and has its key if the index holds that.
            self.found.graph.link(proposed, key.var);
            let own = KeyColumn { var: key.var, colo: key.colo, is_never_null: true };
            product = Product { parts: vec![Spread::Split(vec![own])], equalities: vec![(key.var, proposed)] };
        }
        self.assign(target, &upsert.set, &product.spread(Var(0)..self.found.graph.next()));
        self.exprs(&upsert.filter);
        self.level.namespaces.pop();
    }

    fn assign(&mut self, target: &Target<'a>, set: &[Assignment], rows: &Spread) {
        let changed_keys = self.found.effects.changes_keys;
        self.fire(target, WriteCommand::Update);
        let assigned = || set.iter().flat_map(|assignment| &assignment.columns);
        let assigns_key = target.key.is_some_and(|key| assigned().any(|column| column == key.name));
        if !assigns_key && target.relation.is_some_and(|table| self.context.catalog.spares_keys(table, assigned())) {
            self.found.effects.changes_keys = changed_keys;
        }
        for Assignment { columns, value } in set {
            self.expr(value);
            if matches!(value.kind, ExprKind::Default) {
                self.defaults(target, WriteCommand::Update, |_, name| columns.iter().any(|column| column == name));
            }
            let Some(key) = target.key.filter(|key| columns.iter().any(|column| column == key.name)) else { continue };
            if self.var(value) != Some(key.var) && !self.is_own_key(key, rows, self.var(value)) {
                self.found.findings.moves_key = true;
                self.store(target, self.stored_bound(value, key).filter(|_| columns.len() == 1));
            }
        }
    }

    fn merge(&mut self, target: &Target<'a>, rows: Rows, source: &From, on: &Expr, arms: &[MergeArm]) -> Spread {
        let source = self.from(source);
        let (own, source_vars) = (target.vars.start..self.found.graph.next(), target.vars.end..self.found.graph.next());
        self.level.namespaces.extend([rows.namespace, source.namespace]);
        let keeps_target = arms.iter().any(|arm| arm.by_source);
        let filtered = if keeps_target { own.end..own.end } else { target.vars.clone() };
        let mut condition = self.condition(on, filtered, &[]);
        let sources = source.product.spread(source_vars);
        let inserts = arms.iter().any(|arm| matches!(arm.action, MergeAction::Insert { .. }));
        let targets = rows.product.spread(target.vars.clone());
        let parts = vec![targets.clone(), if keeps_target { Spread::Apart } else { sources.clone() }];
        let matched = Product { parts, equalities: condition.equalities.clone() }.spread(own.clone());
        let mut spread = if sources.is_split() {
            targets.full_join(sources.clone(), condition, own)
        } else if inserts {
            Spread::Apart
        } else {
            condition.parts.push(sources.clone());
            targets.with(condition.parts, own)
        };
        for arm in arms {
            // Rows without a match see only the source, so its names win there.
            let hidden = usize::from(matches!(arm.action, MergeAction::Insert { .. }));
            self.seeing_from(hidden, |binder| binder.exprs(&arm.condition));
            match &arm.action {
                MergeAction::Insert { columns, values } => {
                    self.seeing_from(hidden, |binder| binder.exprs(values));
                    self.insert_defaults(target, columns, values.len(), std::slice::from_ref(values));
                    let Some(key) = target.key else { continue };
                    let value =
                        key.position_in(columns).and_then(|at| values.get(at)).filter(|_| !values.iter().any(expands));
                    self.store(target, value.and_then(|value| self.stored_bound(value, key)));
                    if !self.is_own_key(key, &sources, value.and_then(|value| self.var(value))) {
                        spread = Spread::Apart;
                    }
                }
                MergeAction::Update(set) => self.assign(target, set, &matched),
                MergeAction::Delete => self.fire(target, WriteCommand::Delete),
                MergeAction::Nothing => {}
            }
        }
        spread
    }
}

impl<'a> Target<'a> {
    fn sharded_table(&self) -> Option<&'a Relation> {
        self.storage.as_ref().map(|storage| storage.table).filter(|table| table.key().is_some())
    }
}

impl TargetKey<'_> {
    /// Where the key is among the values for these columns.
    fn position_in(self, columns: &[String]) -> Option<usize> {
        if columns.is_empty() { Some(self.position) } else { columns.iter().position(|column| column == self.name) }
    }
}
