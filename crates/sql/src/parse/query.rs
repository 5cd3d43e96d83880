//! The clauses of a query.

use foldhash::HashMap;
use sqlparser::tokenizer::Token;

use super::QUERY_DEPTH;
use super::infix::BindingPower;
use super::reader::{Read, TreeReader, unexpected};
use super::tokens::ends_select_list;
use super::tree::*;

/// What a query adds to the height of the tree.
const QUERY_HEIGHT: usize = 3;
/// This many CTEs count as one level of the tree's height, which bounds the CTEs that a table's name is compared with.
const CTES_PER_LEVEL: usize = 8;

impl TreeReader<'_, '_> {
    pub fn query(&mut self) -> Read<Query> {
        let measure = |reader: &mut Self| reader.measured(|reader| Ok((reader.clauses()?, QUERY_HEIGHT)));
        Ok(self.nested(QUERY_DEPTH, measure)?.0)
    }

    fn clauses(&mut self) -> Read<Query> {
        let start = self.at();
        let with = self.after("with", |reader| reader.with(start))?;
        let mut query = self.set_operations()?;
        if with.is_some() && std::mem::replace(&mut query.with, with).is_some() {
            return unexpected();
        }
        if let Some(order) = self.after("order by", |reader| reader.list(Self::sort))?
            && !std::mem::replace(&mut query.order, order).is_empty()
        {
            return unexpected();
        }
        while self.limit(&mut query.limit)? || self.lock(&mut query.locks)? {}
        query.span = self.since(start);
        Ok(query)
    }

    fn with(&mut self, start: usize) -> Read<With> {
        let recursive = self.word(1) != "as" && self.eat("recursive");
        let ctes = self.list(Self::cte)?;
        self.grown(ctes.len() / CTES_PER_LEVEL)?;
        Ok(With { span: self.since(start), recursive, ctes })
    }

    fn cte(&mut self) -> Read<Cte> {
        let start = self.at();
        let name = self.label()?;
        let columns = if self.word(0) == "as" { Vec::new() } else { self.names()? };
        self.expect("as")?;
        self.eat_any(&["materialized", "not materialized"]);
        let query = self.parenthesized(Self::query)?;
        let body_end = self.at();
        if self.eat_any(&["search depth first by", "search breadth first by"]) {
            self.path_columns()?;
        }
        if self.eat("cycle") {
            self.path_columns()?;
            self.after("to", Self::expr)?;
            self.after("default", Self::expr)?;
            self.after("using", Self::label)?;
        }
        Ok(Cte { span: self.since(start), name, columns, query, tracks_path: self.at() > body_end })
    }

    fn path_columns(&mut self) -> Read<()> {
        self.list(Self::label)?;
        self.expect("set")?;
        self.label().map(drop)
    }

    fn set_operations(&mut self) -> Read<Query> {
        let start = self.at();
        let mut arms = vec![self.arm()?];
        let mut kinds = Vec::new();
        while matches!(self.word(0), "union" | "intersect" | "except") {
            kinds.push(if self.eat("union all") {
                SetKind::Appended
            } else if self.eat_any(&["intersect all", "except all"]) {
                SetKind::Other
            } else {
                self.skip(1);
                self.eat("distinct");
                SetKind::Distinct
            });
            arms.push(self.arm()?);
        }
        let kind = kinds.into_iter().reduce(|a, b| if a == b { a } else { SetKind::Other }).unwrap_or(SetKind::Other);
        match <[Query; 1]>::try_from(arms) {
            Ok([only]) => Ok(only),
            Err(arms) => Ok(self.bare(start, Body::Sets { arms, kind })),
        }
    }

    fn arm(&mut self) -> Read<Query> {
        let start = self.at();
        let body = if *self.peek(0) == Token::LParen {
            return self.parenthesized(Self::query);
        } else if self.eat("select") {
            Body::Select(Box::new(self.select()?))
        } else if self.eat("values") {
            Body::Values(self.list(|reader| reader.parenthesized(Self::exprs))?)
        } else if self.eat("table") {
            Body::Select(Box::new(self.whole_table()?))
        } else {
            Body::Change(Box::new(self.change()?))
        };
        Ok(self.bare(start, body))
    }

    fn bare(&self, start: usize, body: Body) -> Query {
        let span = self.since(start);
        Query { span, with: None, body, body_span: span, order: Vec::new(), limit: Limit::default(), locks: Vec::new() }
    }

    fn whole_table(&mut self) -> Read<Select> {
        let start = self.at();
        let expr = self.node(start, ExprKind::Star(Vec::new(), self.since(start)), Vec::new())?;
        let from = vec![From::Table(self.bare_table()?)];
        let items = vec![Item { expr, alias: None }];
        Ok(Select { items, items_end: start, from, rows_span: self.since(start), ..Select::default() })
    }

    fn select(&mut self) -> Read<Select> {
        let distinct = if self.eat("distinct on") {
            Distinct::On(self.parenthesized(Self::exprs)?)
        } else if self.eat("distinct") {
            Distinct::Rows
        } else {
            self.eat("all");
            Distinct::No
        };
        let has_items = !ends_select_list(self.word(0)) && !matches!(self.peek(0), Token::RParen | Token::EOF);
        let items = if has_items { self.list(Self::item)? } else { Vec::new() };
        let items_end = self.at();
        let from = self.after("from", Self::tables)?.unwrap_or_default();
        let filter = self.after("where", Self::expr)?;
        let rows_span = self.since((items_end + 1).min(self.at()));
        let group = self.after("group by", Self::group_by)?;
        let having = self.after("having", Self::expr)?;
        let windows = self.after("window", |reader| reader.list(Self::named_window))?.unwrap_or_default();
        Ok(Select { distinct, items, items_end, from, filter, rows_span, group, having, windows })
    }

    pub fn item(&mut self) -> Read<Item> {
        let start = self.at();
        if self.take(Token::Mul) {
            let expr = self.node(start, ExprKind::Star(Vec::new(), self.since(start)), Vec::new())?;
            return Ok(Item { expr, alias: None });
        }
        let expr = self.expr()?;
        let is_labelled = self.eat("as") || (matches!(self.peek(0), Token::Word(_)) && !ends_select_list(self.word(0)));
        Ok(Item { expr, alias: if is_labelled { Some(self.label()?) } else { None } })
    }

    fn named_window(&mut self) -> Read<(String, Window)> {
        let name = self.label()?;
        self.expect("as")?;
        Ok((name, self.window_definition()?))
    }

    fn group_by(&mut self) -> Read<Group> {
        self.eat_any(&["all", "distinct"]);
        let mut group = Group::default();
        let elements = self.list(|reader| reader.grouping_element(&mut group, false))?;
        group.common_columns = elements.into_iter().flat_map(HashMap::into_values).collect();
        group.end = self.at();
        Ok(group)
    }

    /// Returns the plain columns that all of the element's sets hold, each with its first token.
    fn grouping_element(&mut self, group: &mut Group, in_set: bool) -> Read<HashMap<Vec<String>, usize>> {
        let (mut common, lists_sets) = (HashMap::default(), self.word(0) == "grouping");
        if (self.peek(0), self.peek(1)) == (&Token::LParen, &Token::RParen) {
            self.skip(2);
        } else if self.eat("grouping sets") || (*self.peek(1) == Token::LParen && self.eat_any(&["rollup", "cube"])) {
            let elements = |reader: &mut Self| reader.list(|reader| reader.grouping_element(group, true));
            let sets = self.nested(QUERY_DEPTH, |reader| reader.parenthesized(elements))?;
            // `ROLLUP` and `CUBE` include the empty set.
            if let Some((first, others)) = sets.split_first().filter(|_| lists_sets) {
                common.clone_from(first);
                common.retain(|name, _| others.iter().all(|set| set.contains_key(name)));
            }
        } else {
            let is_bracketed = *self.peek(0) == Token::LParen;
            let expr = self.expr()?;
            // Here `(a, b)` is a list and not a row.
            let exprs = if is_bracketed && matches!(expr.kind, ExprKind::Row) { expr.args } else { vec![expr] };
            common.extend(exprs.iter().filter_map(|expr| match &expr.kind {
                ExprKind::Column(name, span) => Some((name.clone(), span.start)),
                _ => None,
            }));
            if in_set { &mut group.in_sets } else { &mut group.always }.extend(exprs);
        }
        Ok(common)
    }

    pub fn sort(&mut self) -> Read<Sort> {
        let expr = self.expr()?;
        let start = self.at();
        let descending = match self.after("using", Self::operator)? {
            Some(_) => None,
            None => Some(!self.eat("asc") && self.eat("desc")),
        };
        let nulls_first = if self.eat("nulls first") { Some(true) } else { self.eat("nulls last").then_some(false) };
        Ok(Sort { expr, options: self.since(start), descending, nulls_first })
    }

    /// Reads one limiting clause, if one comes next.
    fn limit(&mut self, limit: &mut Limit) -> Read<bool> {
        if limit.offset.is_none() && self.eat("offset") {
            limit.offset = Some(self.expr()?);
            self.eat_any(&["row", "rows"]);
        } else if limit.count.is_some() {
            return Ok(false);
        } else if self.eat("limit") {
            if !self.eat("all") {
                limit.count = Some(Count::Of(self.expr()?));
            }
        } else if self.eat_any(&["fetch first", "fetch next"]) {
            let is_implied = matches!(self.word(0), "row" | "rows");
            limit.count =
                Some(if is_implied { Count::One } else { Count::Of(self.expr_above(BindingPower::Sign as u8)?) });
            self.eat_any(&["row", "rows"]);
            limit.with_ties = self.eat("with ties");
            self.eat("only");
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    fn lock(&mut self, locks: &mut Vec<Lock>) -> Read<bool> {
        let start = self.at();
        if !self.eat_any(&["for update", "for no key update", "for share", "for key share"]) {
            return Ok(self.eat("for read only"));
        }
        let tables = self.after("of", |reader| reader.list(Self::label))?.unwrap_or_default();
        let skips_locked = !self.eat("nowait") && self.eat("skip locked");
        locks.push(Lock { span: self.since(start), tables, skips_locked });
        Ok(true)
    }
}
