//! A parsed and bound statement, and the questions that the planners of reads ask about its parts.

use std::collections::BTreeSet;

use crate::bind::{self, Analysis, Literals, QueryNote, TableNote, Var};
use crate::splice::Edits;
use crate::transport::holds;
use crate::{Context, Footprint, unreadable};
use shardwire_base::error::{Error, Result};
use shardwire_catalog::{Collation, Function, FunctionKind, Oid, Type, TypeKind};
use shardwire_sql::lexer::{Kind, OwnedStatement, Statement};
use shardwire_sql::parse::{self, Query, Span, Table};
use shardwire_sql::quote;

pub struct Text<'a> {
    owned: OwnedStatement,
    pub query: Query,
    pub analysis: Analysis<'a>,
}

impl<'a> Text<'a> {
    pub fn new(sql: &str, context: &Context<'a>) -> Result<Self> {
        let owned = OwnedStatement::new(sql)?;
        let statement = owned.statement();
        let query = parse::parse(&statement).map_err(|problem| unreadable::refusal(&statement, problem))?;
        let mut analysis = bind::analyze(&statement, &query, context, Literals::ByValue)?;
        match analysis.refusal.take().or_else(|| analysis.physical_refusal()) {
            Some(refusal) if context.map.shard_count() > 1 => Err(refusal),
            _ => Ok(Self { owned, query, analysis }),
        }
    }

    pub fn statement(&self) -> Statement<'_> {
        self.owned.statement()
    }

    pub fn whole(&self) -> Span {
        Span::new(0, self.statement().tokens.len())
    }

    pub fn slice(&self, span: Span) -> &str {
        self.statement().slice(span.range())
    }

    pub fn note(&self, query: &Query) -> Result<&QueryNote> {
        self.analysis.notes.queries.get(&query.span).ok_or_else(|| Error::internal("a query was not bound"))
    }

    /// The CTEs that are defined outside a part and that it needs, outermost first. `None` if evaluating one of them
    /// again could give other rows.
    pub fn outer_ctes(&self, part: Span) -> Option<Vec<(Span, bool)>> {
        let notes = &self.analysis.notes;
        let (mut found, mut pending) = (BTreeSet::new(), vec![part]);
        while let Some(span) = pending.pop() {
            for &(_, cte) in notes.cte_uses_in(span) {
                let cte = notes.ctes.get(cte)?;
                if span.contains(cte.definition) {
                    continue;
                }
                if !cte.is_repeatable {
                    return None;
                }
                if found.insert((cte.definition.start, cte.definition.end, cte.is_recursive)) {
                    pending.push(cte.definition);
                }
            }
        }
        Some(found.into_iter().map(|(start, end, is_recursive)| (Span::new(start, end), is_recursive)).collect())
    }

    /// Makes SQL that came from this part stand alone, and finds the shards that it needs.
    pub fn detach(&self, part: Span, sql: String) -> Option<(String, Footprint)> {
        let ctes = self.outer_ctes(part)?;
        let mut footprint = self.analysis.footprint(part);
        for &(definition, _) in &ctes {
            let more = self.analysis.footprint(definition);
            footprint.scans.extend(more.scans);
            footprint.needs_home |= more.needs_home;
        }
        // A query takes one `WITH` clause, so each further one needs a query around it.
        let mut clauses = self.with_clauses(&ctes);
        let innermost = clauses.pop_if(|_| !begins_with_ctes(&sql)).map_or(String::new(), |clause| clause + " ");
        let opening: String = clauses.iter().map(|clause| format!("{clause} SELECT * FROM (")).collect();
        Some((opening + &innermost + &sql + &") AS part".repeat(clauses.len()), footprint))
    }

    /// As few `WITH` clauses as define these CTEs. A recursive list stays by itself, and no list repeats a name.
    fn with_clauses(&self, ctes: &[(Span, bool)]) -> Vec<String> {
        let (statement, mut clauses, mut names) = (self.statement(), Vec::<String>::new(), BTreeSet::new());
        for &(definition, is_recursive) in ctes {
            let (sql, name) = (self.slice(definition), statement.name(definition.start));
            match clauses.last_mut() {
                _ if is_recursive => {
                    clauses.push(sql.to_owned());
                    names.clear();
                }
                Some(clause) if !names.is_empty() && names.insert(name.clone()) => *clause += &format!(", {sql}"),
                _ => {
                    clauses.push(format!("WITH {sql}"));
                    names = BTreeSet::from([name]);
                }
            }
        }
        clauses
    }

    /// The collation of a text value that is this column or is computed by this part, if it is surely known.
    pub fn collation(&self, column: Option<Var>, part: Span, context: &Context) -> Option<Oid> {
        let (graph, statement) = (&self.analysis.graph, self.statement());
        if let Some(typing) = column.map(|var| graph.typing(var)).filter(|typing| typing.oid != 0) {
            return typing.collation;
        }
        let is_default = |collation: Option<Oid>| collation.is_none_or(|oid| oid == Collation::DEFAULT_OID);
        let names_collation = |at: usize| {
            let follows = |symbol| statement.is_symbol(at.wrapping_sub(1), symbol);
            let is_call = statement.is_symbol(at + 1, "(");
            let may_be_type = follows("::")
                || statement.is_word(at.wrapping_sub(1), "as")
                || follows(".")
                || is_call
                || statement.kind(at + 1) == Some(Kind::String);
            let schema = statement.name(at.wrapping_sub(2)).filter(|_| follows("."));
            let Some(name) = statement.name(at).filter(|_| may_be_type) else {
                return statement.is_word(at, "collate");
            };
            let (catalog, schema, path) = (context.catalog, schema.as_deref(), context.search_path);
            // A user's function may return a domain that has a collation.
            let is_users = |function: &&Function| !function.is_built_in() && function.kind == FunctionKind::Plain;
            catalog.type_named(schema, &name, path).is_some_and(|found| !is_default(found.collation))
                || (is_call && catalog.functions(schema, &name, path).iter().any(is_users))
                || statement.is_word(at, "collate")
        };
        let has_default = |var: Option<Var>| {
            let Some(typing) = var.map(|var| graph.typing(var)) else { return false };
            let has_fields = |inner: &Type| matches!(inner.kind, TypeKind::Composite { .. });
            let found = context.catalog.type_by_oid(typing.oid);
            found.is_some_and(|found| !holds(found, context.catalog, &has_fields)) && is_default(typing.collation)
        };
        let is_plain = self.analysis.notes.uses_in(part).iter().all(|used| has_default(used.var));
        (is_plain && !part.range().any(names_collation)).then_some(Collation::DEFAULT_OID)
    }

    /// SQL for each condition that all rows of a table must meet to matter.
    pub fn conditions_on<'n>(&'n self, note: &'n TableNote) -> impl Iterator<Item = String> + 'n {
        let all_of = |parts: &Vec<Span>| {
            parts.iter().map(|&part| format!("({})", self.slice(part))).collect::<Vec<_>>().join(" AND ")
        };
        let any_of = move |alternatives: &Vec<Vec<Span>>| {
            format!("({})", alternatives.iter().map(all_of).collect::<Vec<_>>().join(" OR "))
        };
        note.filters
            .iter()
            .map(|&filter| format!("({})", self.slice(filter)))
            .chain(note.implied_filters.iter().map(any_of))
    }

    /// Puts a query in the place of a table. `alias` must give it the name that the table has in the statement.
    pub fn replace_table(&self, table: &Table, note: &TableNote, query: &str, alias: &str, edits: &mut Edits) {
        let at = table.span.start;
        if self.statement().is_word(at.wrapping_sub(1), "table") {
            edits.replace(Span::new(at - 1, at), "SELECT * FROM");
        }
        edits.replace(table.span, format!("({query}) {alias}"));
        // A subquery's row is an anonymous record, and a cast alone would turn a NULL one into a row of NULLs.
        let (row, row_type) = (format!("({}.*)", quote::name(note.name(table))), note.relation.sql());
        for &span in self.analysis.notes.row_values_of(table, note) {
            edits.replace(
                span,
                format!("CASE WHEN {row} IS NOT DISTINCT FROM NULL THEN NULL ELSE {row}::{row_type} END"),
            );
        }
        // `schema.table.column` no longer names it.
        const TABLE_AND_COLUMN: usize = 3;
        for used in self.analysis.notes.uses_of(&note.vars).filter(|used| used.span.range().len() > TABLE_AND_COLUMN) {
            edits.replace(Span::new(used.span.start, used.span.end - TABLE_AND_COLUMN), "");
        }
    }
}

fn begins_with_ctes(sql: &str) -> bool {
    OwnedStatement::new(sql).is_ok_and(|owned| {
        let statement = owned.statement();
        (0..statement.tokens.len())
            .find(|&at| !statement.is_symbol(at, "("))
            .is_some_and(|at| statement.is_word(at, "with"))
    })
}
