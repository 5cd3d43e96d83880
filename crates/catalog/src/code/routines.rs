//! What the router needs to know of a routine before it steps through it.

use foldhash::HashSet;

use super::{CodeBody, Node, Resolver};
use crate::{Catalog, FIRST_USER_OID, Function, Oid, Volatility, WriteCommand};

impl Catalog {
    pub fn function_by_oid(&self, oid: Oid) -> Option<&Function> {
        self.system.functions.by_oid(oid).or_else(|| self.user.functions.by_oid(oid))
    }

    /// Whether the router can step through it, and one shard may not be able to run it.
    pub fn needs_steps(&self, function: &Function) -> bool {
        let body = self.function_row(function.oid).and_then(|row| row.body.as_ref());
        function.reach.is_beyond_one_shard() && body.is_some_and(|body| !self.writes_system_catalog(body))
    }

    /// Whether the code writes a system catalog. No statement of a client's may, so such code runs whole on each shard.
    pub fn writes_system_catalog(&self, body: &CodeBody) -> bool {
        let mut written = body.writes.iter().flat_map(|write| Resolver(self).relations(&write.table));
        written.any(|table| table.oid < FIRST_USER_OID && !table.name.starts_with("pg_largeobject"))
    }

    /// Whether reading the view calls a routine that needs steps.
    pub fn view_needs_steps(&self, view: Oid) -> bool {
        let reached = self.graph.reached_from([Node::Read(view)].into_iter());
        let mut called = reached.iter().filter_map(|node| self.user.functions.by_oid(node.object()));
        called.any(|function| self.needs_steps(function))
    }

    pub fn uses_no_table(&self, function: Oid) -> bool {
        self.function_by_oid(function).is_some_and(|it| it.reach.touches().is_empty() && it.effects.is_empty())
    }

    /// Whether a call changes nothing, and gives the same result again while the rows stay the same.
    pub fn is_repeatable(&self, function: Oid) -> bool {
        let Some(function) = self.function_by_oid(function) else { return false };
        let behavior = self.graph.total(Node::Call(function.oid)).behavior;
        let has_effects = !behavior.reach.writes.is_empty()
            || behavior.reach.changes_schema
            || !behavior.effects.is_empty()
            || behavior.effects.advances_sequence;
        function.volatility != Volatility::Volatile
            || (!function.is_built_in() && !has_effects && behavior.volatility != Volatility::Volatile)
    }

    /// Whether reading or calling one of `readers` may show what writing or calling one of `writers` does. Each is a
    /// relation or a function.
    pub fn may_see_writes(&self, readers: &[Oid], writers: &[Oid]) -> bool {
        let reading = readers.iter().flat_map(|&oid| [Node::Call(oid), Node::Read(oid)]);
        let writes_of = |&oid| WriteCommand::ALL.map(|command| Node::Write(oid, command));
        let writing = writers.iter().map(|&oid| Node::Call(oid)).chain(writers.iter().flat_map(writes_of));
        let (read, reads_any) =
            self.tables_reached(reading, |node| !matches!(node, Node::Write(_, WriteCommand::Insert)));
        let (written, writes_any) = self.tables_reached(writing, |node| matches!(node, Node::Write(..)));
        let (reads, writes) = (reads_any || !read.is_empty(), writes_any || !written.is_empty());
        (reads_any && writes) || (writes_any && reads) || !read.is_disjoint(&written)
    }

    /// The relations that are read or written from these nodes on in a way that `counts`, and whether code on the way
    /// could not be read.
    fn tables_reached(&self, start: impl Iterator<Item = Node>, counts: impl Fn(Node) -> bool) -> (HashSet<Oid>, bool) {
        let nodes = self.graph.reached_from(start);
        let uses = nodes.iter().filter(|node| matches!(node, Node::Read(_) | Node::Write(..)) && counts(**node));
        let tables = uses.map(|node| node.object()).filter(|&oid| self.relation_by_oid(oid).is_some()).collect();
        (tables, nodes.iter().any(|&node| self.graph.total(node).is_opaque))
    }
}

impl crate::Reach {
    /// Whether code that runs on one shard would miss rows, copies or schemas of the others.
    pub fn is_beyond_one_shard(self) -> bool {
        self.changes_schema || self.touches().sharded || self.writes.reference
    }
}
