//! Chooses the form of one `INSERT`, `UPDATE`, `DELETE` or `MERGE`, whose `WITH` clause writes nothing.

use super::defaults::default_sql;
use super::returning::{Order, Returning};
use super::subject::Subject;
use super::text::{Parsed, list};
use super::{Planner, Scene, Step, row_ids};
use crate::bind::{Analysis, Var};
use crate::key_column::KeyColumn;
use crate::{Context, Finish, Footprint, Locality, Outline, clock, shard_list};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::Distribution;
use shardwire_base::sqlstate;
use shardwire_sql::parse::{Action, Expr, ExprKind, MergeAction, Span};

/// The same statement on each shard that has rows to change.
#[derive(Debug)]
pub struct Spread {
    pub statement: Anchored,
    pub returning: Returning,
}

/// A statement that runs where its target's rows are.
#[derive(Debug)]
pub enum Anchored {
    /// Each shard has all that it needs.
    Local { sql: String, footprint: Footprint },
    /// What lies on other shards is gathered first.
    Gathering(Finish),
}

impl<'a> Planner<'a, '_> {
    pub(super) fn change(&mut self, parsed: &Parsed, analysis: &Analysis<'a>) -> Result<Step> {
        let subject = self.subject(parsed, analysis)?;
        if let Some(sql) = self.values_as_query(&subject) {
            let parsed = Parsed::new(&sql)?;
            return self.change(&parsed, &self.analyze(&parsed)?);
        }
        let mut edits = self.spell_out_defaults(&subject)?;
        if let Some((_, key)) = subject.target.key() {
            let is_local = || Ok(Locality::of(parsed.sql(), &self.context())?.is_local);
            edits.extend(row_ids::qualify(&subject, &key.name, is_local)?);
        }
        let spelled = (!edits.is_empty()).then(|| Parsed::new(&edits.apply(&parsed.statement()))).transpose()?;
        let pinned = clock::pin(&spelled.as_ref().unwrap_or(parsed).statement(), self.first_clock_parameter());
        self.uses_clock |= pinned.is_some();
        match pinned.map(|sql| Parsed::new(&sql)).transpose()?.or(spelled) {
            Some(rewritten) => self.choose(&self.subject(&rewritten, &self.analyze(&rewritten)?)?),
            None => self.choose(&subject),
        }
    }

    /// A lone row of `VALUES` may call a function that returns a set, and is then a query in all but its keyword.
    fn values_as_query(&self, subject: &Subject) -> Option<String> {
        let (parsed, Context { catalog, search_path, .. }) = (subject.parsed, self.context);
        let returns_set = |expr: &Expr| match &expr.kind {
            ExprKind::Call(call) => catalog
                .functions(call.name.schema.as_deref(), &call.name.name, search_path)
                .iter()
                .any(|function| function.returns_set),
            _ => false,
        };
        let [row] = subject.rows().filter(|rows| rows.iter().flatten().any(|item| item.any(&returns_set)))? else {
            return None;
        };
        let item = |(item, name): (&Expr, &str)| match subject.target.columns.iter().find(|column| column.name == name)
        {
            Some(column) if matches!(item.kind, ExprKind::Default) => default_sql(column),
            _ => parsed.text(item.span).to_owned(),
        };
        let (items, source) = (list(row.iter().zip(subject.inserted()).map(item)), subject.source_span());
        Some(format!("{} SELECT {items} {}", parsed.between(0, source.start), parsed.between(source.end, parsed.end())))
    }

    pub(super) fn analyze(&self, parsed: &Parsed) -> Result<Analysis<'a>> {
        parsed.analyze(&Context { parameter_types: &[], ..self.context })
    }

    fn subject<'s>(&self, parsed: &'s Parsed, analysis: &'s Analysis<'a>) -> Result<Subject<'s, 'a>> {
        let change = parsed.change()?;
        let name = &change.target.name;
        let target = self.context.catalog.relation(name.schema.as_deref(), &name.name, self.context.search_path);
        let target = target.ok_or_else(|| {
            Error::new(sqlstate::UNDEFINED_TABLE, format!("relation \"{}\" does not exist", name.name))
        })?;
        Ok(Subject { parsed, change, analysis, target })
    }

    fn choose(&mut self, subject: &Subject) -> Result<Step> {
        let Subject { parsed, change, analysis, target } = *subject;
        if target.distribution == Distribution::Reference || analysis.findings.moves_key {
            self.note_blind_write(subject)?;
        }
        if target.distribution == Distribution::Reference {
            return self.reference(subject).map(Step::Reference);
        }
        let Some(key) = self.key_of(subject) else {
            return Ok(Step::Spread(Spread { statement: self.anchor(parsed.sql())?, returning: Returning::default() }));
        };
        let mut returning =
            Returning { checked_key: analysis.findings.moves_key.then(|| key.clone()), order: Order::AsSent };
        let is_local = || Ok::<_, Error>(Locality::of(parsed.sql(), &self.context())?.is_local);
        match &change.action {
            _ if subject.joins_volatile_call() => Err(Error::refused(
                "a volatile function in FROM would give each shard of this write its own value",
                "Call it in a WITH query, and join that.",
            )),
            Action::Merge { .. } if analysis.findings.moves_key => Err(Error::refused(
                format!("MERGE over several shards cannot assign the shard key \"{}\"", key.name),
                "Leave the key out of the UPDATE action's SET list.",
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
            _ => Ok(Step::Spread(Spread { statement: self.anchor(&returning.statement(parsed, change))?, returning })),
        }
    }

    fn insert(&mut self, subject: &Subject, key: KeyColumn, returning: Returning) -> Result<Step> {
        let Subject { parsed, .. } = *subject;
        // `DEFAULT VALUES` is left only if the target is a view, whose defaults are not spelled out.
        let position = subject.source().and_then(|_| subject.inserted().position(|name| name == key.name));
        let position = position.ok_or_else(|| key.unplaced())?;
        if !subject.is_self_contained(Span::new(subject.source_span().end, parsed.end())) {
            return Err(Error::refused(
                "ON CONFLICT or RETURNING of an INSERT over several shards reads a WITH query or a table that is not a \
                 reference table",
                "Compute the value among the inserted columns, and refer to it through EXCLUDED.",
            ));
        }
        match subject.rows() {
            Some(rows) if subject.is_self_contained(subject.source_span()) => {
                self.split(subject, rows, key, position, returning).map(Step::Split)
            }
            _ => self.repartition(subject, key, position, returning).map(Step::Repartition),
        }
    }

    /// The key of a sharded table, or of the one that a view shows, under the name that the target gives it.
    pub(super) fn key_of(&self, subject: &Subject) -> Option<KeyColumn> {
        let name = subject.change.target.name_span;
        let note = subject.analysis.notes.tables.get(&name.start)?;
        let position = (note.vars.start.0..note.vars.end.0).position(|var| note.spread.key(Var(var)).is_some())?;
        let table = subject.analysis.scans_in(name).first()?.relation;
        let mut key = KeyColumn::of(table, self.context.catalog)?;
        key.name.clone_from(&subject.target.columns.get(position)?.name);
        Some(key)
    }

    pub(super) fn anchor(&mut self, sql: &str) -> Result<Anchored> {
        let context = Context { parameter_types: &self.types, ..self.context };
        match Locality::of(sql, &context)? {
            Locality { is_local: true, footprint, .. } => Ok(Anchored::Local { sql: sql.to_owned(), footprint }),
            _ => Finish::around_target(sql, &context, self.probes).map(Anchored::Gathering),
        }
    }
}

impl Anchored {
    pub fn sql(&self) -> &str {
        match self {
            Self::Local { sql, .. } => sql,
            Self::Gathering(finish) => &finish.sql,
        }
    }

    pub fn footprint(&self) -> &Footprint {
        match self {
            Self::Local { footprint, .. } => footprint,
            Self::Gathering(finish) => &finish.footprint,
        }
    }

    pub(super) fn outline(&self, title: &str, scene: &Scene) -> Outline {
        let outline = Outline::new(title)
            .details("Because", self.footprint().reasons(scene.arguments, scene.map))
            .detail("SQL", self.sql());
        match self {
            Self::Local { .. } => outline,
            Self::Gathering(finish) => {
                finish.outlines(scene.arguments, scene.map).into_iter().fold(outline, Outline::child)
            }
        }
    }

    pub(super) fn weight(&self) -> usize {
        match self {
            Self::Local { sql, footprint } => sql.len() + footprint.weight(),
            Self::Gathering(finish) => finish.weight(),
        }
    }
}

impl Spread {
    pub(super) fn outline(&self, scene: &Scene) -> Outline {
        let check = self.returning.checked_key.as_ref().map(|key| format!("each new {} stays on its shard", key.name));
        let shards = shard_list(&self.statement.footprint().shards(scene.arguments, scene.map));
        self.statement.outline(&format!("Write on {shards}"), scene).details("Check", check)
    }
}
