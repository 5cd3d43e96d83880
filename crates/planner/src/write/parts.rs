//! The parts of a statement, which are the queries of its `WITH` and then its main query, and how they use each other.

use super::subject::Subject;
use super::text::{Parsed, change_of};
use crate::Context;
use crate::bind::Analysis;
use shardwire_base::error::Result;
use shardwire_sql::parse::{Cte, Query, Span};

pub(super) struct Part<'s> {
    /// `None` for the main query.
    pub cte: Option<&'s Cte>,
    pub query: &'s Query,
    /// Without the statement's `WITH` clause.
    pub span: Span,
    pub write: Option<Subject<'s>>,
    /// The token of each reference to another part, and that part.
    pub uses: Vec<(usize, usize)>,
    /// It writes, or uses the rows of a part that does.
    pub follows_write: bool,
}

pub(super) struct Parts<'s> {
    pub parsed: &'s Parsed,
    pub analysis: &'s Analysis<'s>,
    pub list: Vec<Part<'s>>,
}

impl<'s> Parts<'s> {
    /// Finds no uses in a `RECURSIVE` list.
    pub fn new(parsed: &'s Parsed, analysis: &'s Analysis<'s>, context: &Context<'s>) -> Result<Self> {
        let (with, notes) = (parsed.query.with.as_ref(), &analysis.notes);
        let ctes = with.map_or(&[][..], |with| &with.ctes);
        let rest = Span::new(with.map_or(0, |with| with.span.end), parsed.end());
        let queries = ctes.iter().map(|cte| (Some(cte), &cte.query, cte.query.span));
        let used = |&(at, note): &(usize, usize)| {
            let definition = notes.ctes.get(note)?.definition;
            Some((at, ctes.binary_search_by_key(&definition.start, |cte| cte.span.start).ok()?))
        };
        let mut list: Vec<Part> = Vec::new();
        for (cte, query, span) in queries.chain([(None, &parsed.query, rest)]) {
            let write = change_of(query).map(|_| Subject::new(parsed, analysis, query, context)).transpose()?;
            let uses: Vec<_> = notes.cte_uses_in(span).iter().filter_map(used).collect();
            let follows_write =
                write.is_some() || uses.iter().any(|&(_, at)| list.get(at).is_some_and(|part| part.follows_write));
            list.push(Part { cte, query, span, write, uses, follows_write });
        }
        Ok(Self { parsed, analysis, list })
    }

    pub fn main(&self) -> usize {
        self.list.len() - 1
    }

    pub fn writes(&self, among: &[usize]) -> impl Iterator<Item = &Subject<'s>> {
        among.iter().filter_map(|&at| self.list[at].write.as_ref())
    }

    /// The parts that run at all, in the order in which Postgres ends them: each when its rows are first needed, and
    /// after the main query the writes that nothing has read, the last one first.
    pub fn by_demand(&self) -> Vec<usize> {
        let mut order = Vec::new();
        for root in (0..self.list.len()).rev().filter(|&at| at == self.main() || self.list[at].write.is_some()) {
            self.demand(root, &mut order);
        }
        order
    }

    /// Adds a part after those that it uses. A part uses only earlier ones, whose number the caller has bounded.
    pub fn demand(&self, part: usize, order: &mut Vec<usize>) {
        if !order.contains(&part) {
            self.list[part].uses.iter().for_each(|&(_, used)| self.demand(used, order));
            order.push(part);
        }
    }

    pub fn is_split(&self, part: usize) -> bool {
        self.analysis.notes.queries.get(&self.list[part].query.span).is_some_and(|note| note.spread.is_split())
    }
}
