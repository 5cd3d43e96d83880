//! What a schema change needs for the foreign keys across shards, which no shard can validate by itself, and which may
//! be stored as stand-ins that Postgres does not know for foreign keys.

use foldhash::HashSet;

use super::{Text, resolve};
use crate::Context;
use crate::splice::Edits;
use shardwire_base::placement::Distribution;
use shardwire_catalog::{CrossShardKey, KeyKind, Oid, Relation};
use shardwire_sql::lexer::Statement;
use shardwire_sql::quote;
use shardwire_sql::utility::{AddForeignKey, TableAction};

/// An action of `ALTER TABLE` that changes nothing, and locks as `VALIDATE CONSTRAINT` does.
const NO_ACTION: &str = "RESET (shardwire)";

/// The form of a statement that leaves it to the router to validate foreign keys across shards.
#[derive(Debug)]
pub struct LateValidation {
    pub text: Text,
    /// If not, the statement is tried as it is first, since each shard may well have all its rows' parents.
    pub is_required: bool,
    /// The table, if `text` adds to it as `NOT VALID` the foreign keys that the statement adds as valid.
    pub adds_to: Option<Oid>,
    /// The names that the statement gives its new keys, each with whether the key is to be valid.
    pub names: Vec<(String, bool)>,
    /// The ids of the keys in `VALIDATE CONSTRAINT`.
    pub validated: Vec<String>,
    /// Set for a partitioned table, which can have no `NOT VALID` key before Postgres 18: statements that add the keys
    /// to its partitions, whose keys the table then adopts.
    pub on_partitions: Option<Vec<(Oid, String)>>,
    /// Even `text` has each shard validate a foreign key by itself that may refer to other shards.
    pub misses_some: bool,
}

/// The foreign keys across shards that a statement may alter, by their ids.
#[derive(Debug, Default)]
pub struct AlteredKeys {
    /// Their stand-ins must give way to them while it runs.
    pub restored: Vec<String>,
    /// They are valid, and a new type for one of their columns has Postgres validate them again.
    pub retyped: Vec<String>,
}

impl LateValidation {
    fn new() -> Self {
        Self {
            text: Text::Same(String::new()),
            is_required: false,
            adds_to: None,
            names: Vec::new(),
            validated: Vec::new(),
            on_partitions: None,
            misses_some: false,
        }
    }

    /// Notes the foreign keys that an `ALTER TABLE` adds, and returns the edits that make them `NOT VALID`.
    fn add(&mut self, statement: &Statement, table: &Relation, actions: &[TableAction], context: &Context) -> Edits {
        let keys = || {
            actions
                .iter()
                .filter_map(|action| if let TableAction::AddForeignKey(key) = action { Some(key) } else { None })
        };
        let may_span_shards = |key: &AddForeignKey| {
            let distributions = resolve(&key.target, context).map(|parent| (table.distribution, parent.distribution));
            !matches!(
                distributions,
                Some((_, Distribution::Reference) | (Distribution::Unsharded, Distribution::Unsharded))
            )
        };
        // `ADD COLUMN IF NOT EXISTS` skips the column's constraints too.
        let is_skipped = |key: &AddForeignKey| {
            let name = key.column.and_then(|at| statement.name(at));
            name.is_some_and(|name| table.columns.iter().any(|column| column.name == name))
        };
        self.names.extend(keys().filter_map(|key| Some((key.name.clone()?, key.is_valid))));
        let mut edits = Edits::default();
        for key in keys().filter(|key| key.is_valid && may_span_shards(key) && !is_skipped(key)) {
            // A nameless key that the client itself adds as `NOT VALID` could not be told from the others afterwards.
            if keys().any(|other| !other.is_valid && other.name.is_none()) {
                self.misses_some = true;
                continue;
            }
            let named = key.name.as_ref().map(|name| format!("CONSTRAINT {} ", quote::name(name))).unwrap_or_default();
            let action = match key.column {
                None => statement.slice(key.action.range()).to_owned(),
                Some(column) => {
                    let start = key.clause.start + if key.name.is_some() { 2 } else { 0 };
                    let (column, references) = (statement.spelling(column), statement.slice(start..key.clause.end));
                    format!("ADD {named}FOREIGN KEY ({column}) {references}")
                }
            };
            match key.column {
                None => edits.insert(key.action.end, "NOT VALID"),
                Some(_) => {
                    edits.replace(key.clause, "");
                    edits.insert(key.action.end, format!(", {action} NOT VALID"));
                }
            }
            self.adds_to = Some(table.oid);
            if !context.catalog.is_partitioned(table) {
                continue;
            }
            let partitions = context.catalog.partitions(table).into_iter();
            let leaves = partitions.filter(|it| key.column.is_none() && !context.catalog.is_partitioned(it));
            self.on_partitions
                .get_or_insert_default()
                .extend(leaves.map(|it| (it.oid, format!("ALTER TABLE {} {action} NOT VALID", it.sql()))));
            self.misses_some |= key.column.is_some();
        }
        edits
    }
}

pub fn late_validation(
    statement: &Statement,
    table: &Relation,
    actions: &[TableAction],
    context: &Context,
) -> Option<LateValidation> {
    let (mut late, mut changes_types) = (LateValidation::new(), false);
    let mut edits = late.add(statement, table, actions, context);
    let mut keys = context.catalog.cross_shard_keys(table);
    keys.retain(|key| key.parent().is_some() && context.catalog.enforces(key));
    for action in actions {
        match action {
            TableAction::ValidateConstraint(name, span) => {
                if let Some(key) = keys.iter().find(|key| key.name == name) {
                    edits.replace(*span, NO_ACTION);
                    late.validated.push(key.id.clone());
                }
            }
            TableAction::SetType { .. } => changes_types = true,
            TableAction::AttachPartition => late.misses_some |= keys.iter().any(|key| !key.has_stand_in()),
            _ => {}
        }
    }
    let is_useful = !edits.is_empty() || changes_types || late.misses_some;
    (late.is_required, late.text) = (!late.validated.is_empty(), Text::Same(edits.apply(statement)));
    (is_useful && context.map.shard_count() > 1).then_some(late)
}

/// The names in an `ALTER TABLE`.
#[derive(Default)]
struct Mentions {
    all: HashSet<String>,
    /// Those that follow `DROP`, and those that precede `TYPE`.
    dropped: HashSet<String>,
    retyped: HashSet<String>,
}

impl Mentions {
    fn of(statement: &Statement) -> Self {
        let mut mentions = Self::default();
        for (at, name) in (0..statement.tokens.len()).filter_map(|at| Some((at, statement.name(at)?))) {
            let follows = |words: &str| {
                words.rsplit(' ').zip(1..).all(|(word, back)| statement.is_word(at.wrapping_sub(back), word))
            };
            if ["drop", "drop column", "drop if exists", "drop column if exists"].into_iter().any(follows) {
                mentions.dropped.insert(name.to_string());
            }
            if statement.is_word(at + 1, "type")
                || statement.is_word(at + 1, "set") && statement.is_word(at + 2, "data")
            {
                mentions.retyped.insert(name.to_string());
            }
            // The router validates a key without Postgres.
            if !follows("validate constraint") {
                mentions.all.insert(name.into_owned());
            }
        }
        mentions
    }
}

/// It goes by names alone. A key that is restored in vain costs only locks, and Postgres refuses to change what a
/// stand-in uses.
pub fn altered(statement: &Statement, table: &Relation, context: &Context) -> AlteredKeys {
    let (catalog, mut altered) = (context.catalog, AlteredKeys::default());
    if !catalog.has_key_triggers() {
        return altered;
    }
    let (mentions, family) = (Mentions::of(statement), catalog.family(table));
    let has_any = |table: &Relation, columns: &[usize], names: &HashSet<String>| {
        let mut columns = columns.iter().filter_map(|&at| table.columns.get(at));
        family.contains(&table.oid) && columns.any(|column| names.contains(&column.name))
    };
    let tables = family.iter().filter_map(|&oid| catalog.relation_by_oid(oid));
    let mut keys: Vec<CrossShardKey> = tables.flat_map(|table| catalog.cross_shard_keys_around(table)).collect();
    keys.sort_by(|one, other| one.id.cmp(&other.id));
    keys.dedup_by(|one, other| one.id == other.id);
    for key in keys.iter().filter(|key| catalog.enforces(key)) {
        let KeyKind::Foreign { parent, parent_columns, columns, is_validated, has_stand_in } = &key.kind else {
            continue;
        };
        let is_retyped =
            has_any(key.table, columns, &mentions.retyped) || has_any(parent, parent_columns, &mentions.retyped);
        let is_detached = mentions.all.contains("detach") && catalog.is_partitioned(key.table);
        let is_altered = family.contains(&key.table.oid) && (mentions.all.contains(key.name) || is_detached)
            || has_any(key.table, columns, &mentions.dropped);
        altered.restored.extend((*has_stand_in && (is_retyped || is_altered)).then(|| key.id.clone()));
        altered.retyped.extend((*is_validated && is_retyped).then(|| key.id.clone()));
    }
    altered
}
