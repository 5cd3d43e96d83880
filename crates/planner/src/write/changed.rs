//! What the queries of a statement have changed so far, and so what its later ones must not see.

use foldhash::HashSet;

use crate::bind::Analysis;
use crate::value::Found;
use crate::{Arguments, Footprint, Keys};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{Distribution, Key, KeyType};
use shardwire_catalog::{Relation, RelationKind, Tables, WriteCommand};
use shardwire_sql::parse::{Action, Change, Span};

#[derive(Default)]
pub(super) struct Changed<'a> {
    targets: Vec<(&'a Relation, Footprint)>,
    /// Through triggers, cascades and views, which do not say which tables.
    unnamed: Tables,
}

/// Two writes to one table, which can run one after the other as long as they have no key in common.
#[derive(Debug)]
pub struct Apart {
    table: String,
    earlier: Footprint,
    later: Footprint,
}

impl<'a> Changed<'a> {
    /// Refuses the next query if it uses what was changed. Returns what must hold for it to use other rows.
    pub fn admit(&self, analysis: &Analysis<'a>, span: Span, change: Option<&Change>) -> Result<Vec<Apart>> {
        let mut conditions = Vec::new();
        for (at, table) in tables_in(analysis, span).filter(|(_, table)| self.includes(table)) {
            let change = change.filter(|change| change.target.name_span.start == at);
            let later = match change {
                Some(Change { action: Action::Insert { .. }, .. }) => continue,
                Some(change) if !self.may_hide_change_of(table) => analysis.footprint(change.target.name_span),
                _ => return Err(sees_change(&table.name)),
            };
            for (_, earlier) in self.targets.iter().filter(|(target, _)| overlap(target, table)) {
                if !earlier.is_keyed() || !later.is_keyed() {
                    return Err(sees_change(&table.name));
                }
                conditions.push(Apart { table: table.name.clone(), earlier: earlier.clone(), later: later.clone() });
            }
        }
        Ok(conditions)
    }

    pub fn note(&mut self, analysis: &Analysis<'a>, change: &Change) {
        let name = change.target.name_span;
        let mut seen = HashSet::default();
        for (_, target) in tables_in(analysis, name).filter(|(_, target)| seen.insert(target.oid)) {
            self.targets.push((target, analysis.footprint(name)));
            self.unnamed.merge(behind_view(target));
            commands(change).iter().for_each(|&command| self.unnamed.merge(target.on_write(command).reach.writes));
        }
    }

    pub fn includes(&self, read: &Relation) -> bool {
        self.targets.iter().any(|(target, _)| overlap(target, read)) || self.may_hide_change_of(read)
    }

    fn may_hide_change_of(&self, read: &Relation) -> bool {
        holds(self.unnamed, &read.distribution) || !behind_view(read).is_empty() && !self.unnamed.is_empty()
    }
}

impl Apart {
    pub fn check(&self, arguments: &Arguments) -> Result<()> {
        let keys = |footprint: &Footprint| {
            let each = footprint.scans.iter().map(|scan| known_keys(&scan.keys, scan.key_type, arguments));
            Some(each.collect::<Option<Vec<_>>>()?.into_iter().flatten().collect::<HashSet<_>>())
        };
        match (keys(&self.earlier), keys(&self.later)) {
            (Some(earlier), Some(later)) if earlier.is_disjoint(&later) => Ok(()),
            _ => Err(sees_change(&self.table)),
        }
    }

    pub fn weight(&self) -> usize {
        size_of::<Self>() + self.earlier.weight() + self.later.weight()
    }
}

/// `None` if any key is possible.
fn known_keys(keys: &Keys, key_type: KeyType, arguments: &Arguments) -> Option<Vec<Key<'static>>> {
    let of_part = |part| known_keys(part, key_type, arguments);
    match keys {
        Keys::All => None,
        Keys::AllOf(parts) => parts.iter().find_map(of_part),
        Keys::AnyOf(parts) => Some(parts.iter().map(of_part).collect::<Option<Vec<_>>>()?.concat()),
        Keys::Value(value) => {
            let mut keys = Vec::new();
            value.each(key_type, arguments, |found| match found {
                // A `varchar(n)` column drops the spaces that do not fit.
                Found::Key(Key::Text(text)) => keys.push(Some(Key::Text(text.trim_ascii_end().to_vec().into()))),
                Found::Key(Key::Integer(number)) => keys.push(Some(Key::Integer(number))),
                Found::Key(Key::Uuid(bytes)) => keys.push(Some(Key::Uuid(bytes))),
                Found::Null => {}
                Found::Unknown => keys.push(None),
            });
            keys.into_iter().collect()
        }
    }
}

fn sees_change(table: &str) -> Error {
    Error::refused(
        format!("a statement over several shards uses rows of \"{table}\" after its WITH may have changed them"),
        "Give each write to the table its own shard keys, or send the writes one by one in a transaction.",
    )
}

/// Each table that a part of the text names, or reaches through a view, with the position of the name.
pub(super) fn tables_in<'s, 'a>(
    analysis: &'s Analysis<'a>,
    span: Span,
) -> impl Iterator<Item = (usize, &'a Relation)> + use<'s, 'a> {
    let named = span.range().filter_map(|at| Some((at, analysis.notes.tables.get(&at)?.relation)));
    let scans = analysis.scans.iter().filter(move |scan| span.range().contains(&scan.at));
    named.chain(scans.map(|scan| (scan.at, scan.relation)))
}

fn overlap(target: &Relation, read: &Relation) -> bool {
    let has_family = |table: &Relation| !table.parents.is_empty() || !table.children.is_empty();
    let colo = |table: &Relation| table.key().map(|(colo, _)| colo);
    let may_be_related = has_family(target)
        && has_family(read)
        && colo(target) == colo(read)
        && Tables::of(&target.distribution) == Tables::of(&read.distribution);
    target.oid == read.oid || may_be_related || holds(behind_view(read), &target.distribution)
}

fn holds(tables: Tables, distribution: &Distribution) -> bool {
    match distribution {
        Distribution::Sharded { .. } => tables.sharded,
        Distribution::Reference => tables.reference,
        Distribution::Unsharded => tables.unsharded,
    }
}

/// The tables of a view that the analysis does not list: it follows only the sharded ones.
fn behind_view(relation: &Relation) -> Tables {
    match relation.kind {
        RelationKind::View { .. } => Tables { sharded: false, ..relation.on_read.reach.touches() },
        _ => Tables::default(),
    }
}

fn commands(change: &Change) -> &'static [WriteCommand] {
    match change.action {
        Action::Insert { upsert: None, .. } => &[WriteCommand::Insert],
        Action::Insert { .. } => &[WriteCommand::Insert, WriteCommand::Update],
        Action::Update { .. } => &[WriteCommand::Update],
        Action::Delete { .. } => &[WriteCommand::Delete],
        Action::Merge { .. } => &[WriteCommand::Insert, WriteCommand::Update, WriteCommand::Delete],
    }
}
