//! A write to a reference table that every shard runs as it is, with no column read and no table lock added.
//!
//! That takes no privilege beyond the client's, and suits a view and a `WITH` that writes twice. But only the numbers of
//! rows can be compared, so the statement must be sure to store the same on every shard, or else be audited.

use super::changed::{any_pair, tables_in};
use super::parts::Parts;
use super::reference::Copies;
use super::source::SourceRows;
use super::subject::Subject;
use super::text::{Parsed, list};
use super::{Planner, Returning, Scene};
use crate::Outline;
use crate::bind::{Spread, within};
use crate::write_target::reads_clock;
use shardwire_base::error::{Error, Result};
use shardwire_catalog::{Generated, TableColumn, Volatility};
use shardwire_sql::parse::{Action, Span};

#[derive(Debug)]
pub struct Replay {
    /// Sorted by name.
    pub tables: Vec<Copies>,
    /// The rows to insert, if they must be computed once. `sql` then takes their arrays after the write's parameters.
    pub source: Option<SourceRows>,
    pub sql: String,
    /// The tables must be compared afterwards, and this is the refusal for a role that may not read them.
    pub audit: Option<Error>,
}

impl Planner<'_, '_> {
    pub(super) fn replay(&mut self, subject: &Subject) -> Result<Replay> {
        let whole = subject.parsed.query.span;
        let varies = |column: &&TableColumn| column.default_behavior.volatility == Volatility::Volatile;
        if !matches!(subject.change.action, Action::Insert { .. }) {
            return replay(subject, whole, subject.parsed.sql().to_owned());
        }
        if let Some(column) = subject.hidden.iter().copied().find(|column| varies(column) || reads_clock(column)) {
            return Err(subject.hidden_default_refusal(column));
        }
        if let Ok(plain @ Replay { audit: None, .. }) = replay(subject, whole, subject.parsed.sql().to_owned()) {
            return Ok(plain);
        }
        let wanted = subject.target.columns.iter().filter(|it| varies(it) && it.generated != Generated::Expression);
        let (edits, context) = (self.spell_out_defaults(subject, wanted.collect())?, self.context);
        let parsed = Parsed::new(&edits.apply(&subject.parsed.statement()))?;
        let analysis = parsed.analyze(&context)?;
        let subject = Subject::new(&parsed, &analysis, &parsed.query, &context)?;
        if subject.source().is_none() || subject.change.clauses.ignores_given_identity {
            return replay(&subject, parsed.query.span, parsed.sql().to_owned());
        }
        let source = self.source(&subject)?;
        let sql = subject.with_source(&source.select(self.types.len() + 1, &Returning::default()));
        let checked = Span::new(subject.change.target.name_span.start, subject.source_span().start);
        if !subject.is_self_contained(subject.tail()) || !gives_the_same(&subject, checked) {
            return Err(cannot_replay(&subject));
        }
        Ok(Replay { source: Some(source.rows), ..replay(&subject, subject.tail(), sql)? })
    }

    /// Set if the statement uses only reference tables, and its writes must not run one after the other.
    pub(super) fn replay_whole(&self, parts: &Parts, writes: &[&Subject]) -> Option<Replay> {
        let (first, catalog) = (writes.first()?, self.context.catalog);
        let is_plain = |write: &&Subject| !write.is_view() && write.change.clauses.cursor.is_none();
        if !gives_the_same(first, parts.parsed.query.span)
            || !writes.iter().all(is_plain)
            || !any_pair(writes, catalog, |one, other| one.is_entangled_with(other))
        {
            return None;
        }
        let mut tables: Vec<Copies> = writes.iter().map(|write| Copies::audited(write.table)).collect();
        tables.sort_by(|one, other| one.lock.cmp(&other.lock));
        tables.dedup_by(|one, other| one.lock == other.lock);
        Some(Replay { tables, source: None, sql: parts.parsed.sql().to_owned(), audit: Some(cannot_replay(first)) })
    }
}

/// `span` is the part of the subject's text that is left in `sql`.
fn replay(subject: &Subject, span: Span, sql: String) -> Result<Replay> {
    if !gives_the_same(subject, span) || subject.change.clauses.cursor.is_some() {
        return Err(cannot_replay(subject));
    }
    let (analysis, table) = (subject.analysis, subject.table);
    // Another table may change between two shards' snapshots, and a `LIMIT` may pick other rows on each.
    let reads_others = tables_in(analysis, span).any(|(at, _)| at != subject.change.target.name_span.start);
    let picks_rows = analysis.notes.queries.iter().any(|(query, note)| {
        span.contains(*query) && *query != subject.query.span && matches!(note.spread, Spread::Apart)
    });
    let joins = match &subject.change.action {
        Action::Update { from, .. } => !from.is_empty(),
        action => matches!(action, Action::Merge { .. }),
    };
    let trigger_varies = subject
        .commands()
        .iter()
        .any(|&command| table.has_triggers(command) && table.on_write(command).volatility != Volatility::Immutable);
    let audit = (reads_others || picks_rows || joins || trigger_varies).then(|| cannot_replay(subject));
    Ok(Replay { tables: vec![Copies::audited(table)], source: None, sql, audit })
}

/// Whether this part of the text uses only reference tables, and calls nothing that is volatile or depends on its server.
fn gives_the_same(subject: &Subject, span: Span) -> bool {
    let (parsed, notes) = (subject.parsed, &subject.analysis.notes);
    // A change counts as unrepeatable itself, and so does a reference to one.
    let is_change = |at: usize| {
        parsed.changes().any(|query| query.body_span.start == at)
            || !notes.cte_uses_in(Span::new(at, at + 1)).is_empty()
    };
    subject.needs_no_shard(span)
        && within(&notes.unrepeatable, span, |&at| at).iter().all(|&at| is_change(at))
        && !span.range().any(|at| super::reference::depends_on_shard(&parsed.statement(), at))
}

fn cannot_replay(subject: &Subject) -> Error {
    Error::refused(
        format!(
            "this write could store other values in each copy of reference {}, and through a view or with this role's \
             privileges and policies the router cannot compare them",
            subject.table
        ),
        "Compute the values first, and write them as constants.",
    )
}

impl Replay {
    pub(super) fn outline(&self, scene: &Scene) -> Outline {
        let tables = list(self.tables.iter().map(|copies| copies.table.clone()));
        let outline = Outline::new(format!("Write every copy of {tables}")).detail("SQL", &self.sql);
        self.source.iter().map(|source| scene.read(&source.read)).fold(outline, Outline::child)
    }

    pub(super) fn weight(&self) -> usize {
        self.sql.len() + self.source.as_ref().map_or(0, |source| source.read.weight())
    }
}
