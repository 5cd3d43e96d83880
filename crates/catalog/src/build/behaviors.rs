//! Keeps the call graph of all of a database's code, and records on each function, column and relation what its code
//! may do.

use foldhash::HashMap;

use super::Link;
use crate::adapt;
use crate::changes::in_order;
use crate::code::{DirectEffects, Node, Resolver};
use crate::rows::{self, ForeignKeyAction};
use crate::triggers::TriggerSite;
use crate::uses::Uses;
use crate::{Behavior, Catalog, Effects, Oid, RelationKind, Volatility, WriteCommand};
use shardwire_base::placement::Distribution;

const NEXTVAL: Oid = 1574;

/// Resolves the code of the `unresolved` objects again, and the cascades of the tables in `targets`. Returns the objects
/// whose code may now do something else.
pub fn assign(catalog: &mut Catalog, unresolved: &[Oid], targets: &[Oid]) -> Vec<Oid> {
    let mut changed = Vec::new();
    for oid in in_order([unresolved, targets].concat()) {
        let mut needs = GraphBuilder::nodes_of(catalog, oid);
        // A trigger's proof depends on the columns and the text of all that it reaches, which the graph does not show.
        let counts_as_changed = unresolved.binary_search(&oid).is_ok();
        for node in Node::all_of(oid) {
            if catalog.graph.set(node, needs.remove(&node).unwrap_or_default()) || counts_as_changed {
                changed.push(node);
            }
        }
    }
    let affected = in_order(catalog.graph.solve(changed).into_iter().map(Node::object).collect());
    for describe in [describe_function, describe_operator, describe_relation] {
        affected.iter().for_each(|&oid| describe(catalog, oid));
    }
    affected
}

/// Finds what the nodes of one object do themselves.
struct GraphBuilder<'a> {
    resolver: Resolver<'a>,
    needs: HashMap<Node, DirectEffects>,
}

impl GraphBuilder<'_> {
    fn nodes_of(catalog: &Catalog, oid: Oid) -> HashMap<Node, DirectEffects> {
        let mut builder = GraphBuilder { resolver: Resolver(catalog), needs: HashMap::default() };
        let rows = catalog.rows_of(oid);
        builder.add_functions(rows);
        builder.add_implicit_code(oid, rows);
        builder.add_relation(oid);
        builder.add_definitions(rows);
        builder.add_reactions(rows);
        builder.add_cascades(oid);
        builder.needs
    }

    fn add(&mut self, node: Node, needs: impl Into<DirectEffects>) -> &mut DirectEffects {
        let all = self.needs.entry(node).or_default();
        all.add(needs.into());
        all
    }

    fn add_uses(&mut self, node: Node, uses: &Uses) -> &mut DirectEffects {
        self.add(node, self.resolver.uses(uses))
    }

    fn add_functions(&mut self, rows: &rows::CatalogRows) {
        for row in &rows.functions {
            let declared =
                self.resolver.0.user.functions.by_oid(row.oid).map_or(Volatility::Volatile, |own| own.volatility);
            self.add(Node::Call(row.oid), self.resolver.function(row, declared));
        }
    }

    fn add_implicit_code(&mut self, oid: Oid, rows: &rows::CatalogRows) {
        let mut needs = DirectEffects::default();
        rows.conversions.iter().for_each(|conversion| needs.add(self.resolver.uses(&conversion.uses)));
        rows.views.iter().for_each(|view| needs.add(self.resolver.uses(&view.uses)));
        let functions = (rows.conversions.iter().map(|conversion| conversion.function))
            .chain(rows.operators.iter().map(|operator| operator.function))
            .chain(rows.event_triggers.iter().map(|trigger| trigger.function));
        functions.for_each(|function| self.resolver.call(function, &mut needs));
        self.add(Node::Implicit(oid), needs);
    }

    fn add_relation(&mut self, oid: Oid) {
        if let Some(relation) = self.resolver.0.user.relations.by_oid(oid) {
            let storage = Resolver::storage(relation);
            let is_temporary = relation.is_temporary();
            self.add(Node::Open(oid), DirectEffects::default()).own.colos =
                Vec::from_iter(relation.key().map(|(colo, _)| colo));
            let read = &mut self.add(Node::Read(oid), Node::Open(oid)).own.behavior;
            (read.reach.reads, read.effects.temporary) = (storage, is_temporary);
            for command in WriteCommand::ALL {
                self.add(Node::Write(oid, command), Node::Open(oid));
                let write = &mut self.add(Node::Write(oid, command), Node::Fire(oid, command)).own.behavior;
                (write.reach.writes, write.effects.temporary) = (storage, is_temporary);
            }
            for &child in &relation.children {
                for command in WriteCommand::ALL {
                    self.add(Node::Fire(oid, command), Node::Fire(child, command));
                }
                // A row that moves between partitions is deleted and inserted.
                for command in [WriteCommand::Insert, WriteCommand::Delete] {
                    self.add(Node::Fire(oid, WriteCommand::Update), Node::Fire(child, command));
                }
            }
        }
    }

    fn add_definitions(&mut self, rows: &rows::CatalogRows) {
        let catalog = self.resolver.0;
        for row in &rows.views {
            if catalog.relation_by_oid(row.relation).is_some_and(|own| own.kind == RelationKind::MaterializedView) {
                // Only `REFRESH` writes it, and runs its query.
                self.add_uses(Node::Write(row.relation, WriteCommand::Insert), &row.uses);
                continue;
            }
            self.add_uses(Node::Open(row.relation), &row.uses);
            for (&table, command) in
                row.uses.relations.iter().flat_map(|table| WriteCommand::ALL.map(|command| (table, command)))
            {
                if table != row.relation {
                    self.add(Node::Fire(row.relation, command), Node::Write(table, command));
                }
            }
        }
        for policy in &rows.policies {
            if catalog.relation_by_oid(policy.relation).is_some_and(|table| table.has_row_security) {
                let needs = self.add_uses(Node::Open(policy.relation), &adapt::own_uses(catalog, policy));
                needs.own.behavior.effects.stages_policies |= policy.is_adapted();
            }
        }
        for column in &rows.columns {
            let insert = Node::Write(column.relation, WriteCommand::Insert);
            if let Some(uses) = default_uses(catalog, column) {
                self.add_uses(insert, uses);
            }
            self.add(insert, DirectEffects::default()).own.behavior.effects.merge(&draws(catalog, column));
        }
    }

    fn add_reactions(&mut self, rows: &rows::CatalogRows) {
        for trigger in &rows.triggers {
            for command in WriteCommand::ALL.into_iter().filter(|&command| trigger.fires_on(command)) {
                let resolver = self.resolver;
                let needs = self.add_uses(Node::Fire(trigger.relation, command), &trigger.uses);
                resolver.call(trigger.function, needs);
                needs.own.fires_triggers = true;
                let (effects, site) = (&mut needs.own.behavior.effects, adapt::installed_site(resolver.0, trigger));
                effects.fires_in_router |= site == Some(TriggerSite::Router);
                effects.shares_clock |= site == Some(TriggerSite::EachCopy);
                // Code that writes such a table cannot run on a shard by itself either.
                effects.changes_keys |= site.is_some();
            }
        }
        for trigger in &rows.key_triggers {
            for command in WriteCommand::ALL.into_iter().filter(|&command| trigger.fires_on(command)) {
                let node = Node::Fire(trigger.relation, command);
                self.add(node, DirectEffects::default()).own.behavior.effects.changes_keys = true;
            }
        }
        for rule in &rows.rules {
            self.add_uses(Node::Fire(rule.relation, rule.command()), &rule.uses).own.fires_triggers = true;
        }
        let checks = rows.checks.iter().map(|check| (check.relation, &check.uses));
        let indexes = rows.index_expressions.iter().map(|index| (index.relation, &index.uses));
        let computed = rows.columns.iter().filter(|column| column.is_computed);
        for (relation, uses) in checks.chain(indexes).chain(computed.map(|column| (column.relation, &column.uses))) {
            for command in [WriteCommand::Insert, WriteCommand::Update] {
                self.add_uses(Node::Fire(relation, command), uses);
            }
        }
    }

    fn add_cascades(&mut self, target: Oid) {
        let catalog = self.resolver.0;
        let keys = catalog.links.get(&Link::References(target)).flat_map(|&table| &catalog.rows_of(table).foreign_keys);
        for key in keys.filter(|key| key.target == target) {
            // `TRUNCATE .. CASCADE` of a table of the home shard may reach tables of the others.
            if catalog.relation_by_oid(target).is_some_and(|table| table.distribution == Distribution::Unsharded) {
                self.add(Node::Fire(target, WriteCommand::Truncate), Node::Write(key.relation, WriteCommand::Truncate));
            }
            let on_delete =
                if key.on_delete == ForeignKeyAction::Cascade { WriteCommand::Delete } else { WriteCommand::Update };
            for (action, cause, effect) in [
                (key.on_update, WriteCommand::Update, WriteCommand::Update),
                (key.on_delete, WriteCommand::Delete, on_delete),
            ] {
                if action != ForeignKeyAction::Nothing {
                    self.add(Node::Fire(key.target, cause), Node::Write(key.relation, effect)).own.fires_triggers =
                        true;
                }
            }
        }
    }
}

fn describe_function(catalog: &mut Catalog, oid: Oid) {
    if catalog.function_row(oid).is_some()
        && let Some(function) = catalog.user.functions.by_oid_mut(oid)
    {
        let summary = catalog.graph.total(Node::Call(oid));
        Behavior { reach: function.reach, effects: function.effects, .. } = summary.behavior;
        function.reach.reads.unsharded |= summary.prefers_home;
    }
}

fn describe_operator(catalog: &mut Catalog, oid: Oid) {
    let Some(operator) = catalog.user.operators.by_oid_mut(oid) else { return };
    let function =
        catalog.system.functions.by_oid(operator.function).or(catalog.user.functions.by_oid(operator.function));
    operator.behavior = function.map(|function| function.behavior()).unwrap_or_default();
}

fn default_uses<'a>(catalog: &'a Catalog, column: &'a rows::ColumnRow) -> Option<&'a Uses> {
    let domain = || catalog.rows_of(column.type_oid).types.first().filter(|domain| domain.default.is_some());
    column.default.as_ref().map(|_| &column.uses).or_else(|| Some(&domain()?.uses))
}

fn default_behavior(catalog: &Catalog, column: &rows::ColumnRow) -> Behavior {
    let uses = default_uses(catalog, column);
    let mut behavior = uses.map(|uses| catalog.graph.total(Resolver(catalog).uses(uses)).behavior).unwrap_or_default();
    if !column.identity.is_empty() {
        behavior.volatility = Volatility::Volatile;
    }
    behavior.effects.merge(&draws(catalog, column));
    behavior
}

/// The sequences that a column's identity or default may draw from by itself.
fn draws(catalog: &Catalog, column: &rows::ColumnRow) -> Effects {
    if !column.identity.is_empty() {
        return Effects::advancing(catalog.links.get(&Link::OwnedBy(column.relation)).copied());
    }
    let named = column.default_relations.iter().flatten().copied();
    let calls_nextval = default_uses(catalog, column).is_some_and(|uses| uses.functions.contains(&NEXTVAL));
    if calls_nextval { Effects::advancing(named) } else { Effects::default() }
}

fn describe_relation(catalog: &mut Catalog, oid: Oid) {
    let defaults: Vec<_> = catalog.rows_of(oid).columns.iter().map(|row| default_behavior(catalog, row)).collect();
    let Some(relation) = catalog.user.relations.by_oid_mut(oid) else { return };
    relation.columns.iter_mut().zip(defaults).for_each(|(column, behavior)| column.default_behavior = behavior);
    relation.on_read = catalog.graph.total(Node::Open(oid)).behavior;
    for (command, on_write) in WriteCommand::ALL.into_iter().zip(&mut relation.on_write) {
        let summary = catalog.graph.total(Node::Fire(oid, command));
        (on_write.behavior, on_write.has_triggers) = (summary.behavior, summary.fires_triggers);
    }
}
