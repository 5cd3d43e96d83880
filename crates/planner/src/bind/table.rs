//! Binds the name of a table, a view or a CTE. A view is routed as its definition is.

use super::from::Rows;
use super::graph::{Typing, Var};
use super::notes::{BoundView, Field, Fields, TableNote};
use super::scope::Namespace;
use super::spread::{KeyColumn, Product, Spread};
use super::{Binder, Literals, MOST_COLUMNS, Scan};
use crate::Context;
use crate::footprint::Purpose;
use shardwire_base::error::Error;
use shardwire_base::placement::{Distribution, KeyType};
use shardwire_catalog::{Relation, RelationKind, TableColumn, Volatility};
use shardwire_sql::lexer::OwnedStatement;
use shardwire_sql::parse::{self, Table};

const DEEPEST_VIEW: usize = 24;
/// Bounds the stack that it takes to bind views within views, each of which may be as tall as a statement.
const TALLEST_VIEWS: usize = 500;

impl<'a> Binder<'a, '_> {
    pub fn table(&mut self, table: &Table) -> Rows {
        match self.cte(table) {
            Some((fields, spread)) => Rows::single(namespace(table, None, fields), spread),
            None => self.stored(table).0,
        }
    }

    /// Binds a name that cannot be a CTE's.
    pub fn stored(&mut self, table: &Table) -> (Rows, Option<&'a Relation>) {
        let at = table.name_span.start;
        let is_locked = std::mem::take(&mut self.level.locked.next);
        self.exprs(&table.sample);
        let found =
            self.context.catalog.relation(table.name.schema.as_deref(), &table.name.name, self.context.search_path);
        let Some(relation) = found.filter(|_| !self.is_spent()) else {
            self.found.findings.unknown_names = true;
            self.found.home.push(self.site(at));
            let fields = Fields { list: Vec::new(), is_open: true };
            return (Rows::single(namespace(table, table.name.schema.clone(), fields), Spread::Apart), None);
        };
        let first = self.found.graph.next();
        let fields = self.fields_of(relation);
        let vars = first..self.found.graph.next();
        let secured_before = self.found.secured_tables;
        self.found.secured_tables += usize::from(relation.has_row_security);
        let (first_scan, mut view) = (self.found.scans.len(), None);
        let mut spread = self.relation_spread(relation, &fields, at, is_locked, &mut view);
        if !table.sample.is_empty() {
            self.notes.unrepeatable.push(at);
            spread = if spread.is_split() { spread } else { Spread::Apart };
        }
        let (level, has_row_security) = (self.depth(), self.found.secured_tables > secured_before);
        let note = TableNote {
            relation,
            vars,
            spread: spread.clone(),
            filters: Vec::new(),
            implied_filters: Vec::new(),
            level,
            has_row_security,
            scans: self.found.scans[first_scan..].iter().map(|scan| (scan.relation, scan.key)).collect(),
            view,
        };
        self.notes.tables.insert(at, note);
        let namespace = namespace(table, Some(relation.schema.clone()), fields);
        (Rows { namespace, product: Product::of(spread), tables: vec![at] }, Some(relation))
    }

    pub fn fields_of(&mut self, relation: &Relation) -> Fields {
        self.spend(relation.columns.len() + 1);
        let field = |column: &TableColumn| {
            let typing = self.typing(column);
            Field { name: Some(column.name.clone()), var: self.found.graph.add(typing) }
        };
        Fields { list: relation.columns.iter().map(field).collect(), is_open: false }
    }

    fn typing(&self, column: &TableColumn) -> Typing {
        let catalog = self.context.catalog;
        let is_exact = |oid| catalog.collation(oid).is_some_and(|collation| collation.is_deterministic);
        let key_type = KeyType::from_oid(catalog.base_type(column.type_oid));
        let key_type = key_type.filter(|_| column.collation.is_none_or(is_exact));
        Typing { key_type, oid: column.type_oid, collation: column.collation }
    }

    fn relation_spread(
        &mut self,
        relation: &'a Relation,
        fields: &Fields,
        at: usize,
        is_locked: bool,
        bound: &mut Option<Box<BoundView<'a>>>,
    ) -> Spread {
        if let Some(fault) = &relation.fault {
            self.refuse(fault.clone());
        }
        let (name, reach) = (&relation.name, relation.on_read.reach);
        self.found.effects.temporary |= relation.is_temporary();
        if let RelationKind::View { definition, .. } = &relation.kind {
            self.found.findings.uses_view |= !relation.is_temporary();
            if relation.on_read.volatility == Volatility::Volatile {
                self.notes.unrepeatable.push(at);
            }
            // Only the home shard has a temporary view, so other shards can be given only its definition.
            self.found.home.extend(relation.is_temporary().then_some(self.site(at)));
            if reach.touches().sharded {
                let Some((spread, view)) = self.view(relation, definition, fields, at, is_locked) else {
                    return Spread::Apart;
                };
                *bound = Some(Box::new(view));
                return if relation.is_temporary() { Spread::Apart } else { spread };
            }
        }
        let demands = self.level.demands.len();
        match self.context.catalog.policy_plan(relation.oid) {
            // Each shard has the rows that the policies need, or is given them.
            Some(plan) if plan.is_installed() => self.found.effects.merge(&relation.on_read.effects),
            Some(_) => self.refuse(relation.policies_not_ready()),
            None => {
                self.run(&relation.on_read, at, || format!("a row security policy or the definition of \"{name}\""))
            }
        }
        let needs_home = self.level.demands.drain(demands..).count() > 0 || relation.is_temporary();
        match relation.distribution {
            Distribution::Sharded { colo, column } => {
                if needs_home {
                    self.refuse(Error::refused(
                        format!("a row security policy of sharded table \"{name}\" uses an unsharded table or an advisory lock"),
                        "List that table in reference_tables, so that every shard has its rows; take the lock beforehand.",
                    ));
                }
                let Some(key) = fields.at(column) else { return Spread::Apart };
                self.found.scans.push(Scan { at: self.site(at), relation, key, purpose: Purpose::Find });
                self.apply_policies(relation, key);
                Spread::Split(vec![KeyColumn { var: key, colo, is_never_null: true }])
            }
            // Two transactions must lock the same copy of a reference table, which is the home shard's.
            Distribution::Reference if !needs_home && !is_locked => Spread::ANYWHERE,
            _ if !needs_home
                && !is_locked
                && reach.reads.reference
                && matches!(relation.kind, RelationKind::View { .. }) =>
            {
                Spread::ANYWHERE
            }
            _ => {
                self.found.home.push(self.site(at));
                Spread::Apart
            }
        }
    }

    fn view(
        &mut self,
        relation: &'a Relation,
        definition: &str,
        fields: &Fields,
        at: usize,
        is_locked: bool,
    ) -> Option<(Spread, BoundView<'a>)> {
        let depth = self.view.map_or(0, |(_, depth)| depth) + self.depth() + 1;
        if depth > DEEPEST_VIEW || self.found.view_height > TALLEST_VIEWS {
            self.spend(MOST_COLUMNS);
            return None;
        }
        let owned = OwnedStatement::new(definition).ok();
        let statement = owned.as_ref().map(OwnedStatement::statement);
        let Some((statement, (query, height))) =
            statement.and_then(|statement| Some((statement, parse::parse_with_height(&statement).ok()?)))
        else {
            self.refuse(Error::refused(
                format!("view \"{}\" uses a sharded table with syntax that the router does not know", relation.name),
                "Query its tables directly.",
            ));
            return None;
        };
        self.spend(statement.tokens.len());
        self.found.view_height += height;
        let view = Some((self.site(at), depth));
        let context = Context { search_path: &[], ..self.context };
        let outer = self.enter_view(Some(relation));
        let mut binder = Binder { view, ..Binder::new(context, &statement, Literals::ByValue, self.found) };
        binder.level.locked.next = is_locked;
        let note = binder.input(&query, self.level.input_order);
        let mut notes = binder.notes;
        notes.sort();
        self.enter_view(outer);
        self.found.view_height -= height;
        let pairs: Vec<(Var, Var)> = note.fields.vars().zip(fields.vars()).filter(|_| !note.fields.is_open).collect();
        for &(inner, outer) in &pairs {
            self.found.graph.link(inner, outer);
            self.found.graph.link(outer, inner);
        }
        Some((note.spread.renamed(pairs.into_iter()), BoundView { text: owned?, query, notes }))
    }
}

fn namespace(table: &Table, schema: Option<String>, mut fields: Fields) -> Namespace {
    match &table.alias {
        Some(alias) => {
            fields.rename(&alias.columns);
            Namespace::single(None, alias.name.clone(), fields)
        }
        None => Namespace::single(schema, Some(table.name.name.clone()), fields),
    }
}
