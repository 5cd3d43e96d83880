//! The call graph of a database's code. Effects spread from callees to callers until nothing changes, so recursion
//! needs no special case.

use foldhash::{HashMap, HashSet};

use super::{CodeBody, body::CodeCall, built_in};
use crate::phrases::QualifiedName;
use crate::uses::Uses;
use crate::{
    Behavior, Catalog, Effects, FIRST_USER_OID, Function, Oid, Relation, RelationKind, Tables, Volatility,
    WriteCommand, rows,
};
use shardwire_base::placement::ColoId;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Node {
    /// Calling a user's function.
    Call(Oid),
    /// Reading a relation.
    Read(Oid),
    /// What a relation's policies or definition add to any use of it.
    Open(Oid),
    /// Writing a relation.
    Write(Oid, WriteCommand),
    /// What a relation's triggers, rules, checks and cascades add to a write.
    Fire(Oid, WriteCommand),
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct EffectSummary {
    pub behavior: Behavior,
    /// The code should run on the home shard, as when it reads system tables: clients must see the home shard's.
    pub prefers_home: bool,
    pub fires_triggers: bool,
    /// It runs code that could not be read.
    pub is_opaque: bool,
    /// The colos of the sharded tables that it uses, in order.
    pub colos: Vec<ColoId>,
}

/// What a piece of code does itself, and the nodes that it calls or fires.
#[derive(Debug, Default)]
pub struct DirectEffects {
    pub own: EffectSummary,
    pub nodes: Vec<Node>,
}

#[derive(Debug, Default)]
pub struct CallGraph {
    summaries: HashMap<Node, EffectSummary>,
    /// For each node, the nodes that call or fire it.
    dependents: HashMap<Node, Vec<Node>>,
}

/// Resolves the names and OIDs in code to [`DirectEffects`]. Code runs under its caller's `search_path`, so an unqualified name
/// stands for the objects of that name in every schema.
#[derive(Clone, Copy)]
pub struct Resolver<'a>(pub &'a Catalog);

impl EffectSummary {
    fn merge(&mut self, other: &Self) {
        self.behavior.merge(&other.behavior);
        self.prefers_home |= other.prefers_home;
        self.fires_triggers |= other.fires_triggers;
        self.is_opaque |= other.is_opaque;
        for colo in &other.colos {
            if let Err(at) = self.colos.binary_search(colo) {
                self.colos.insert(at, *colo);
            }
        }
    }

    fn varies(&mut self, volatility: Volatility) {
        self.behavior.volatility = self.behavior.volatility.max(volatility);
    }
}

impl DirectEffects {
    pub fn add(&mut self, other: Self) {
        self.own.merge(&other.own);
        self.nodes.extend(other.nodes);
    }
}

impl From<Node> for DirectEffects {
    fn from(node: Node) -> Self {
        Self { own: EffectSummary::default(), nodes: vec![node] }
    }
}

impl CallGraph {
    pub fn solve(needs: HashMap<Node, DirectEffects>) -> Self {
        let mut dependents: HashMap<Node, Vec<Node>> = HashMap::default();
        let mut summaries = HashMap::default();
        for (node, DirectEffects { own, nodes }) in needs {
            nodes.into_iter().for_each(|needed| dependents.entry(needed).or_default().push(node));
            summaries.insert(node, own);
        }
        let mut changed: Vec<Node> = dependents.keys().copied().collect();
        while let Some(node) = changed.pop() {
            let Some(summary) = summaries.get(&node).cloned() else { continue };
            for dependent in dependents.get(&node).into_iter().flatten() {
                let widened: &mut EffectSummary = summaries.entry(*dependent).or_default();
                let before = widened.clone();
                widened.merge(&summary);
                if *widened != before {
                    changed.push(*dependent);
                }
            }
        }
        Self { summaries, dependents }
    }

    /// These nodes, and every node that calls or fires one of them, directly or not.
    pub fn dependents(&self, nodes: impl Iterator<Item = Node>) -> HashSet<Node> {
        let (mut found, mut pending) = (HashSet::default(), Vec::from_iter(nodes));
        while let Some(node) = pending.pop() {
            if found.insert(node) {
                pending.extend(self.dependents.get(&node).into_iter().flatten());
            }
        }
        found
    }

    pub fn total(&self, needs: impl Into<DirectEffects>) -> EffectSummary {
        let DirectEffects { mut own, nodes } = needs.into();
        nodes.iter().filter_map(|node| self.summaries.get(node)).for_each(|summary| own.merge(summary));
        own
    }
}

impl<'a> Resolver<'a> {
    pub fn relations(self, name: &QualifiedName) -> impl Iterator<Item = &'a Relation> {
        let candidates = self.0.system.relations.named(&name.name).chain(self.0.user.relations.named(&name.name));
        candidates.filter(|relation| name.schema.as_ref().is_none_or(|schema| *schema == relation.schema))
    }

    pub fn functions(self, name: &QualifiedName) -> impl Iterator<Item = &'a Function> {
        let candidates = self.0.system.functions.named(&name.name).chain(self.0.user.functions.named(&name.name));
        candidates.filter(|function| name.schema.as_ref().is_none_or(|schema| *schema == function.schema))
    }

    /// The needs of a user's function, given its body if that could be read.
    pub fn function(self, row: &rows::FunctionRow, declared: Volatility, body: Option<&CodeBody>) -> DirectEffects {
        let mut needs = self.uses(&row.uses);
        row.steps.iter().flatten().for_each(|&step| self.call(step, &mut needs));
        let is_table_free = match row.language.as_str() {
            "internal" => !row.source.as_deref().is_some_and(built_in::depends_on_schema),
            "c" => declared == Volatility::Immutable || row.library.as_deref().is_some_and(built_in::is_table_free),
            _ => false,
        };
        if let ("internal" | "c", Some(symbol)) = (row.language.as_str(), &row.source) {
            needs.own.behavior.effects.merge(&built_in::effects_of_symbol(symbol));
        }
        match body {
            Some(body) => needs.add(self.body(body)),
            None if is_table_free => needs.own.varies(declared),
            None => needs.own.merge(&self.anything(declared)),
        }
        needs
    }

    pub fn uses(self, uses: &Uses) -> DirectEffects {
        let mut needs = DirectEffects::default();
        uses.functions.iter().for_each(|&function| self.call(function, &mut needs));
        for relation in uses.relations.iter().filter_map(|&oid| self.0.relation_by_oid(oid)) {
            read(relation, &mut needs);
            if uses.writes {
                needs.nodes.extend(
                    [WriteCommand::Insert, WriteCommand::Update, WriteCommand::Delete]
                        .map(|command| Node::Write(relation.oid, command)),
                );
            }
        }
        needs.own.behavior.effects.merge(&Effects { settings: uses.settings.clone(), ..Effects::default() });
        if uses.reads_clock {
            needs.own.varies(Volatility::Stable);
        }
        needs
    }

    pub fn body(self, body: &CodeBody) -> DirectEffects {
        let mut needs = self.static_part(body);
        if body.is_opaque {
            needs.own.merge(&self.anything(Volatility::Volatile));
        }
        needs
    }

    /// What a body does, apart from its dynamic SQL.
    pub fn static_part(self, body: &CodeBody) -> DirectEffects {
        let mut needs = DirectEffects::default();
        needs.own.behavior.effects.merge(&body.effects);
        needs.own.behavior.reach.changes_schema = body.changes_schema;
        if body.reads_clock {
            needs.own.varies(Volatility::Stable);
        }
        body.reads.iter().flat_map(|name| self.relations(name)).for_each(|relation| read(relation, &mut needs));
        for write in &body.writes {
            let known = needs.nodes.len();
            for relation in self.relations(&write.table) {
                needs.nodes.extend(write.commands.iter().map(|&command| Node::Write(relation.oid, command)));
                // Large objects live on the home shard, but every other system catalog describes its own shard.
                needs.own.behavior.reach.changes_schema |=
                    relation.oid < FIRST_USER_OID && !relation.name.starts_with("pg_largeobject");
            }
            if body.temporary_tables.contains(&write.table.name) {
                needs.own.prefers_home = true;
            } else if needs.nodes.len() == known && body.changes_schema {
                // It may have made the table itself, with any distribution.
                needs.own.behavior.reach.writes.merge(self.0.everything);
            }
        }
        needs.own.prefers_home |= body.effects.temporary;
        body.calls.iter().for_each(|call| self.named_call(call, &mut needs));
        for operator in body.operators.iter().flat_map(|symbol| self.0.user.operators.named(symbol)) {
            self.call(operator.function, &mut needs);
        }
        needs
    }

    pub fn call(self, oid: Oid, needs: &mut DirectEffects) {
        let Some(function) = self.0.system.functions.by_oid(oid).or_else(|| self.0.user.functions.by_oid(oid)) else {
            return;
        };
        if function.is_built_in() {
            needs.own.behavior.merge(&Behavior { volatility: built_in::variability(function), ..function.behavior() });
        } else {
            needs.nodes.push(Node::Call(oid));
        }
    }

    fn named_call(self, call: &CodeCall, needs: &mut DirectEffects) {
        for function in self.functions(&call.function) {
            match (function.is_built_in().then_some(function.name.as_str()), &call.literal) {
                (Some("set_config"), Some(name)) => {
                    let settings = vec![String::from_utf8_lossy(name).to_lowercase()];
                    needs.own.behavior.effects.merge(&Effects { settings, ..Effects::default() });
                }
                (Some(name @ ("nextval" | "currval" | "setval")), literal) => {
                    let sequence = literal.as_deref().and_then(QualifiedName::parse);
                    let is_at_home = sequence.is_some_and(|name| {
                        let kinds: Vec<_> = self.relations(&name).map(|sequence| &sequence.kind).collect();
                        !kinds.is_empty() && !kinds.contains(&&RelationKind::Sequence { is_spread: true })
                    });
                    needs.own.varies(Volatility::Volatile);
                    needs.own.behavior.effects.merge(&function.effects);
                    needs.own.prefers_home |= literal.is_none();
                    needs.own.behavior.reach.writes.unsharded |= is_at_home;
                    if name == "setval" && !is_at_home {
                        self.call(function.oid, needs);
                    }
                }
                _ => self.call(function.oid, needs),
            }
        }
    }

    /// The worst case, for code that could not be read. Postgres lets only volatile functions write.
    fn anything(self, volatility: Volatility) -> EffectSummary {
        let mut behavior = Behavior { volatility, ..Behavior::default() };
        behavior.reach.reads = self.0.everything;
        if volatility == Volatility::Volatile {
            behavior.reach.writes = self.0.everything;
            behavior.effects = Effects {
                unknown_settings: true,
                session_lock: true,
                transaction_lock: true,
                temporary: true,
                notifies: true,
                advances_sequence: true,
                ..Effects::default()
            };
        }
        EffectSummary { behavior, is_opaque: true, ..EffectSummary::default() }
    }

    /// The tables that hold a relation's own rows.
    pub fn storage(relation: &Relation) -> Tables {
        match relation.kind {
            RelationKind::View { .. } | RelationKind::System => Tables::default(),
            _ => Tables::of(&relation.distribution),
        }
    }
}

fn read(relation: &Relation, needs: &mut DirectEffects) {
    match relation.kind {
        RelationKind::System => needs.own.prefers_home = true,
        _ => needs.nodes.push(Node::Read(relation.oid)),
    }
}
