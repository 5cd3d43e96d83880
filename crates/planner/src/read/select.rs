//! Fetches what a `SELECT`'s `FROM` and `WHERE` give, when shards can compute that but not the clauses after it.
//!
//! Those clauses stay in the final statement, and read the fetched columns in place of the tables' own.

use foldhash::{HashMap, HashSet};

use super::finish::{Finisher, Size};
use super::reduce::GATHERED;
use super::text::Text;
use super::walk;
use crate::bind::{QueryNote, Stage, Use, UseKind, Var, item_name};
use crate::splice::Edits;
use crate::transport::lacks_equality;
use shardwire_base::error::Result;
use shardwire_sql::parse::{Body, Expr, ExprKind, Query, Select, Span};
use shardwire_sql::quote;

/// The columns that shards return, and the edits that make the clauses read them.
pub struct Fetch<'t, 'a> {
    pub text: &'t Text<'a>,
    pub note: &'t QueryNote,
    pub select: &'t Select,
    /// The clauses after `WHERE`.
    pub exprs: Vec<&'t Expr>,
    pub edits: Edits,
    /// The parts that shards now evaluate, besides `FROM` and `WHERE`.
    pub moved: Vec<Span>,
    items: Vec<String>,
    names: Vec<String>,
    taken_names: HashSet<String>,
    by_identity: HashMap<String, usize>,
    /// The columns that the shards group by, counted from 1.
    pub grouped: Vec<usize>,
}

impl<'t, 'a> Fetch<'t, 'a> {
    fn new(text: &'t Text<'a>, query: &'t Query, select: &'t Select, note: &'t QueryNote) -> Self {
        let exprs = walk::select_exprs(select).chain(query.order.iter().map(|sort| &sort.expr)).collect();
        let (edits, moved, items, names, taken_names, by_identity, grouped) = Default::default();
        Self { text, note, select, exprs, edits, moved, items, names, taken_names, by_identity, grouped }
    }

    /// The references to this query's own columns.
    pub fn uses_in(&self, span: Span) -> impl Iterator<Item = &'t Use> + use<'t> {
        let level = self.note.level;
        self.text.analysis.notes.uses_in(span).iter().filter(move |used| used.level == level)
    }

    /// Adds a column unless one with this identity is there, and returns its position.
    pub fn column(&mut self, identity: String, sql: &str, name: Option<&str>) -> usize {
        if let Some(&known) = self.by_identity.get(&identity) {
            return known;
        }
        self.items.push(sql.to_owned());
        self.by_identity.insert(identity, self.names.len());
        self.name_next(name)
    }

    /// A column keeps its own name where it can, since a subquery's output may be named after it.
    fn name_next(&mut self, name: Option<&str>) -> usize {
        let own = name.filter(|name| !name.starts_with('#') && self.taken_names.insert((*name).to_owned()));
        self.names.push(own.map_or_else(|| format!("\"#{}\"", self.names.len() + 1), quote::name));
        self.names.len() - 1
    }

    pub fn reference(&self, column: usize) -> String {
        format!("{GATHERED}.{}", self.names[column])
    }

    pub fn used_column(&mut self, used: &Use) -> usize {
        let sql = self.text.slice(used.span);
        let name = self.text.statement().name(used.span.end - 1);
        self.column(used.var.map_or_else(|| sql.to_owned(), identity), sql, name.as_deref())
    }

    /// Makes the clauses read plain columns.
    fn read_columns(&mut self) -> Option<()> {
        for (at, item) in self.select.items.iter().enumerate() {
            if let ExprKind::Star(_, span) = item.expr.kind {
                self.items.push(self.text.slice(span).to_owned());
                let fields = self.note.origins.iter().zip(&self.note.fields.list).filter(|(origin, _)| origin.0 == at);
                let mut outputs = Vec::new();
                for (origin, field) in fields {
                    let column = self.name_next(field.name.as_deref());
                    let column = *self.by_identity.entry(identity(origin.1?)).or_insert(column);
                    outputs.push(format!("{} AS {}", self.reference(column), quote::name(field.name.as_ref()?)));
                }
                self.edits.replace(item.expr.span, outputs.join(", "));
            }
        }
        for expr in self.exprs.clone() {
            for used in self.uses_in(expr.span).filter(|used| used.kind == UseKind::Value) {
                let column = self.used_column(used);
                self.edits.replace(used.span, self.reference(column));
            }
        }
        Some(())
    }

    fn sql(&mut self, is_partial: bool) -> String {
        if self.items.is_empty() {
            self.column(String::new(), if is_partial { "pg_catalog.count(*)" } else { "true" }, None);
        }
        self.grouped.sort_unstable();
        self.grouped.dedup();
        let positions: Vec<String> = self.grouped.iter().map(usize::to_string).collect();
        let group_by = if positions.is_empty() { String::new() } else { format!(" GROUP BY {}", positions.join(", ")) };
        format!("SELECT {} FROM {}{group_by}", self.items.join(", "), self.text.slice(self.select.rows_span))
    }
}

pub fn identity(var: Var) -> String {
    format!("#{}", var.0)
}

impl Finisher<'_, '_, '_> {
    /// Does nothing to a query of another kind.
    pub fn select_rows(&mut self, query: &Query) -> Result<()> {
        let (text, note) = (self.text, self.text.note(query)?);
        let Body::Select(select) = &query.body else { return Ok(()) };
        let fresh = || Fetch::new(text, query, select, note);
        let is_unsure = |expr: &&Expr| has_unsure_names(text, note, expr);
        let is_whole_table = text.statement().is_word(query.body_span.start, "table");
        if note.split_through < Stage::Rows
            || note.is_correlated
            || is_whole_table
            || fresh().exprs.iter().any(is_unsure)
        {
            return Ok(());
        }
        // Only a table that keeps its name can have these added to `GROUP BY`.
        let (exprs, catalog) = (fresh().exprs, self.planner.context.catalog);
        let dependent = text.dependent_columns(select, &exprs, note);
        let mut tables = dependent.chunk_by(|a, b| a.0.span == b.0.span);
        if dependent.iter().any(|&(_, var)| lacks_equality(text.analysis.graph.typing(var).oid, catalog))
            || tables.any(|columns| text.groups_row_value(columns[0].0, &exprs, note))
        {
            return Ok(());
        }
        let (mut partial, open) = (fresh(), self.planner.probes.open());
        let is_split = note.is_grouped && partial.split_aggregates(self.planner).is_some();
        if (is_split && self.fetch(partial, true).is_some()) || self.waits(open) {
            return Ok(());
        }
        let mut plain = fresh();
        if plain.read_columns().is_some() {
            self.fetch(plain, false);
        }
        Ok(())
    }

    fn fetch(&mut self, mut fetch: Fetch, is_partial: bool) -> Option<()> {
        let (text, select) = (self.text, fetch.select);
        // Subqueries that moved into the select list are colocated, and so on the shards of the rows.
        let part = fetch.moved.iter().fold(select.rows_span, |a, b| Span::new(a.start.min(b.start), a.end.max(b.end)));
        let (mut draft, _) = self.draft(part, fetch.sql(is_partial), Size::Whole)?;
        draft.input.footprint.needs_home = false;
        let rows = format!("({}) AS {GATHERED}({})", self.add(draft), fetch.names.join(", "));
        self.replace(Span::new(select.items_end, select.rows_span.end), format!("FROM {rows}"));
        for item in select.items.iter().filter(|item| item.alias.is_none()) {
            if let Some(name) = item_name(item) {
                self.edits.insert(item.expr.span.end, format!("AS {}", quote::name(name)));
            }
        }
        if let Some(group) = &select.group {
            for (_, var) in text.dependent_columns(select, &fetch.exprs, fetch.note) {
                let column = fetch.by_identity.get(&identity(var));
                self.edits.insert(group.end, column.map_or(String::new(), |&at| format!(", {}", fetch.reference(at))));
            }
        }
        fetch.moved.iter().for_each(|&span| self.moved(span));
        self.edits.extend(fetch.edits);
        Some(())
    }
}

/// Whether a name in the expression may mean one of the query's columns without surely doing so.
fn has_unsure_names(text: &Text, note: &QueryNote, expr: &Expr) -> bool {
    let uses = text.analysis.notes.uses_in(expr.span);
    let is_inner_star = |used: &Use| {
        used.kind == UseKind::Part
            && used.span != expr.span
            && text.statement().is_symbol(used.span.end.wrapping_sub(1), "*")
    };
    uses.iter().any(|used| used.level <= note.level && (used.kind == UseKind::Unsure || is_inner_star(used)))
}
