//! Finds for each sharded table of a statement what ties the rows that matter to a shard.

use crate::Context;
use crate::bind::{Analysis, TableNote, Var};
use crate::footprint::{Confinement, Keys, Purpose};

/// Keeps planning cheap.
const MOST_TABLES: usize = 32;

/// One use of a sharded table.
pub struct Anchored<'n> {
    /// Its position among the statement's scans, and its token.
    pub scan: usize,
    pub at: usize,
    pub note: &'n TableNote<'n>,
    /// The name that its conditions know it by, if that is an alias.
    pub alias: Option<&'n str>,
    pub anchor: Anchor,
}

pub enum Anchor {
    ShardKeys,
    UniqueValues {
        key: String,
        values: Confinement,
    },
    /// Its shard key equals that of an earlier table of the same colo.
    KeyJoin(Join),
    /// One of its unique columns equals a column of an earlier table.
    UniqueJoin(Join),
}

/// The columns are positions in their tables, and `table` is one in the list of anchored tables.
#[derive(Clone, Copy)]
pub struct Join {
    pub own_column: usize,
    pub table: usize,
    pub column: usize,
}

/// `None` if some table has no anchor. A join always refers to an earlier entry.
pub fn find<'n>(analysis: &'n Analysis<'n>, context: &Context) -> Option<Vec<Anchored<'n>>> {
    let scans = analysis.scans.iter().enumerate().filter(|(_, scan)| scan.purpose == Purpose::Find);
    if analysis.scans.len() > MOST_TABLES {
        return None;
    }
    let (mut anchored, mut waiting) = (Vec::new(), Vec::new());
    for (position, scan) in scans {
        let note = analysis.notes.tables.get(&scan.at).filter(|note| note.relation.oid == scan.relation.oid)?;
        let leaf = analysis.notes.leaves.get(&scan.at);
        let names = note.relation.columns.iter().map(|column| Some(&column.name));
        if leaf.is_some_and(|leaf| !leaf.fields.list.iter().map(|field| field.name.as_ref()).eq(names)) {
            return None;
        }
        let alias = leaf.filter(|leaf| leaf.has_alias).and_then(|leaf| leaf.name.as_deref());
        let table = Anchored { scan: position, at: scan.at, note, alias, anchor: Anchor::ShardKeys };
        if analysis.graph.keys(scan.key) == Keys::All { waiting.push(table) } else { anchored.push(table) }
    }
    let mut has_values = false;
    while !waiting.is_empty() {
        let tables = || waiting.iter().enumerate();
        let by_key = || tables().find_map(|(at, table)| Some((at, key_join(table, &anchored, analysis)?)));
        let by_values = || tables().find_map(|(at, table)| Some((at, unique_values(table, analysis, context)?)));
        let by_join = || tables().find_map(|(at, table)| Some((at, unique_join(table, &anchored, analysis, context)?)));
        let (at, anchor) = by_key().or_else(|| by_values().filter(|_| !has_values)).or_else(by_join)?;
        has_values |= matches!(anchor, Anchor::UniqueValues { .. });
        anchored.push(Anchored { anchor, ..waiting.remove(at) });
    }
    Some(anchored)
}

impl Anchored<'_> {
    fn var(&self, column: usize) -> Var {
        Var(self.note.vars.start.0 + column)
    }

    /// The columns of anchored tables whose values include those of this one.
    fn joins(&self, own_column: usize, anchored: &[Anchored], analysis: &Analysis) -> Vec<Join> {
        let join = |var: Var| {
            let table = anchored.iter().position(|other| other.note.vars.contains(&var))?;
            Some(Join { own_column, table, column: var.0 - anchored[table].note.vars.start.0 })
        };
        analysis.graph.bounding(self.var(own_column)).into_iter().filter_map(join).collect()
    }
}

fn key_join(table: &Anchored, anchored: &[Anchored], analysis: &Analysis) -> Option<Anchor> {
    let key_of = |it: &Anchored| {
        let (colo, column) = it.note.relation.key()?;
        Some((colo, it.note.relation.position_of_number(column.number)?))
    };
    let (colo, column) = key_of(table)?;
    let mut joins = table.joins(column, anchored, analysis).into_iter();
    joins.find(|join| key_of(&anchored[join.table]) == Some((colo, join.column))).map(Anchor::KeyJoin)
}

fn unique_values(table: &Anchored, analysis: &Analysis, context: &Context) -> Option<Anchor> {
    context.catalog.unique_columns(table.note.relation).into_iter().find_map(|(column, key)| {
        let var = table.var(column);
        let scan = analysis.graph.confinement(table.note.relation, var, Purpose::Find)?;
        let values = Confinement { key_type: analysis.graph.key_type(var)?, ..scan };
        (values.keys != Keys::All).then_some(Anchor::UniqueValues { key, values })
    })
}

fn unique_join(table: &Anchored, anchored: &[Anchored], analysis: &Analysis, context: &Context) -> Option<Anchor> {
    let mut columns = context.catalog.unique_columns(table.note.relation).into_iter();
    columns.find_map(|(column, _)| table.joins(column, anchored, analysis).first().copied()).map(Anchor::UniqueJoin)
}
