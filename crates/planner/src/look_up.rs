//! Finds out whether unique values confine a statement that its shard keys do not.
//!
//! A unique value has one row among all shards. So a shard that has that row has every row with the value, and one
//! that has the rows of all the statement's values gives its whole answer. Which shard that is can change at any time,
//! so whoever runs the statement must check it afterwards.

mod anchors;
mod guard;
mod no_matches;

use std::sync::Arc;

use self::anchors::{Anchor, Anchored};
pub use self::guard::{Guard, ROW_IS_ELSEWHERE};
pub use self::no_matches::Backoff;
use crate::bind::Analysis;
use crate::footprint::{Confinement, Footprint, Keys};
use crate::value::Found;
use crate::{Arguments, Context};
use shardwire_base::access::Access;
use shardwire_base::placement::{Key, KeyType};
use shardwire_sql::lexer::Statement;
use shardwire_sql::parse::{Action, Body, From, JoinKind, Query, Span};

/// The rows of more values are likely to be on all shards.
const MOST_VALUES: usize = 1000;

#[derive(Clone, Debug)]
pub struct LookUp {
    /// What the statement needs besides the rows of unique values.
    pub rest: Footprint,
    pub unique: Option<UniqueValues>,
    /// Set if a join leads to a unique column, or a write takes its keys from an earlier one.
    pub guard: Option<Guard>,
    /// It uses no other table than the one with the unique values, and that one once.
    pub is_single_table: bool,
    pub work: Work,
    pub backoff: Option<Backoff>,
}

/// The values that the statement gives to a unique column.
#[derive(Clone, Debug)]
pub struct UniqueValues {
    /// The id of the unique index among the keys across shards.
    pub key: String,
    pub(crate) values: Confinement,
    evidence: Evidence,
}

/// What the rows that a statement returns or changes say about the rows of its unique values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Evidence {
    Nothing,
    /// Each comes from one of them.
    SomeRow,
    /// Each comes from a different one.
    DistinctRows,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    Read,
    Lock,
    Write { has_triggers: bool, returns_rows: bool },
    SeveralWrites,
}

impl LookUp {
    pub(crate) fn of(
        statement: &Statement,
        query: &Query,
        analysis: &Analysis,
        context: &Context,
    ) -> Option<Arc<Self>> {
        if let Some(look_up) = no_matches::look_up(statement, query, analysis) {
            return Some(Arc::new(look_up));
        }
        let whole = Span::new(0, statement.tokens.len());
        let mut rest = analysis.footprint(whole);
        if rest.needs_home || analysis.findings.uses_view || rest.scans.len() != analysis.scans.len() {
            return None;
        }
        let anchored = anchors::find(analysis, context)?;
        let has_join = anchored.iter().any(|table| matches!(table.anchor, Anchor::UniqueJoin(_)));
        let root = anchored.iter().find_map(|table| match &table.anchor {
            Anchor::UniqueValues { key, values } => Some((table, key, values)),
            _ => None,
        });
        let (work, evidence) = match (&query.body, root) {
            (_, None) if !has_join => return None,
            (Body::Change(_), Some((table, ..))) => (write(query, table, analysis)?, Evidence::DistinctRows),
            _ if analysis.access == Access::Write
                || analysis.notes.unrepeatable.len() > analysis.notes.locking.len() =>
            {
                return None;
            }
            (_, root) => (
                if analysis.notes.locking.is_empty() { Work::Read } else { Work::Lock },
                root.map_or(Evidence::Nothing, |(table, ..)| evidence_of_query(query, table, analysis)),
            ),
        };
        // The guard cannot tell of a row that moves while the statement waits for a lock.
        let guard = if has_join { Some(Guard::of(&anchored, statement).filter(|_| work == Work::Read)?) } else { None };
        let mut scans = 0..;
        rest.scans.retain(|_| {
            let scan = scans.next();
            anchored.iter().all(|table| Some(table.scan) != scan || matches!(table.anchor, Anchor::ShardKeys))
        });
        let unique = root.map(|(_, key, values)| UniqueValues { key: key.clone(), values: values.clone(), evidence });
        let is_single_table = analysis.notes.tables.len() == 1;
        Some(Arc::new(Self { rest, unique, guard, is_single_table, work, backoff: None }))
    }

    pub(crate) fn weight(&self) -> usize {
        let values = self.unique.as_ref().map_or(0, |unique| unique.values.keys.weight());
        size_of::<Self>() + self.rest.weight() + values + self.guard.as_ref().map_or(0, Guard::weight)
    }
}

impl UniqueValues {
    pub fn key_type(&self) -> KeyType {
        self.values.key_type
    }

    /// The distinct values of one execution, without NULLs. `None` if they are not known, or too many.
    pub fn read(&self, arguments: &Arguments) -> Option<Vec<Key<'static>>> {
        let mut values = Vec::new();
        self.collect(&self.values.keys, arguments, &mut values)?;
        if values.len() > 1 {
            values = values.into_iter().collect::<foldhash::HashSet<_>>().into_iter().collect();
        }
        Some(values)
    }

    /// How many rows of a result prove that the rows of this many values were all on its shard.
    pub fn proving_rows(&self, values: usize) -> Option<usize> {
        match self.evidence {
            Evidence::DistinctRows => Some(values),
            Evidence::SomeRow if values <= 1 => Some(values),
            _ => None,
        }
    }

    fn collect(&self, keys: &Keys, arguments: &Arguments, values: &mut Vec<Key<'static>>) -> Option<()> {
        match keys {
            Keys::All => None,
            Keys::AnyOf(choices) => choices.iter().try_for_each(|choice| self.collect(choice, arguments, values)),
            Keys::AllOf(conditions) => conditions.iter().find_map(|keys| self.collect(keys, arguments, values)),
            Keys::Value(value) => {
                let mut is_known = true;
                value.each(self.key_type(), arguments, |found| match found {
                    Found::Null => {}
                    Found::Key(key) if values.len() < MOST_VALUES => values.push(match key {
                        Key::Text(text) => Key::Text(text.into_owned().into()),
                        Key::Integer(number) => Key::Integer(number),
                        Key::Uuid(bytes) => Key::Uuid(bytes),
                    }),
                    _ => is_known = false,
                });
                is_known.then_some(())
            }
        }
    }
}

/// `None` unless the statement's one write is an `UPDATE` or `DELETE` of the table with the unique values.
fn write(query: &Query, root: &Anchored, analysis: &Analysis) -> Option<Work> {
    let Body::Change(change) = &query.body else { return None };
    let is_target = change.target.name_span.start == root.at;
    let is_only_write = query.with.is_none() && matches!(change.action, Action::Update { .. } | Action::Delete { .. });
    // The other tables of a join are read again if the statement is, and their functions called again.
    let is_repeatable =
        analysis.notes.tables.len() == 1 || analysis.notes.is_repeatable(Span::new(root.at, query.span.end));
    // Under a rule, the count of rows does not tell whether the statement found its own.
    let has_rules = !root.note.relation.rules.is_empty();
    (is_target && is_only_write && is_repeatable && !has_rules).then_some(Work::Write {
        has_triggers: root.note.relation.has_own_triggers,
        returns_rows: !change.returning.is_empty(),
    })
}

fn evidence_of_query(query: &Query, root: &Anchored, analysis: &Analysis) -> Evidence {
    let Body::Select(select) = &query.body else { return Evidence::Nothing };
    let is_grouped = analysis.notes.queries.get(&query.span).is_none_or(|note| note.is_grouped);
    if is_grouped || !select.from.iter().any(|from| is_in_every_row(root.at, from)) {
        Evidence::Nothing
    } else if matches!(select.from[..], [From::Table(_)]) && !analysis.notes.may_return_set(query.span) {
        Evidence::DistinctRows
    } else {
        Evidence::SomeRow
    }
}

/// Whether the table at this token is part of the item, and no outer join pads it with NULLs.
fn is_in_every_row(at: usize, from: &From) -> bool {
    match from {
        From::Table(table) => table.name_span.start == at,
        From::Join(join) => {
            matches!(join.kind, JoinKind::Inner | JoinKind::Left) && is_in_every_row(at, &join.left)
                || matches!(join.kind, JoinKind::Inner | JoinKind::Right) && is_in_every_row(at, &join.right)
        }
        From::Subquery { .. } | From::Functions { .. } => false,
    }
}
