//! Chooses the form of one `INSERT`, `UPDATE`, `DELETE` or `MERGE`, whose `WITH` clause writes nothing.

use super::amend::Amendments;
use super::as_of::AsOf;
use super::found_keys::FoundKeys;
use super::reference::depends_on_shard;
use super::returning::{Order, Returning};
use super::subject::Subject;
use super::{Planner, Scene, Step};
use crate::key_column::KeyColumn;
use crate::write_target::{needs_home, reads_clock};
use crate::{Context, Finish, Footprint, Locality, Outline, shard_list};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::Distribution;
use shardwire_catalog::{TableColumn, Volatility};
use shardwire_sql::lexer::OwnedStatement;
use shardwire_sql::parse::{Action, ExprKind, MergeAction};

/// The same statement on each shard that has rows to change.
#[derive(Debug)]
pub struct Spread {
    pub statement: Anchored,
    pub returning: Returning,
    pub reach: Reach,
    /// A shard can be rolled back and run it again without anyone noticing.
    pub is_repeatable: bool,
    pub as_of: Option<AsOf>,
}

/// Which of the shards in a statement's footprint run it.
#[derive(Debug)]
pub enum Reach {
    All,
    Keys(FoundKeys),
    /// The one that has the current row of the cursor.
    Cursor,
}

/// A statement that runs where its target's rows are.
#[derive(Debug)]
pub enum Anchored {
    /// Each shard has all that it needs.
    Local { sql: String, footprint: Footprint },
    /// What lies on other shards is gathered first. Then the SQL is amended.
    Gathering(Box<Finish>, Amendments),
}

impl Planner<'_, '_> {
    /// With `lists_rows`, the step also tells which rows it has stored.
    pub(super) fn change(&mut self, subject: &Subject, lists_rows: bool) -> Result<Step> {
        let change = subject.change;
        if subject.table.distribution == Distribution::Reference {
            return self.reference(subject);
        }
        let mut returning = Returning { lists_rows, ..Returning::default() };
        let Some(key) = subject.key.clone() else { return self.spread(subject, returning) };
        if let Some(sql) = super::advisory::with_locks_in_subquery(subject) {
            let (parsed, context) = (super::text::Parsed::new(&sql)?, self.context);
            let analysis = parsed.analyze(&context)?;
            return self.change(&Subject::new(&parsed, &analysis, &parsed.query, &context)?, lists_rows);
        }
        if subject.analysis.findings.moves_key {
            self.check_new_key(subject, &key, &mut returning)?;
        }
        let is_local = || Ok::<_, Error>(Locality::of(subject.parsed.sql(), &self.context())?.is_local);
        match &change.action {
            _ if subject.joins_volatile_call() => Err(Error::refused(
                "a volatile function in FROM would give each shard of this write its own value",
                "Call it in a WITH query, and join that.",
            )),
            Action::Merge { arms, .. }
                if arms.iter().any(|arm| matches!(arm.action, MergeAction::Insert { .. })) && !is_local()? =>
            {
                self.merge(subject, key).map(Step::Repartition)
            }
            Action::Insert { .. } if subject.rows().is_some() || subject.returns_in_order() || !is_local()? => {
                if subject.may_skip_rows() && !change.returning.is_empty() {
                    returning.order = Order::Marked;
                }
                self.insert(subject, key, returning)
            }
            _ => self.spread(subject, returning),
        }
    }

    fn check_new_key(&mut self, subject: &Subject, key: &KeyColumn, returning: &mut Returning) -> Result<()> {
        let catalog = self.context.catalog;
        let mut family = catalog.family(subject.table).into_iter().filter_map(|oid| catalog.relation_by_oid(oid));
        returning.has_parents = family.any(|table| !table.references.is_empty());
        let scans = subject.analysis.scans_in(subject.change.target.name_span);
        returning.has_joined_check =
            subject.is_view() && scans.iter().any(|scan| scan.relation.oid != subject.table.oid);
        returning.checked_key = Some(key.clone());
        match &subject.change.action {
            Action::Merge { .. } => Err(Error::refused(
                format!("MERGE over several shards cannot assign the shard key \"{}\"", key.name),
                "Leave the key out of the UPDATE action's SET list.",
            )),
            Action::Update { set, .. } => {
                let mut uses = subject.analysis.notes.uses_of(&subject.note.vars);
                if uses.any(|used| used.var == subject.key_var()) {
                    return Ok(());
                }
                let mut assigned = set.iter().filter(|it| it.columns.contains(&key.name));
                returning.captures_key =
                    assigned.all(|it| it.columns.len() == 1 && !matches!(it.value.kind, ExprKind::Default));
                match returning.captures_key {
                    true => Ok(()),
                    false => self.require_reading(subject, Some(&key.name), "to check the new shard key"),
                }
            }
            // `ON CONFLICT DO UPDATE` reads the key itself, as part of the unique index.
            _ => Ok(()),
        }
    }

    fn spread(&mut self, subject: &Subject, returning: Returning) -> Result<Step> {
        let captured_key = returning.checked_key.clone().filter(|_| returning.captures_key);
        let amendments = Amendments { source: None, captured_key, suffix: returning.sql(subject.change) };
        let statement = self.anchor(subject.parsed.sql(), amendments)?;
        let reach = match &statement {
            _ if subject.change.clauses.cursor.is_some() => Reach::Cursor,
            Anchored::Local { footprint, .. } if !footprint.is_keyed() => {
                self.found_keys(subject)?.map_or(Reach::All, Reach::Keys)
            }
            _ => Reach::All,
        };
        // A rule's action may change the rows before the statement itself comes to them.
        let as_of = AsOf::of(subject, self.context.catalog).filter(|_| !subject.has_rules());
        let is_repeatable = self.is_repeatable(subject);
        Ok(Step::Spread(Spread { statement, returning, reach, is_repeatable, as_of }))
    }

    /// Whether a rollback undoes all that its statement does. A trigger that waits for a lock could catch the timeout
    /// that is meant for the router.
    pub(super) fn is_repeatable(&self, subject: &Subject) -> bool {
        let effects = &self.effects;
        !effects.advances_sequence
            && !effects.transaction_lock
            && effects.clone().left_on_connection().is_empty()
            && !self.context.catalog.may_wait_in_trigger(subject.table, subject.commands())
    }

    fn insert(&mut self, subject: &Subject, key: KeyColumn, returning: Returning) -> Result<Step> {
        subject.check_hidden_defaults(&self.context)?;
        match (subject.rows(), subject.key_position()) {
            (Some(rows), Some(position))
                if subject.is_self_contained(subject.source_span()) && subject.is_self_contained(subject.tail()) =>
            {
                self.split(subject, rows, key, position, returning).map(Step::Split)
            }
            _ => self.repartition(subject, key, returning).map(Step::Repartition),
        }
    }

    pub(super) fn anchor(&mut self, sql: &str, amendments: Amendments) -> Result<Anchored> {
        match Locality::of(sql, &self.context())? {
            Locality { is_local: true, footprint, .. } => {
                Ok(Anchored::Local { sql: amendments.apply(sql)?, footprint })
            }
            _ => self.gather(sql, amendments),
        }
    }

    pub(super) fn gather(&mut self, sql: &str, amendments: Amendments) -> Result<Anchored> {
        let context = Context { parameter_types: &self.types, ..self.context };
        Ok(Anchored::Gathering(Box::new(Finish::around_target(sql, &context, self.probes)?), amendments))
    }
}

impl Subject<'_> {
    /// A column that a view hides cannot be given a value. So the shard must be able to compute its default, and for the
    /// key come to the value that the router did.
    pub(super) fn check_hidden_defaults(&self, context: &Context) -> Result<()> {
        let varies = |key: &&TableColumn| !is_steady(key, context);
        let column = self.hidden_key.filter(varies).or(self.hidden.iter().copied().find(|column| needs_home(column)));
        column.map_or(Ok(()), |column| Err(self.hidden_default_refusal(column)))
    }

    pub(super) fn hidden_default_refusal(&self, column: &TableColumn) -> Error {
        Error::refused(
            format!("{} hides column \"{}\", whose default must be computed only once", self.target, column.name),
            "Show the column in the view, or insert into the table.",
        )
    }
}

/// Whether a column's default has one value throughout a statement, on every shard.
fn is_steady(column: &TableColumn, context: &Context) -> bool {
    let Some(Ok(default)) = column.default.as_deref().map(OwnedStatement::new) else { return true };
    let default = default.statement();
    let varies = |at: usize| {
        let schema = default.qualifier(at);
        let name = default.name(at).filter(|_| default.is_symbol(at + 1, "("));
        let functions = name.map(|name| context.catalog.functions(schema.as_deref(), &name, &[])).unwrap_or_default();
        functions.iter().any(|it| !it.is_built_in() && it.volatility != Volatility::Immutable)
            || depends_on_shard(&default, at) && !default.is_word(at, "current_setting")
    };
    column.default_behavior.volatility != Volatility::Volatile
        && !reads_clock(column)
        && !(0..default.tokens.len()).any(varies)
}

impl Anchored {
    pub fn footprint(&self) -> &Footprint {
        match self {
            Self::Local { footprint, .. } => footprint,
            Self::Gathering(finish, _) => &finish.footprint,
        }
    }

    pub(super) fn outline(&self, title: &str, scene: &Scene) -> Outline {
        match self {
            Self::Local { sql, footprint } => {
                Outline::new(title).details("Because", footprint.reasons(scene.arguments, scene.map)).detail("SQL", sql)
            }
            Self::Gathering(finish, _) => scene.finish(finish, title),
        }
    }

    pub(super) fn weight(&self) -> usize {
        match self {
            Self::Local { sql, footprint } => sql.len() + footprint.weight(),
            Self::Gathering(finish, amendments) => finish.weight() + amendments.weight(),
        }
    }
}

impl Spread {
    pub(super) fn outline(&self, scene: &Scene) -> Outline {
        let check = self.returning.checked_key.as_ref().map(|key| format!("each new {} stays on its shard", key.name));
        let (shards, keys) = match &self.reach {
            Reach::All => (shard_list(&self.statement.footprint().shards(scene.arguments, scene.map)), None),
            Reach::Keys(found) => ("the shards of its keys".into(), Some(found.sql.clone())),
            Reach::Cursor => ("the shard of the cursor's row".into(), None),
        };
        let outline = self.statement.outline(&format!("Write on {shards}"), scene);
        outline.details("Keys computed by", keys).details("Check", check)
    }
}
