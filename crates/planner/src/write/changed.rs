//! How one write of a statement bears on its other parts. In Postgres none sees the changes of another, and constraints
//! are checked when all have ended.

use foldhash::HashSet;

use super::subject::Subject;
use crate::bind::Analysis;
use shardwire_base::error::Error;
use shardwire_base::placement::Distribution;
use shardwire_base::sqlstate;
use shardwire_catalog::{Catalog, Oid, Relation, RelationKind, Tables, WriteCommand};
use shardwire_sql::parse::{Action, Span};

/// A write that has run.
pub(super) struct Changed<'c, 's> {
    pub write: &'c Subject<'s>,
    catalog: &'c Catalog,
    family: HashSet<Oid>,
}

/// What it takes for a later write to find the rows that it would have found in the statement's snapshot.
#[derive(PartialEq, Eq)]
pub(super) enum Overlap {
    None,
    /// It must leave alone the rows that the earlier write stored.
    Spared,
    /// Nothing can hide the earlier changes from it.
    Seen,
}

impl<'c, 's> Changed<'c, 's> {
    pub fn by(write: &'c Subject<'s>, catalog: &'c Catalog) -> Self {
        Self { write, catalog, family: catalog.family(write.table) }
    }

    /// Whether reading this table or view may show the change.
    pub fn shows_in(&self, read: &Relation) -> bool {
        let (table, hidden) = (self.write.table, behind_view(read));
        let mut written = self.write.commands().iter().map(|&command| table.on_write(command).reach.writes);
        self.family.contains(&read.oid)
            || share(hidden, Tables::of(&table.distribution))
            || written.any(|tables| share(hidden, tables))
            || self.reaches(read)
    }

    /// Whether its triggers or cascades may write this table.
    fn reaches(&self, table: &Relation) -> bool {
        self.catalog.may_also_write(self.write.table, self.write.commands(), &self.catalog.family(table))
    }

    pub fn shares_rows_with(&self, later: &Subject) -> bool {
        self.family.contains(&later.table.oid)
    }

    pub fn overlap(&self, later: &Subject) -> Overlap {
        let has_row_ids = |write: &Subject| {
            !write.is_view()
                && !matches!(write.table.kind, RelationKind::View { .. } | RelationKind::Foreign)
                && write.table.distribution != Distribution::Reference
                && !matches!(write.change.action, Action::Merge { .. })
                && write.change.clauses.cursor.is_none()
        };
        let (is_insert, is_merge) = match later.change.action {
            Action::Insert { upsert: None, .. } => return Overlap::None,
            Action::Insert { .. } => (true, false),
            Action::Merge { .. } => (false, true),
            _ => (false, false),
        };
        match &self.write.change.action {
            _ if !is_insert && self.reaches(later.table) => Overlap::Seen,
            _ if !self.shares_rows_with(later) => Overlap::None,
            Action::Delete { .. } if !is_merge => Overlap::None,
            _ if has_row_ids(self.write) && has_row_ids(later) => Overlap::Spared,
            _ => Overlap::Seen,
        }
    }

    /// The SQLSTATEs of the constraints that this write may break and the later one may mend.
    pub fn mended_by(&self, later: &Subject) -> Vec<&'static str> {
        use WriteCommand::{Delete, Insert, Update};
        let other = self.catalog.family(later.table);
        let does = |write: &Subject, commands: [_; 2]| write.commands().iter().any(|it| commands.contains(it));
        let (stores, removes) = (does(self.write, [Insert, Update]), does(self.write, [Update, Delete]));
        let (later_stores, later_removes) = (does(later, [Insert, Update]), does(later, [Update, Delete]));
        let is_child = self.any_of(&self.family, |table| table.references.iter().any(|oid| other.contains(oid)));
        let is_parent = self.any_of(&other, |table| table.references.iter().any(|oid| self.family.contains(oid)));
        let is_same = self.shares_rows_with(later);
        let replaces_parent = is_same && removes && later_stores && self.any_referrer(|oid| self.family.contains(oid));
        let mut codes = Vec::new();
        if is_child && stores && later_stores || is_parent && removes && later_removes || replaces_parent {
            codes.push(sqlstate::FOREIGN_KEY_VIOLATION);
        }
        if is_same && stores && later_removes && self.any_of(&self.family, |table| table.has_deferrable_key) {
            codes.extend([sqlstate::UNIQUE_VIOLATION, sqlstate::EXCLUSION_VIOLATION]);
        }
        codes
    }

    /// Whether running the two one after the other could be told from running them as one statement.
    pub fn is_entangled_with(&self, later: &Subject) -> bool {
        self.overlap(later) != Overlap::None
            || !self.mended_by(later).is_empty()
            || self.shares_rows_with(later) && (self.write.commands(), later.commands()) != ONLY_INSERTS
            || self.write.commands().iter().any(|&command| {
                let reach = self.write.table.on_write(command).reach;
                !reach.touches().is_empty()
            })
    }

    fn any_of(&self, tables: &HashSet<Oid>, test: impl Fn(&Relation) -> bool) -> bool {
        tables.iter().filter_map(|&oid| self.catalog.relation_by_oid(oid)).any(test)
    }

    fn any_referrer(&self, is_referenced: impl Fn(&Oid) -> bool) -> bool {
        self.catalog.relations().any(|table| table.references.iter().any(&is_referenced))
    }
}

const ONLY_INSERTS: (&[WriteCommand], &[WriteCommand]) = (&[WriteCommand::Insert], &[WriteCommand::Insert]);

/// Whether the test holds for some write and a later one.
pub(super) fn any_pair(writes: &[&Subject], catalog: &Catalog, test: impl Fn(&Changed, &Subject) -> bool) -> bool {
    writes.iter().enumerate().any(|(at, write)| {
        let changed = Changed::by(write, catalog);
        writes[at + 1..].iter().any(|later| test(&changed, later))
    })
}

pub(super) fn sees_change(table: &Relation) -> Error {
    Error::refused(
        format!("a statement over several shards uses rows of {table} after its WITH may have changed them"),
        "Join its queries on the shard key, or send the writes one by one in a transaction.",
    )
}

/// Each table that a part of the text names, or reaches through a view, with the position of the name.
pub(super) fn tables_in<'s, 'a>(
    analysis: &'s Analysis<'a>,
    span: Span,
) -> impl Iterator<Item = (usize, &'s Relation)> + use<'s, 'a> {
    let named = span.range().filter_map(|at| Some((at, analysis.notes.tables.get(&at)?.relation)));
    named.chain(analysis.scans_in(span).iter().map(|scan| (scan.at, scan.relation)))
}

fn share(one: Tables, other: Tables) -> bool {
    one.sharded && other.sharded || one.reference && other.reference || one.unsharded && other.unsharded
}

/// The tables of a view that the analysis does not list: it follows only the sharded ones.
fn behind_view(relation: &Relation) -> Tables {
    match relation.kind {
        RelationKind::View { .. } => Tables { sharded: false, ..relation.on_read.reach.touches() },
        _ => Tables::default(),
    }
}
