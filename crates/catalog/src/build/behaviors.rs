//! Builds the call graph of all of a database's code, and records on each function, column and relation what its code
//! may do.

use foldhash::HashMap;

use crate::code::{CallGraph, CodeBody, DirectEffects, Node, Resolver};
use crate::rows::{self, ForeignKeyAction};
use crate::uses::Uses;
use crate::{Behavior, Catalog, Oid, RelationKind, Volatility, WriteCommand};
use shardwire_base::error::Error;

/// The functions whose text could be read.
pub type Bodies<'a> = HashMap<Oid, (&'a rows::FunctionRow, CodeBody)>;

pub fn assign<'a>(catalog: &mut Catalog, picture: &'a rows::CatalogRows) -> Bodies<'a> {
    let legible = picture.functions.iter().filter(|row| matches!(row.language.as_str(), "sql" | "plpgsql"));
    let bodies =
        legible.map(|row| (row.oid, (row, CodeBody::of_text(row.source.as_deref().unwrap_or_default())))).collect();
    let mut builder = GraphBuilder { resolver: Resolver(catalog), needs: HashMap::default() };
    builder.add_functions(picture, &bodies);
    builder.add_relations();
    builder.add_definitions(picture);
    builder.add_reactions(picture);
    catalog.graph = CallGraph::solve(builder.needs);
    describe_functions(catalog, picture);
    describe_defaults(catalog, picture);
    describe_relations(catalog, picture);
    describe_implicit_code(catalog, picture);
    bodies
}

struct GraphBuilder<'a> {
    resolver: Resolver<'a>,
    needs: HashMap<Node, DirectEffects>,
}

impl GraphBuilder<'_> {
    fn add(&mut self, node: Node, needs: impl Into<DirectEffects>) -> &mut DirectEffects {
        let all = self.needs.entry(node).or_default();
        all.add(needs.into());
        all
    }

    fn add_uses(&mut self, node: Node, uses: &Uses) -> &mut DirectEffects {
        self.add(node, self.resolver.uses(uses))
    }

    fn add_functions(&mut self, picture: &rows::CatalogRows, bodies: &Bodies) {
        for row in &picture.functions {
            let declared =
                self.resolver.0.user.functions.by_oid(row.oid).map_or(Volatility::Volatile, |own| own.volatility);
            let body = bodies.get(&row.oid).map(|(_, body)| body);
            self.add(Node::Call(row.oid), self.resolver.function(row, declared, body));
        }
    }

    fn add_relations(&mut self) {
        for relation in self.resolver.0.relations() {
            let (oid, storage) = (relation.oid, Resolver::storage(relation));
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

    fn add_definitions(&mut self, picture: &rows::CatalogRows) {
        let catalog = self.resolver.0;
        for row in &picture.views {
            let Some(view) = catalog.views.get(&row.version) else { continue };
            if catalog.relation_by_oid(row.relation).is_some_and(|own| own.kind == RelationKind::MaterializedView) {
                continue;
            }
            self.add_uses(Node::Open(row.relation), &view.uses);
            for (&table, command) in
                view.uses.relations.iter().flat_map(|table| WriteCommand::ALL.map(|command| (table, command)))
            {
                if table != row.relation {
                    self.add(Node::Fire(row.relation, command), Node::Write(table, command));
                }
            }
        }
        for policy in &picture.policies {
            if catalog.relation_by_oid(policy.relation).is_some_and(|table| table.has_row_security) {
                self.add_uses(Node::Open(policy.relation), &policy.uses);
            }
        }
        let domain_defaults = domain_defaults(picture);
        for column in &picture.columns {
            let insert = Node::Write(column.relation, WriteCommand::Insert);
            if let Some(uses) = default_uses(column, &domain_defaults) {
                self.add_uses(insert, uses);
            } else if !column.identity.is_empty() {
                self.add(insert, DirectEffects::default()).own.behavior.effects.advances_sequence = true;
            }
        }
    }

    fn add_reactions(&mut self, picture: &rows::CatalogRows) {
        for trigger in &picture.triggers {
            for command in WriteCommand::ALL.into_iter().filter(|&command| trigger.fires_on(command)) {
                let resolver = self.resolver;
                let needs = self.add_uses(Node::Fire(trigger.relation, command), &trigger.uses);
                resolver.call(trigger.function, needs);
                needs.own.fires_triggers = true;
            }
        }
        for rule in &picture.rules {
            self.add_uses(Node::Fire(rule.relation, rule.command()), &rule.uses).own.fires_triggers = true;
        }
        let checks = picture.checks.iter().map(|check| (check.relation, &check.uses));
        let indexes = picture.index_expressions.iter().map(|index| (index.relation, &index.uses));
        let computed = picture.columns.iter().filter(|column| column.is_computed);
        for (relation, uses) in checks.chain(indexes).chain(computed.map(|column| (column.relation, &column.uses))) {
            for command in [WriteCommand::Insert, WriteCommand::Update] {
                self.add_uses(Node::Fire(relation, command), uses);
            }
        }
        for key in &picture.foreign_keys {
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

fn describe_functions(catalog: &mut Catalog, picture: &rows::CatalogRows) {
    for row in &picture.functions {
        let summary = catalog.graph.total(Node::Call(row.oid));
        if let Some(function) = catalog.user.functions.by_oid_mut(row.oid) {
            Behavior { reach: function.reach, effects: function.effects, .. } = summary.behavior;
            function.reach.reads.unsharded |= summary.prefers_home;
        }
    }
    for row in &picture.operators {
        let function = catalog.system.functions.by_oid(row.function).or(catalog.user.functions.by_oid(row.function));
        let behavior = function.map(|function| function.behavior()).unwrap_or_default();
        if let Some(operator) = catalog.user.operators.by_oid_mut(row.oid) {
            operator.behavior = behavior;
        }
    }
}

/// Records the effects of code that runs without being named (casts, domain checks and event triggers), and whether any
/// sequence has a cache.
fn describe_implicit_code(catalog: &mut Catalog, picture: &rows::CatalogRows) {
    let resolver = Resolver(catalog);
    let (mut conversions, mut event_triggers) = (DirectEffects::default(), DirectEffects::default());
    for conversion in &picture.conversions {
        conversions.add(resolver.uses(&conversion.uses));
        resolver.call(conversion.function, &mut conversions);
    }
    picture.event_triggers.iter().for_each(|&function| resolver.call(function, &mut event_triggers));
    catalog.conversion_effects = catalog.graph.total(conversions).behavior.effects;
    catalog.event_trigger_effects = catalog.graph.total(event_triggers).behavior.effects;
    catalog.has_cached_sequences = picture.sequences.iter().any(|sequence| sequence.cache > 1);
}

fn domain_defaults(picture: &rows::CatalogRows) -> HashMap<Oid, &Uses> {
    picture.types.iter().filter(|of| of.default.is_some()).map(|of| (of.oid, &of.uses)).collect()
}

fn default_uses<'a>(column: &'a rows::ColumnRow, domains: &HashMap<Oid, &'a Uses>) -> Option<&'a Uses> {
    column.default.as_ref().map(|_| &column.uses).or(domains.get(&column.type_oid).copied())
}

fn describe_defaults(catalog: &mut Catalog, picture: &rows::CatalogRows) {
    let domains = domain_defaults(picture);
    for row in &picture.columns {
        let Some(uses) = default_uses(row, &domains) else { continue };
        let behavior = catalog.graph.total(Resolver(catalog).uses(uses)).behavior;
        if let Some(table) = catalog.user.relations.by_oid_mut(row.relation)
            && let Some(position) = table.position_of_number(row.number)
            && let Some(column) = table.columns.get_mut(position)
        {
            column.default_behavior.merge(&behavior);
        }
    }
}

fn describe_relations(catalog: &mut Catalog, picture: &rows::CatalogRows) {
    for row in &picture.relations {
        let Some(relation) = catalog.user.relations.by_oid_mut(row.oid) else { continue };
        relation.on_read = catalog.graph.total(Node::Open(row.oid)).behavior;
        for (command, on_write) in WriteCommand::ALL.into_iter().zip(&mut relation.on_write) {
            let summary = catalog.graph.total(Node::Fire(row.oid, command));
            (on_write.behavior, on_write.has_triggers) = (summary.behavior, summary.fires_triggers);
        }
    }
    // A materialized view runs its query on the home shard, where the router cannot route it.
    for row in &picture.views {
        let (Some(relation), Some(view)) = (catalog.relation_by_oid(row.relation), catalog.views.get(&row.version))
        else {
            continue;
        };
        let hint = "Use a plain view, or fill a table with CREATE TABLE AS or INSERT ... SELECT.";
        if relation.kind == RelationKind::MaterializedView
            && catalog.graph.total(Resolver(catalog).uses(&view.uses)).behavior.reach.touches().sharded
        {
            let error = Error::refused(format!("{relation} would hold only one shard's part of a sharded table"), hint);
            catalog.note_fault(row.relation, error);
        }
    }
}
