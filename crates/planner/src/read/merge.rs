//! Plans a read whose shards' rows only need to be put together: concatenated or merged in order, and cut to a page.

use super::Planner;
use super::ordered::{Ordered, pushed_limit};
use super::text::Text;
use crate::bind::{Stage, Var, constant_token};
use crate::{Footprint, Transport};
use shardwire_base::placement::KeyType;
use shardwire_base::type_oid;
use shardwire_catalog::Oid;
use shardwire_sql::lexer::Kind;
use shardwire_sql::parse::{Body, Count, Expr, ExprKind, Sort, Span};

#[derive(Debug)]
pub struct Merge {
    pub sql: String,
    pub footprint: Footprint,
    /// Without any, rows are passed on as they come.
    pub keys: Vec<SortKey>,
    /// With keys: the columns that the client sees, and the binary ones after them that it does not.
    pub width: usize,
    pub hidden: usize,
    pub limit: Option<Number>,
    pub offset: Option<Number>,
    pub locking: Option<Locking>,
}

/// A read that locks a limited number of rows.
#[derive(Debug)]
pub struct Locking {
    /// With the limit as one more parameter.
    pub sql: String,
    pub skips_locked: bool,
    /// Set, in place of sort keys, for an order that only Postgres knows.
    pub ranking: Option<Ranking>,
}

/// A query that takes the hidden columns of rows as arrays, and returns those rows' numbers in order.
#[derive(Debug)]
pub struct Ranking {
    pub sql: String,
    pub transport: Transport,
}

#[derive(Clone, Copy, Debug)]
pub struct SortKey {
    /// Among the hidden columns.
    pub column: usize,
    pub order: Order,
    pub descending: bool,
    pub nulls_first: bool,
}

/// The orders that the router knows exactly, by binary format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    Signed,
    Bytes,
    Float,
    Numeric,
    Interval,
}

#[derive(Clone, Copy, Debug)]
pub enum Number {
    Constant(i64),
    /// Counted from 0, and of an integer type.
    Parameter(usize),
    /// The one element of a `bigint` array that was computed first.
    Computed(usize),
}

impl Planner<'_, '_> {
    /// `None` for a query that needs more, and until its columns are described.
    pub fn merge(&mut self, text: &Text) -> Option<Merge> {
        let query = &text.query;
        text.note(query).ok().filter(|note| note.split_through >= Stage::Distinct && !query.limit.with_ties)?;
        let limit = match &query.limit.count {
            Some(Count::One) => Some(Number::Constant(1)),
            Some(Count::Of(count)) => self.number(text, count)?,
            None => None,
        };
        let offset = query.limit.offset.as_ref().map_or(Some(None), |offset| self.number(text, offset))?;
        let footprint = text.analysis.footprint(text.whole());
        let sql = text.statement().sql().to_owned();
        let mut merge = Merge { sql, footprint, keys: vec![], width: 0, hidden: 0, limit, offset, locking: None };
        if query.order.is_empty() && !query.limit.is_set() {
            return Some(merge);
        }
        let ordered = Ordered::new(text, query, self)?;
        // The client's own columns come in its formats, so one that is sorted by is fetched once more.
        let copied: Vec<usize> = ordered.sorts.iter().copied().filter(|&column| column < ordered.width).collect();
        let with_limit = |limit: &str| shard_sql(text, &ordered, &copied, limit);
        merge.sql = with_limit(&pushed_limit(text, &query.limit));
        if limit.is_some() && !query.locks.is_empty() {
            let sql = with_limit(&format!("LIMIT ${}", self.types.len() + 1));
            let skips_locked = query.locks.iter().all(|lock| lock.skips_locked);
            merge.locking = Some(Locking { sql, skips_locked, ranking: None });
        }
        (merge.width, merge.hidden) = (ordered.width, ordered.hidden.len() + copied.len());
        let mut copies = ordered.hidden.len()..;
        let column = |at: &usize| at.checked_sub(ordered.width).or_else(|| copies.next());
        let columns: Vec<usize> = ordered.sorts.iter().map(column).collect::<Option<_>>()?;
        let sorts = query.order.iter().zip(&ordered.sorts).zip(&columns);
        match sorts.map(|((sort, &at), &column)| self.sort_key(text, &merge.sql, sort, at, column)).collect() {
            Some(keys) => merge.keys = keys,
            None if merge.locking.is_none() => return None,
            None => merge.locking.as_mut()?.ranking = Some(self.ranking(text, &merge, &columns)?),
        }
        Some(merge)
    }

    /// `at` is the value's place among all columns of `sql`, and `column` its place among the hidden ones.
    fn sort_key(&mut self, text: &Text, sql: &str, sort: &Sort, at: usize, column: usize) -> Option<SortKey> {
        let (var, span) = sorted_value(text, sort, at)?;
        let type_oid = match var.map(|var| text.analysis.graph.typing(var).oid).filter(|&oid| oid != 0) {
            Some(known) => self.context.catalog.base_type(known),
            None => self.describe(sql)?.get(at)?.type_oid,
        };
        let is_bytewise = || match &sort.expr.kind {
            ExprKind::Collate(collation) => Some(collation.is_built_in("C") || collation.is_built_in("POSIX")),
            _ => Some(self.context.catalog.collation(text.collation(var, span, &self.context)?)?.orders_by_bytes),
        };
        let (order, descending) = (order(type_oid, is_bytewise)?, sort.descending?);
        Some(SortKey { column, order, descending, nulls_first: sort.nulls_first.unwrap_or(descending) })
    }

    /// `columns` has the hidden column of each item of `ORDER BY`.
    fn ranking(&mut self, text: &Text, merge: &Merge, columns: &[usize]) -> Option<Ranking> {
        let described = self.describe(&merge.sql)?;
        let transport = Transport::new(described.get(merge.width..)?, self.context.catalog).ok()?;
        let names: Vec<String> = (1..=described.len()).map(|number| format!("_{number}")).collect();
        let hidden = &names[merge.width..];
        let sort = |(sort, &at): (&Sort, &usize)| Some(format!("{} {}, ", hidden.get(at)?, text.slice(sort.options)));
        let order: String = text.query.order.iter().zip(columns).map(sort).collect::<Option<_>>()?;
        // The first arm gives no rows, only the collations.
        let sql = format!(
            "SELECT n FROM (SELECT {}, 0 AS n FROM ({}) AS part({}) WHERE false \
             UNION ALL SELECT *, pg_catalog.row_number() OVER () FROM ({}) AS part) AS part ORDER BY {order}n",
            hidden.join(", "),
            merge.sql,
            names.join(", "),
            transport.select(self.types.len() + 1),
        );
        Some(Ranking { sql, transport })
    }

    /// The inner `None` is NULL. The outer one means that Postgres must evaluate it.
    fn number(&self, text: &Text, expr: &Expr) -> Option<Option<Number>> {
        let statement = text.statement();
        let is_other_cast =
            |inner: &Expr| matches!(&inner.kind, ExprKind::Cast(to) if !to.name.name.starts_with("int"));
        if matches!(expr.kind, ExprKind::Null) {
            return Some(None);
        }
        if let (ExprKind::Subscript, Some(&Expr { kind: ExprKind::Value(at), .. })) = (&expr.kind, expr.args.first()) {
            let number = statement.parameter(at)?.checked_sub(1)?;
            return (number >= self.context.parameter_types.len()).then_some(Some(Number::Computed(number)));
        }
        let at = constant_token(expr).filter(|_| !expr.any(&is_other_cast))?;
        Some(Some(match statement.kind(at)? {
            Kind::Integer => Number::Constant(statement.spelling(at).parse().ok()?),
            _ => {
                let number = statement.parameter(at)?.checked_sub(1)?;
                (KeyType::from_oid(*self.types.get(number)?)? == KeyType::Integer)
                    .then_some(Number::Parameter(number))?
            }
        }))
    }
}

fn order(type_oid: Oid, is_bytewise: impl Fn() -> Option<bool>) -> Option<Order> {
    Some(match type_oid {
        // The integers, `date`, `time`, `timestamp` and `timestamptz`.
        type_oid::INT8
        | type_oid::INT2
        | type_oid::INT4
        | type_oid::DATE
        | type_oid::TIME
        | type_oid::TIMESTAMP
        | type_oid::TIMESTAMPTZ => Order::Signed,
        // `bool`, `bytea`, `oid` and `uuid`.
        type_oid::BOOL | type_oid::BYTEA | type_oid::OID | type_oid::UUID => Order::Bytes,
        type_oid::FLOAT4 | type_oid::FLOAT8 => Order::Float,
        type_oid::NUMERIC => Order::Numeric,
        type_oid::INTERVAL => Order::Interval,
        type_oid::TEXT | type_oid::VARCHAR if is_bytewise()? => Order::Bytes,
        _ => return None,
    })
}

/// The column that a sort value is, if it is a plain one, and the part of the text that computes it.
fn sorted_value(text: &Text, sort: &Sort, column: usize) -> Option<(Option<Var>, Span)> {
    let note = text.note(&text.query).ok()?;
    Some(match (&text.query.body, &sort.expr.kind) {
        (Body::Select(_), _) if note.fields.is_open => (None, text.whole()),
        (Body::Select(select), _) if column < note.origins.len() => {
            (note.fields.at(column), select.items.get(note.origins[column].0)?.expr.span)
        }
        (Body::Select(_), ExprKind::Column(_, name)) => (text.analysis.notes.columns.get(&name.start).copied(), *name),
        (Body::Select(_), _) => (None, sort.expr.span),
        _ => (None, text.whole()),
    })
}

fn shard_sql(text: &Text, ordered: &Ordered, copied: &[usize], limit: &str) -> String {
    let with = text.query.with.as_ref().map_or(String::new(), |with| format!("{} ", text.slice(with.span)));
    let sql = ordered.sql(text, limit);
    if copied.is_empty() {
        return with + &sql;
    }
    let last = copied.iter().max().map_or(0, |last| last + 1);
    let names: Vec<String> = (1..=last).map(|number| format!("\"#{number}\"")).collect();
    let copies: Vec<&str> = copied.iter().map(|&column| &*names[column]).collect();
    format!("{with}SELECT *, {} FROM ({sql}) AS sorted({})", copies.join(", "), names.join(", "))
}
