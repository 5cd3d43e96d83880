//! The call graph of a database's code. Effects spread from callees to callers until nothing changes, so recursion
//! needs no special case.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::{CodeBody, body::CodeCall, built_in};
use crate::phrases::QualifiedName;
use crate::shared_map::{SharedIndex, SharedMap};
use crate::uses::Uses;
use crate::{
    ANY_SEQUENCE, Behavior, Catalog, Effects, FIRST_USER_OID, Function, Oid, Relation, RelationKind, Tables,
    Volatility, WriteCommand, rows,
};
use shardwire_base::placement::{ColoId, Distribution};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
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
    /// The code of a cast, a domain check, an operator or an event trigger, or the query of a view. No
    /// other node leads here.
    Implicit(Oid),
}

impl Node {
    pub fn all_of(oid: Oid) -> impl Iterator<Item = Self> {
        let writes = WriteCommand::ALL
            .into_iter()
            .flat_map(move |command| [Self::Write(oid, command), Self::Fire(oid, command)]);
        [Self::Call(oid), Self::Read(oid), Self::Open(oid), Self::Implicit(oid)].into_iter().chain(writes)
    }

    pub fn object(self) -> Oid {
        let (Self::Call(oid)
        | Self::Read(oid)
        | Self::Open(oid)
        | Self::Write(oid, _)
        | Self::Fire(oid, _)
        | Self::Implicit(oid)) = self;
        oid
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct EffectSummary {
    pub behavior: Behavior,
    /// The code should run on the home shard, as when it reads system tables: clients must see the home shard's.
    pub prefers_home: bool,
    /// It may lock rows of a reference table without writing them.
    pub locks_reference: bool,
    pub fires_triggers: bool,
    pub reads_trigger_depth: bool,
    /// It runs code that could not be read.
    pub is_opaque: bool,
    /// The colos of the sharded tables that it uses, in order.
    pub colos: Vec<ColoId>,
}

/// What a piece of code does itself, and the nodes that it calls or fires.
#[derive(Debug, Default, PartialEq)]
pub struct DirectEffects {
    pub own: EffectSummary,
    pub nodes: Vec<Node>,
}

#[derive(Debug, Clone, Default)]
pub struct CallGraph {
    /// Each has its nodes in order.
    needs: SharedMap<Node, Arc<DirectEffects>>,
    summaries: SharedMap<Node, Arc<EffectSummary>>,
    /// For each node, the nodes that call or fire it.
    dependents: SharedIndex<Node, Node>,
}

/// Resolves the names and OIDs in code to [`DirectEffects`]. Code runs under its caller's `search_path`, so an unqualified name
/// stands for the objects of that name in every schema.
#[derive(Clone, Copy)]
pub struct Resolver<'a>(pub &'a Catalog);

impl EffectSummary {
    fn merge(&mut self, other: &Self) {
        self.behavior.merge(&other.behavior);
        self.prefers_home |= other.prefers_home;
        self.locks_reference |= other.locks_reference;
        self.fires_triggers |= other.fires_triggers;
        self.reads_trigger_depth |= other.reads_trigger_depth;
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
    /// Replaces what a node does itself, and returns whether that differs. Call `solve` afterwards.
    pub fn set(&mut self, node: Node, mut needs: DirectEffects) -> bool {
        needs.nodes.sort_unstable();
        needs.nodes.dedup();
        let nothing = DirectEffects::default();
        let old = self.needs.get(&node).map_or(&nothing, |old| old);
        if *old == needs {
            return false;
        }
        for gone in old.nodes.iter().filter(|needed| needs.nodes.binary_search(needed).is_err()) {
            self.dependents.remove(gone, &node);
        }
        for added in needs.nodes.iter().filter(|needed| old.nodes.binary_search(needed).is_err()) {
            self.dependents.insert(*added, node);
        }
        self.needs.set(node, (needs != nothing).then(|| Arc::new(needs)));
        true
    }

    /// Works out the summaries of these nodes and of their dependents again, and returns all those nodes.
    pub fn solve(&mut self, changed: Vec<Node>) -> HashSet<Node> {
        let affected = self.dependents(changed.into_iter());
        // An old summary may hold effects that are gone, so only those of the other nodes are built on.
        let start = |node: &Node| {
            let needs = self.needs.get(node)?;
            let mut summary = needs.own.clone();
            let settled = needs.nodes.iter().filter(|needed| !affected.contains(needed));
            settled.filter_map(|needed| self.summaries.get(needed)).for_each(|other| summary.merge(other));
            Some((*node, summary))
        };
        let mut summaries: HashMap<Node, EffectSummary> = affected.iter().filter_map(start).collect();
        let mut widened: Vec<Node> = summaries.keys().copied().collect();
        while let Some(node) = widened.pop() {
            let Some(summary) = summaries.get(&node).cloned() else { continue };
            for dependent in self.dependents.get(&node) {
                let total = summaries.entry(*dependent).or_default();
                let before = total.clone();
                total.merge(&summary);
                if *total != before {
                    widened.push(*dependent);
                }
            }
        }
        for node in &affected {
            let summary = summaries.remove(node).filter(|summary| *summary != EffectSummary::default());
            self.summaries.set(*node, summary.map(Arc::new));
        }
        affected
    }

    /// These nodes, and every node that calls or fires one of them, directly or not.
    pub fn dependents(&self, nodes: impl Iterator<Item = Node>) -> HashSet<Node> {
        let (mut found, mut pending) = (HashSet::default(), Vec::from_iter(nodes));
        while let Some(node) = pending.pop() {
            if found.insert(node) {
                pending.extend(self.dependents.get(&node));
            }
        }
        found
    }

    /// These nodes, and every node that one of them calls or fires, directly or not.
    pub fn reached_from(&self, nodes: impl Iterator<Item = Node>) -> HashSet<Node> {
        let (mut found, mut pending) = (HashSet::default(), Vec::from_iter(nodes));
        while let Some(node) = pending.pop() {
            if found.insert(node) {
                pending.extend(self.needs.get(&node).iter().flat_map(|needs| &needs.nodes));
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

    /// The needs of a user's function.
    pub fn function(self, row: &rows::FunctionRow, declared: Volatility) -> DirectEffects {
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
        match &row.body {
            Some(body) => needs.add(self.body(body)),
            None if is_table_free => needs.own.varies(declared),
            None => needs.own.merge(&self.anything(declared)),
        }
        // The router's functions keep their own state in settings, which must not be taken for the client's. Only its
        // stand-in for `set_config` sets one of those.
        if row.schema == "shardwire" && row.name != "set_config" {
            let effects = &mut needs.own.behavior.effects;
            let has_state = effects.changes_settings();
            (effects.settings, effects.settings_read, effects.unknown_settings) = (Vec::new(), Vec::new(), false);
            if has_state {
                needs.own.varies(declared);
            }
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
        let (settings, settings_read) = (uses.settings.clone(), uses.settings_read.clone());
        needs.own.behavior.effects.merge(&Effects { settings, settings_read, ..Effects::default() });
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
                needs.own.behavior.reach.writes.merge(self.0.tally.everything());
            }
        }
        // Rows of a reference table are locked in the home shard's copy.
        let mut locked = body.locked.iter().flat_map(|name| self.relations(name));
        needs.own.locks_reference = locked.any(|relation| relation.distribution == Distribution::Reference);
        needs.own.prefers_home |= body.effects.temporary || needs.own.locks_reference;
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
            needs.own.reads_trigger_depth |= function.name == "pg_trigger_depth";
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
                (Some("current_setting"), Some(name)) => {
                    let settings_read = vec![String::from_utf8_lossy(name).to_lowercase()];
                    needs.own.behavior.effects.merge(&Effects { settings_read, ..Effects::default() });
                    self.call(function.oid, needs);
                }
                (Some(name @ ("nextval" | "currval" | "setval")), literal) => {
                    let sequence = literal.as_deref().and_then(QualifiedName::parse);
                    if name != "currval" {
                        let named: Vec<_> =
                            sequence.iter().flat_map(|name| self.relations(name)).map(|it| it.oid).collect();
                        let named = if named.is_empty() { vec![ANY_SEQUENCE] } else { named };
                        needs.own.behavior.effects.merge(&Effects::advancing(named));
                    }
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
        behavior.reach.reads = self.0.tally.everything();
        if volatility == Volatility::Volatile {
            behavior.reach.writes = self.0.tally.everything();
            behavior.effects = Effects {
                unknown_settings: true,
                session_lock: true,
                transaction_lock: true,
                temporary: true,
                notifies: true,
                advances_sequence: true,
                sequences: vec![ANY_SEQUENCE],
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
