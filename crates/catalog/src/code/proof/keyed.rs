//! Proves that a routine, and all that it calls, uses only rows under the key in one of its arguments.

use foldhash::HashSet;

use super::scope::{Tie, Value};
use super::variables::Shape;
use super::{Argument, Invocation, Proofs};
use crate::code::Node;
use crate::{Catalog, Oid, Relation};

/// The argument that holds the key of every row that a routine uses.
#[derive(Clone, Copy)]
pub struct KeyArgument<'a> {
    /// Among the arguments of a call that gives no names.
    pub position: usize,
    pub name: Option<&'a str>,
    /// One of its sharded tables, which all have one colo.
    pub table: &'a Relation,
}

impl Catalog {
    /// `None` unless the shard of that key can run the routine as it is.
    pub fn key_argument(&self, function: Oid) -> Option<KeyArgument<'_>> {
        let (row, summary) = (self.function_row(function)?, self.graph.total(Node::Call(function)));
        let (reach, effects) = (summary.behavior.reach, &summary.behavior.effects);
        let needs_home =
            summary.prefers_home || reach.touches().unsharded || effects.temporary || effects.uses_advisory_locks();
        // A conflict with a row of another shard would be found only after the routine has returned.
        let is_beyond = needs_home || reach.changes_schema || reach.writes.reference || effects.changes_keys;
        if is_beyond || effects.stages_policies || summary.is_opaque || summary.colos.len() != 1 {
            return None;
        }
        let reached = self.graph.reached_from([Node::Call(function)].into_iter());
        let tables =
            reached.iter().filter_map(|node| self.relation_by_oid(node.object())).filter(|table| table.key().is_some());
        let table = tables.min_by_key(|table| table.oid)?;
        let key_type = table.key_type?;
        let modes = (0..).map(|at| row.argument_modes.as_ref().and_then(|modes| modes.get(at)).copied().unwrap_or('i'));
        let inputs = modes.enumerate().filter(|(_, mode)| !matches!(mode, 'o' | 't'));
        let mut proofs = Proofs::new(self);
        row.argument_types.iter().zip(inputs).enumerate().find_map(|(input, (&oid, (at, _)))| {
            let position = if row.kind == 'p' { at } else { input };
            let name = row.argument_names.as_ref().and_then(|names| names.get(at)).map(String::as_str);
            let mut arguments = vec![Argument { name: None, value: Value::Unknown }; position];
            arguments.push(Argument { name: None, value: Value::Key(key_type, Tie::Row) });
            let is_key = matches!(Shape::of_type(self, oid), Shape::Scalar(own) if own == key_type);
            (is_key && proofs.stays_under_key(Invocation { function, arguments })).then_some(KeyArgument {
                position,
                name,
                table,
            })
        })
    }
}

impl Proofs<'_> {
    fn stays_under_key(&mut self, call: Invocation) -> bool {
        (self.passes, self.nullable_target) = (0, None);
        let (mut pending, mut seen) = (vec![call], HashSet::default());
        while let Some(call) = pending.pop() {
            if seen.insert(call.clone()) {
                let Ok(calls) = self.function(&call, None) else { return false };
                pending.extend(calls);
            }
        }
        // The router would not know on which shard to fetch from a cursor.
        self.nullable_target.is_none() && !self.parsed.values().flatten().any(|parsed| parsed.routine.opens_cursor)
    }
}
