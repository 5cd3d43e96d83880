//! Writes into the statement the defaults that no shard may fill in by itself: the key, since it picks the shard; the
//! time, since a statement has only one; what only the home shard can compute; and ids that must follow the rows' order.

use super::subject::Subject;
use super::text;
use super::text::Parsed;
use super::{Planner, Write};
use crate::Context;
use crate::splice::Edits;
use crate::write_target::{needs_home, reads_clock};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::Distribution;
use shardwire_catalog::phrases::Phrases;
use shardwire_catalog::{Generated, TableColumn, WriteCommand};
use shardwire_sql::lexer::Statement;
use shardwire_sql::parse::{Action, Assignment, Body, Distinct, Expr, ExprKind, MergeAction, Span};
use shardwire_sql::quote;

pub(super) fn default_sql(column: &TableColumn) -> String {
    format!("({})", column.default.as_deref().unwrap_or("NULL"))
}

/// Collects the edits for one statement.
struct Speller<'a> {
    subject: &'a Subject<'a>,
    /// The columns whose defaults must be spelled out.
    wanted: Vec<&'a TableColumn>,
    /// Those of them that the statement does not list.
    added: Vec<&'a TableColumn>,
    edits: Edits,
}

impl Planner<'_, '_> {
    pub(super) fn spell_out_defaults(&mut self, subject: &Subject, wanted: Vec<&TableColumn>) -> Result<Edits> {
        let Speller { added, edits, .. } =
            spell_out(subject, wanted, || Ok(self.columns(&subject.source_sql())?.len()))?;
        added.into_iter().for_each(|column| self.require_inserting(subject, &column.name));
        Ok(edits)
    }
}

impl Write {
    /// For a statement on a shard whose clock is not the transaction's. `None` if no default there reads the clock.
    pub(crate) fn spell_out_clock_defaults(statement: &Statement, context: &Context) -> Result<Option<String>> {
        if !(0..statement.tokens.len()).any(|at| statement.is_any(at, "insert default")) || statement.is_word(0, "copy")
        {
            return Ok(None);
        }
        let (parsed, mut edits) = (Parsed::new(statement.sql())?, Edits::default());
        let analysis = parsed.analyze(context)?;
        for query in parsed.changes() {
            let subject = Subject::new(&parsed, &analysis, query, context)?;
            let refusal = || {
                let message = format!("a default of {} would read another now() than the transaction's", subject.table);
                Error::refused(message, "Name the table and its columns in the INSERT.")
            };
            if subject.commands().contains(&WriteCommand::Insert) && subject.hidden.iter().copied().any(reads_clock) {
                return Err(refusal());
            }
            let given = subject.target.columns.iter().filter(|column| column.generated != Generated::Expression);
            edits.extend(
                spell_out(&subject, given.filter(|column| reads_clock(column)).collect(), || Err(refusal()))?.edits,
            );
        }
        Ok((!edits.is_empty()).then(|| edits.apply(&parsed.statement())))
    }
}

/// `ask_width` gives the number of columns of the source, where the catalog does not tell.
fn spell_out<'a>(
    subject: &'a Subject<'a>,
    wanted: Vec<&'a TableColumn>,
    ask_width: impl FnOnce() -> Result<usize>,
) -> Result<Speller<'a>> {
    let mut speller = Speller { subject, wanted, added: Vec::new(), edits: Edits::default() };
    if speller.wanted.is_empty() {
        return Ok(speller);
    }
    match &subject.change.action {
        Action::Insert { columns, source, upsert } => {
            let at = subject.source_span().start;
            match (subject.rows(), source) {
                (Some(rows), _) => speller.values(columns, at, rows),
                (None, None) => speller.default_values(subject.source_span()),
                (None, Some(_)) if !columns.is_empty() => speller.query(columns, columns.len()),
                (None, Some(source)) => {
                    let note = subject.analysis.notes.queries.get(&source.span).filter(|note| !note.fields.is_open);
                    speller.query(columns, note.map_or_else(ask_width, |note| Ok(note.fields.list.len()))?)
                }
            }
            upsert.iter().for_each(|upsert| speller.assignments(&upsert.set));
        }
        Action::Update { set, .. } => speller.assignments(set),
        Action::Delete { .. } => {}
        Action::Merge { arms, .. } => {
            arms.iter().for_each(|arm| speller.merge_action(&arm.action));
            let statement = subject.parsed.statement();
            let sources = subject.query.body_span.range().filter_map(|at| statement.after(at, "insert default values"));
            sources.for_each(|end| speller.default_values(Span::new(end - 2, end)));
        }
    }
    Ok(speller)
}

impl<'a> Speller<'a> {
    fn wanted(&self, name: &str) -> Option<&'a TableColumn> {
        self.wanted.iter().find(|column| column.name == name).copied()
    }

    fn assignments(&mut self, set: &[Assignment]) {
        for Assignment { columns, value } in set {
            if let (ExprKind::Default, Some(column)) = (&value.kind, columns.first().and_then(|name| self.wanted(name)))
                // Postgres lets nothing but the word `DEFAULT` be assigned to such a column.
                && column.generated != Generated::IdentityAlways
                // To a view's column that has no default of its own, it assigns NULL.
                && self.subject.note.relation.columns.iter().any(|own| own.name == column.name && own.default.is_some())
            {
                self.edits.replace(value.span, default_sql(column));
            }
        }
    }

    fn merge_action(&mut self, action: &MergeAction) {
        match action {
            MergeAction::Update(set) => self.assignments(set),
            MergeAction::Insert { columns, values } => {
                if let Some(first) = values.first() {
                    self.values(columns, first.span.start.saturating_sub(2), std::slice::from_ref(values));
                }
            }
            MergeAction::Delete | MergeAction::Nothing => {}
        }
    }

    /// `at` is where the source starts.
    fn values(&mut self, listed: &[String], at: usize, rows: &[Vec<Expr>]) {
        let given = self.given(listed, rows.first().map_or(0, Vec::len));
        let mut spelled = Vec::new();
        for (position, column) in
            given.iter().enumerate().filter_map(|(at, name)| Some((at, self.wanted(name)?))).collect::<Vec<_>>()
        {
            let items = rows.iter().filter_map(|row| row.get(position));
            for item in items.filter(|item| matches!(item.kind, ExprKind::Default)) {
                self.edits.replace(item.span, default_sql(column));
            }
            spelled.push(column);
        }
        let more = self.extend_columns(listed, &given, at, spelled);
        let ends = rows.iter().filter_map(|row| Some(row.last()?.span.end)).filter(|_| !more.is_empty());
        ends.for_each(|end| self.edits.insert(end, format!(", {more}")));
    }

    fn default_values(&mut self, span: Span) {
        let values = self.extend_columns(&[], &[], span.start, Vec::new());
        self.edits.replace(span, format!("VALUES ({values})"));
    }

    fn query(&mut self, listed: &[String], width: usize) {
        let span = self.subject.source_span();
        let more = self.extend_columns(listed, &self.given(listed, width), span.start, Vec::new());
        match self.subject.source().map(|source| &source.body) {
            _ if more.is_empty() => {}
            // Only its own select list lets an untyped constant take the type of its column.
            Some(Body::Select(select)) if matches!(select.distinct, Distinct::No) => {
                let comma = if select.items.is_empty() { "" } else { ", " };
                self.edits.insert(select.items_end, format!("{comma}{more}"));
            }
            _ => {
                self.edits.replace(span, format!("SELECT *, {more} FROM ({}) AS given", self.subject.parsed.text(span)))
            }
        }
    }

    fn given(&self, listed: &[String], width: usize) -> Vec<String> {
        match listed {
            [] => self.subject.target.columns.iter().take(width).map(|column| column.name.clone()).collect(),
            _ => listed.to_vec(),
        }
    }

    /// Adds the wanted columns that are not given to the list before `source`. Returns SQL for their values.
    fn extend_columns(
        &mut self,
        listed: &[String],
        given: &[String],
        source: usize,
        spelled: Vec<&TableColumn>,
    ) -> String {
        let added: Vec<&'a TableColumn> =
            self.wanted.iter().filter(|column| !given.contains(&column.name)).copied().collect();
        let overrides = self.subject.parsed.statement().is_word(source.wrapping_sub(3), "overriding");
        let list_end = if overrides { source - 3 } else { source };
        let names = added.iter().map(|column| quote::name(&column.name));
        match listed {
            _ if added.is_empty() => {}
            [] => {
                let names = text::list(given.iter().map(|name| quote::name(name)).chain(names));
                self.edits.insert(list_end, format!("({names})"));
            }
            _ => self.edits.insert(list_end - 1, format!(", {}", text::list(names))),
        }
        if !overrides && added.iter().chain(&spelled).any(|column| column.generated == Generated::IdentityAlways) {
            self.edits.insert(source, "OVERRIDING SYSTEM VALUE");
        }
        self.added.extend(&added);
        text::list(added.into_iter().map(default_sql))
    }
}

impl Subject<'_> {
    /// The columns whose defaults no shard may fill in. `is_alone` says that nothing else in the statement needs the time.
    pub(super) fn central_columns(&self, is_alone: bool) -> Result<Vec<&TableColumn>> {
        let key = self.target.key().map(|(_, key)| key);
        if let Some(key) = key {
            self.check_key_can_be_given(key)?;
        }
        let has_one_clock = is_alone
            && match self.table.distribution {
                Distribution::Sharded { .. } => self.rows().is_some_and(|rows| rows.len() == 1),
                Distribution::Reference => false,
                Distribution::Unsharded => true,
            };
        // SQLAlchemy matches returned ids to its rows by sorting them, so they must rise in the order of the source.
        let draws_in_order = self.key.is_some() && self.returns_in_order() && !self.is_local();
        let is_central = |column: &&TableColumn| {
            key.is_some_and(|key| key.name == column.name)
                || self.key.is_some() && needs_home(column)
                || draws_in_order && column.default_behavior.effects.advances_sequence
                || !has_one_clock && reads_clock(column)
        };
        let given = self.target.columns.iter().filter(|column| column.generated != Generated::Expression);
        Ok(given.filter(is_central).collect())
    }

    fn check_key_can_be_given(&self, key: &TableColumn) -> Result<()> {
        let (what, hint) = match (key.generated, &self.change.action) {
            (Generated::Expression, Action::Insert { .. } | Action::Merge { .. }) => {
                ("is a generated column", "Make the key an ordinary column, and give its value.")
            }
            (Generated::IdentityAlways | Generated::IdentityByDefault, _)
                if self.change.clauses.ignores_given_identity =>
            {
                ("would be replaced under OVERRIDING USER VALUE", "Leave the key out of the inserted columns instead.")
            }
            _ => return Ok(()),
        };
        Err(Error::refused(format!("the shard key \"{}\" of \"{}\" {what}", key.name, self.target.name), hint))
    }
}
