//! The plan that makes any read exact: the largest parts that shards can compute alone are fetched, and one Postgres
//! runs the rest of the statement over their rows.
//!
//! Each part is tried as a whole query ([`super::reduce`]), then as the rows of a `SELECT` ([`super::select`]), and at
//! last table by table ([`super::table`]). No sharded table may be left in the statement but the target of a write.

use foldhash::{HashMap, HashSet};

use super::text::Text;
use super::walk::{self, Part};
use super::{Planner, semi_join};
use crate::bind::{Var, too_complex, within};
use crate::splice::Edits;
use crate::{Footprint, Transport};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ColoId, KeyType};
use shardwire_base::wire::Column;
use shardwire_sql::parse::{Body, Query, Span};

#[derive(Debug)]
pub struct Final {
    /// Its parameters after the statement's own are the inputs' arrays.
    pub sql: String,
    /// What it still needs: the home shard, or the target of a write.
    pub footprint: Footprint,
    /// In the order of their parameters.
    pub inputs: Vec<Input>,
}

#[derive(Debug)]
pub struct Input {
    /// Its parameters after the statement's own are the filters' arrays.
    pub sql: String,
    pub footprint: Footprint,
    pub transport: Transport,
    pub filters: Vec<Filter>,
    pub size: Size,
    /// The query for its rows in the final statement.
    pub(super) stand_in: String,
}

impl Input {
    pub(super) fn new(sql: String, footprint: Footprint, transport: Transport, size: Size) -> Self {
        let size = if footprint.is_keyed() { Size::Keyed } else { size };
        Self { sql, footprint, transport, filters: Vec::new(), size, stand_in: String::new() }
    }

    /// The positions of all but the samples that narrow nothing, those that are likely small first.
    pub fn needed(inputs: &[Self]) -> Vec<usize> {
        let sources: HashSet<usize> =
            inputs.iter().flat_map(|input| &input.filters).map(|filter| filter.input).collect();
        let mut needed: Vec<usize> =
            (0..inputs.len()).filter(|at| inputs[*at].size != Size::Sample || sources.contains(at)).collect();
        needed.sort_by_key(|&at| inputs[at].size);
        needed
    }
}

/// Keeps the rows whose value is among those of another input's column, if that is fetched first and is small.
#[derive(Debug)]
pub struct Filter {
    pub input: usize,
    pub column: usize,
    /// Set if the filtered column is the key, so that the values also say which shards to ask.
    pub key: Option<(ColoId, KeyType)>,
}

/// What is known of an input while the statement is rewritten.
pub struct Draft {
    pub input: Input,
    /// The input's query without copies of the statement's CTEs, whose names could hide the tables that the copies read.
    pub in_place: String,
    /// The column of the statement whose values each fetched column includes.
    pub provides: Vec<Option<Var>>,
    pub filterable: Option<semi_join::Filterable>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Size {
    /// One column of a table that stays on the home shard, fetched only to narrow other inputs.
    Sample,
    Keyed,
    Limited,
    Filtered,
    Whole,
}

/// Where the rewritten statement runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Site {
    /// On one shard, the home shard if need be.
    One,
    /// On each shard that has rows of a written table.
    Each,
}

pub struct Finisher<'t, 'a, 'p> {
    pub planner: &'t mut Planner<'a, 'p>,
    pub text: &'t Text<'a>,
    pub site: Site,
    pub edits: Edits,
    pub drafts: Vec<Draft>,
    /// By token: whether it is gone from the statement, or never evaluated.
    pub is_moved: Vec<bool>,
    /// For a table or a subquery: the clauses that cut each shard's rows to those that the query around it can reach.
    pub pages: HashMap<Span, String>,
    /// The tokens of the tables and subqueries whose rows a `FOR UPDATE` would lock.
    locked: Vec<usize>,
    /// Subqueries that are left, and that have one answer for the whole statement.
    evaluated_once: Vec<Span>,
    arrays: usize,
}

impl<'a> Planner<'a, '_> {
    pub fn finish(&mut self, text: &Text<'a>, site: Site) -> Result<Final> {
        let is_moved = vec![false; text.whole().end];
        let (edits, drafts, pages, locked, evaluated_once) = Default::default();
        let mut finisher =
            Finisher { planner: self, text, site, edits, drafts, is_moved, pages, locked, evaluated_once, arrays: 0 };
        finisher.query(Part::Derived(&text.query), &text.query)?;
        let footprint = finisher.remainder()?;
        if finisher.planner.types.len() + finisher.arrays > usize::from(u16::MAX) {
            return Err(too_complex());
        }
        let mut inputs = semi_join::add_filters(finisher.drafts, text, finisher.planner.types.len());
        inputs.iter_mut().for_each(|input| input.sql = input.transport.source(&input.sql));
        Ok(Final { sql: finisher.edits.apply(&text.statement()), footprint, inputs })
    }
}

impl Finisher<'_, '_, '_> {
    fn query(&mut self, role: Part, query: &Query) -> Result<()> {
        let note = self.text.note(query)?;
        let is_change = matches!(query.body, Body::Change(_));
        let is_locked = self.is_locked(query.span.start);
        let open = self.planner.probes.open();
        if !is_change
            && !is_locked
            && !self.reduce(role, query)
            && query.locks.is_empty()
            && !self.waits(open)
            && self.note_page(query).is_none()
        {
            self.select_rows(query)?;
        }
        if self.waits(open) {
            return Ok(());
        }
        if !note.is_correlated && !is_change {
            self.evaluated_once.push(query.span);
        }
        let parts = walk::parts(query);
        self.note_locks(query, &parts, is_locked);
        for part in parts {
            match (part, part.query()) {
                (Part::Table(table), _) if !self.is_moved[table.span.start] => self.table(table)?,
                (_, Some(inner)) if !self.is_moved[inner.span.start] => self.query(part, inner)?,
                _ => {}
            }
        }
        self.keep_grouping_legal(query);
        self.ctes(query)
    }

    /// Later ones first, since an earlier one may turn out to be needed by nothing that is left.
    fn ctes(&mut self, query: &Query) -> Result<()> {
        let notes = &self.text.analysis.notes;
        let is_recursive = query.with.as_ref().is_some_and(|with| with.recursive);
        for cte in walk::ctes(query).iter().rev() {
            let is_change = matches!(cte.query.body, Body::Change(_));
            if self.is_moved[cte.span.start] {
                continue;
            }
            if is_recursive || is_change || notes.references(cte.span).iter().any(|&at| !self.is_moved[at]) {
                self.query(Part::Cte(cte), &cte.query)?;
            } else {
                self.moved(cte.span);
            }
        }
        Ok(())
    }

    fn note_locks(&mut self, query: &Query, parts: &[Part], inherits: bool) {
        let locks = |name: Option<&String>| {
            let covers = |tables: &Vec<String>| tables.is_empty() || name.is_none_or(|name| tables.contains(name));
            inherits || query.locks.iter().any(|lock| covers(&lock.tables))
        };
        for part in parts {
            match part {
                Part::Table(table) => {
                    let name = table.alias.as_ref().map_or(Some(&table.name.name), |alias| alias.name.as_ref());
                    self.locked.extend(locks(name).then_some(table.span.start));
                }
                Part::Derived(inner) => self.locked.extend(locks(None).then_some(inner.span.start)),
                _ => {}
            }
        }
    }

    /// Whether a way to fetch a part has asked for a description since `open` were, so that the next need not be tried.
    pub fn waits(&self, open: usize) -> bool {
        self.planner.probes.open() > open
    }

    pub fn is_locked(&self, at: usize) -> bool {
        self.locked.contains(&at)
    }

    pub fn moved(&mut self, span: Span) {
        self.is_moved[span.range()].fill(true);
    }

    /// Adds an input, and returns a query for its rows with its own columns' names, types and collations.
    pub fn add(&mut self, mut draft: Draft) -> String {
        let (sql, transport) = (&draft.in_place, &draft.input.transport);
        let rows = transport.select_as(self.planner.types.len() + self.arrays + 1, true, |_| String::new());
        // The first arm gives no rows, only what the arrays cannot carry.
        let query = format!("SELECT * FROM ({sql}) AS part WHERE false UNION ALL {rows}");
        self.arrays += transport.formats().len();
        draft.input.stand_in = query.clone();
        self.drafts.push(draft);
        query
    }

    /// An input for SQL that was made from this part, if it can stand alone and its rows can be carried.
    pub fn draft(&mut self, part: Span, in_place: String, size: Size) -> Option<(Draft, Vec<Column>)> {
        let (sql, footprint) = self.text.detach(part, in_place.clone())?;
        let columns = self.planner.describe(&sql).filter(|columns| !columns.is_empty())?;
        let transport = Transport::with_casts(&columns, self.planner.context.catalog).ok()?;
        let input = Input::new(sql, footprint, transport, size);
        Some((Draft { input, in_place, provides: Vec::new(), filterable: None }, columns))
    }

    /// What the rewritten statement still needs.
    fn remainder(&self) -> Result<Footprint> {
        let analysis = &self.text.analysis;
        let is_left = |at: &usize| !self.is_moved[*at];
        let target = match &self.text.query.body {
            Body::Change(change) => change.target.name_span,
            _ => Span::default(),
        };
        if analysis.scans.iter().any(|scan| is_left(&scan.at) && !target.range().contains(&scan.at)) {
            return Err(Error::refused(
                "this use of a sharded table is not supported in a statement over several shards",
                "Give the shard key of each table, or split the statement.",
            ));
        }
        let mut footprint = analysis.footprint(target);
        let needs_home = analysis.home.iter().any(is_left);
        if self.site == Site::One {
            footprint.needs_home = needs_home || analysis.home_by_default.iter().any(is_left);
            return Ok(footprint);
        }
        let is_unsteady = |&span: &Span| within(&analysis.notes.unrepeatable, span, |&at| at).iter().any(is_left);
        if needs_home || self.evaluated_once.iter().any(is_unsteady) {
            return Err(Error::refused(
                "a function in this write must be evaluated once or on the home shard, and the write spans shards",
                "Compute its values in a statement of their own, and pass them as parameters.",
            ));
        }
        Ok(footprint)
    }
}
