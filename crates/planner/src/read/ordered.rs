//! A query that each shard computes by itself but for `DISTINCT`, `ORDER BY` and `LIMIT`. Shards apply those too, and
//! return the values to sort by as columns after the query's own.

use super::Planner;
use super::text::Text;
use crate::bind::Stage;
use crate::splice::append;
use shardwire_sql::lexer::Kind;
use shardwire_sql::parse::{Body, Count, Expr, ExprKind, Limit, Query, Span};

/// Two counts below this cannot overflow when they are added.
const HUGE: i64 = i64::MAX / 2;

pub struct Ordered<'q> {
    query: &'q Query,
    /// From the body to the end of its clauses.
    pub span: Span,
    /// The query's own columns.
    pub width: usize,
    pub hidden: Vec<&'q Expr>,
    /// The column of each item of `ORDER BY`, and of `DISTINCT ON`.
    pub sorts: Vec<usize>,
    pub distinct_on: Vec<usize>,
}

impl<'q> Ordered<'q> {
    /// `None` for any other query, and until its columns are described.
    pub fn new(text: &Text, query: &'q Query, planner: &mut Planner) -> Option<Self> {
        let note = text.note(query).ok().filter(|note| note.split_through >= Stage::Items && !note.is_correlated)?;
        let span =
            Span::new(query.body_span.start, query.order.last().map_or(query.body_span.end, |last| last.options.end));
        let columns: Vec<String> = match note.fields.has_unknown_names() {
            true => planner
                .describe(&text.detach(query.body_span, text.slice(query.body_span).into())?.0)?
                .into_iter()
                .map(|column| column.name)
                .collect(),
            false => note.fields.list.iter().filter_map(|field| field.name.clone()).collect(),
        };
        let mut this = Self { query, span, width: columns.len(), hidden: vec![], sorts: vec![], distinct_on: vec![] };
        this.sorts = query.order.iter().map(|sort| this.column(text, &sort.expr, &columns)).collect::<Option<_>>()?;
        if let (Body::Select(select), Stage::Items) = (&query.body, note.split_through) {
            this.distinct_on =
                select.distinct.exprs().iter().map(|on| this.column(text, on, &columns)).collect::<Option<_>>()?;
        }
        Some(this)
    }

    fn column(&mut self, text: &Text, expr: &'q Expr, columns: &[String]) -> Option<usize> {
        let statement = text.statement();
        let output = match &expr.kind {
            ExprKind::Value(at) if statement.kind(*at) == Some(Kind::Integer) => {
                Some(statement.spelling(*at).parse::<usize>().ok()?.checked_sub(1).filter(|&at| at < self.width)?)
            }
            ExprKind::Column(parts, _) => columns.iter().position(|column| std::slice::from_ref(column) == parts),
            _ => None,
        };
        if output.is_some() || !matches!(self.query.body, Body::Select(_)) {
            return output;
        }
        self.hidden.push(expr);
        Some(self.width + self.hidden.len() - 1)
    }

    /// The query for each shard, without its `WITH`.
    pub fn sql(&self, text: &Text, limit: &str) -> String {
        let Query { body, body_span, order, locks, .. } = self.query;
        let mut sql = match body {
            Body::Select(select) if !self.hidden.is_empty() => {
                let is_whole_table = text.statement().is_word(body_span.start, "table");
                let head =
                    if is_whole_table { "SELECT *" } else { text.slice(Span::new(body_span.start, select.items_end)) };
                let name = |(at, expr): (usize, &&Expr)| format!("{} AS \"#sort{}\"", text.slice(expr.span), at + 1);
                let hidden = self.hidden.iter().enumerate().map(name).collect::<Vec<_>>().join(", ");
                let comma = if select.items.is_empty() { "" } else { "," };
                format!("{head}{comma} {hidden} FROM {}", text.slice(Span::new(select.rows_span.start, body_span.end)))
            }
            _ => text.slice(*body_span).to_owned(),
        };
        if let (Some(first), Some(last)) = (order.first(), order.last()) {
            append(&mut sql, "ORDER BY");
            append(&mut sql, text.slice(Span::new(first.expr.span.start, last.options.end)));
        }
        append(&mut sql, limit);
        locks.iter().for_each(|lock| append(&mut sql, text.slice(lock.span)));
        sql
    }
}

/// The clause that keeps on each shard all the rows that the limit and the offset could reach.
pub fn pushed_limit(text: &Text, limit: &Limit) -> String {
    let is_steady = |expr: &Expr| {
        text.analysis.notes.is_repeatable(expr.span) && !expr.any(&|inner| matches!(inner.kind, ExprKind::Subquery(..)))
    };
    let count = match &limit.count {
        Some(Count::One) => "1",
        Some(Count::Of(count)) if is_steady(count) => text.slice(count.span),
        _ => return String::new(),
    };
    let total = match limit.offset.as_ref().map(|offset| (offset, text.slice(offset.span))) {
        None => count.to_owned(),
        Some((offset, _)) if !is_steady(offset) => return String::new(),
        Some((_, offset)) => match (count.parse::<i64>(), offset.parse::<i64>()) {
            (Ok(count @ 0..HUGE), Ok(offset @ 0..HUGE)) => (count + offset).to_string(),
            _ => format!(
                "CASE WHEN ({count})::int8 < 0 THEN 0 WHEN ({count})::int8 IS NOT NULL \
                 THEN least(({count})::int8, {HUGE}) + least(greatest(({offset})::int8, 0), {HUGE}) END"
            ),
        },
    };
    if limit.with_ties { format!("FETCH FIRST ({total}) ROWS WITH TIES") } else { format!("LIMIT {total}") }
}
