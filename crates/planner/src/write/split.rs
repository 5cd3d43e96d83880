//! `INSERT .. VALUES` under many keys: each shard gets the text of its own rows, and only the parameters that they use.

use foldhash::HashMap;

use super::identity::Identity;
use super::subject::Subject;
use super::text::Parsed;
use super::{Order, Planner, Returning};
use crate::key_column::KeyColumn;
use crate::value::{Form, Found, Source, Value};
use crate::{Arguments, Outline};
use shardwire_base::error::Result;
use shardwire_base::placement::{KeyType, ShardId, ShardMap, ShardSet};
use shardwire_base::wire::Format;
use shardwire_sql::lexer::Kind;
use shardwire_sql::parse::{Expr, ExprKind};
use shardwire_sql::quote;

#[derive(Debug)]
pub struct Split {
    pub key: KeyColumn,
    pub returning: Returning,
    /// It may wait for rows that others have locked.
    pub locks_rows: bool,
    pub identity: Option<Identity>,
    head: Piece,
    rows: Vec<Row>,
    tail: Piece,
}

#[derive(Debug)]
struct Row {
    before_key: Piece,
    key: Piece,
    after_key: Piece,
    /// `None` if Postgres must compute the key.
    constant: Option<Value>,
    /// The key is the default of an identity column.
    draws_identity: bool,
}

/// Text in which parameters can be given new numbers.
#[derive(Debug)]
struct Piece {
    /// Each parameter, counted from 0, after the text before it.
    parts: Vec<(Box<str>, usize)>,
    rest: Box<str>,
}

/// A statement being put together from pieces.
#[derive(Default)]
pub struct Text {
    pub sql: String,
    /// For each of its parameters, the position among the write's own.
    pub parameters: Vec<usize>,
    numbers: HashMap<usize, usize>,
}

/// A row's position in the statement, and its key as text if that was computed and is not NULL.
pub type RoutedRows<'k> = (usize, Option<&'k str>);

impl Planner<'_, '_> {
    pub(super) fn split(
        &self,
        subject: &Subject,
        rows: &[Vec<Expr>],
        key: KeyColumn,
        position: usize,
        returning: Returning,
    ) -> Result<Split> {
        let (parsed, source) = (subject.parsed, subject.source_span());
        let identity = subject.target.key().and_then(|(_, key)| Identity::of(&subject.target, key));
        let row = |items: &Vec<Expr>| {
            let (first, value, last) = (items.first()?, items.get(position)?, items.last()?);
            Some(Row {
                before_key: Piece::new(parsed, first.span.start, value.span.start, ""),
                key: Piece::new(parsed, value.span.start, value.span.end, ""),
                after_key: Piece::new(parsed, value.span.end, last.span.end, ""),
                constant: self.constant(parsed, value, key.key_type),
                draws_identity: identity.as_ref().is_some_and(|identity| identity.default == parsed.text(value.span)),
            })
        };
        let has_key =
            |items: &Vec<Expr>| items.get(position).is_some_and(|value| !matches!(value.kind, ExprKind::Default));
        let rows = rows.iter().map(|items| row(items).filter(|_| has_key(items))).collect::<Option<_>>();
        Ok(Split {
            head: Piece::new(parsed, parsed.query.body_span.start, source.start, " VALUES "),
            rows: rows.ok_or_else(|| key.unplaced())?,
            tail: Piece::new(parsed, source.end, parsed.end(), &returning.sql(subject.change)),
            locks_rows: subject.change.clauses.has_conflict_clause,
            identity,
            key,
            returning,
        })
    }

    /// The value of a key that no cast can change.
    fn constant(&self, parsed: &Parsed, expr: &Expr, key_type: KeyType) -> Option<Value> {
        let (statement, catalog) = (parsed.statement(), self.context.catalog);
        let plain = |source| Some(Value { source, form: Form::Plain });
        let keeps = |oid| KeyType::from_oid(oid) == Some(key_type);
        match (&expr.kind, &expr.args[..]) {
            (&ExprKind::Value(at), _) => match statement.kind(at)? {
                Kind::String => plain(Source::Constant(statement.string(at)?.into())),
                Kind::Integer if key_type == KeyType::Integer => {
                    plain(Source::Constant(statement.spelling(at).as_bytes().into()))
                }
                Kind::Parameter => {
                    let at = statement.parameter(at)?.checked_sub(1)?;
                    plain(Source::Parameter(at))
                        .filter(|_| self.context.parameter_types.get(at).copied().is_some_and(keeps))
                }
                _ => None,
            },
            (ExprKind::Cast(to), [inner]) if !to.has_modifier && !to.is_array => {
                let to = catalog.type_named(to.name.schema.as_deref(), &to.name.name, self.context.search_path)?;
                self.constant(parsed, inner, key_type).filter(|_| keeps(to.oid))
            }
            _ => None,
        }
    }
}

impl Split {
    /// A query with one row for each key that must be computed, if there is any.
    pub fn keys_query(&self) -> Option<Text> {
        let mut text = Text::default();
        for row in self.rows.iter().filter(|row| row.constant.is_none()) {
            text.sql += if text.sql.is_empty() { "VALUES ((" } else { ", ((" };
            match self.identity.as_ref().filter(|_| row.draws_identity) {
                Some(identity) => text.sql += &identity.if_allowed,
                None => text.push(&row.key),
            }
            text.sql.extend([")::", &self.key.type_sql, ")"]);
        }
        (!text.sql.is_empty()).then_some(text)
    }

    /// The identity keys that [`Self::keys_query`] left for the router to draw.
    pub fn missing_identities<'k>(&self, computed: &'k mut [Option<String>]) -> Vec<&'k mut Option<String>> {
        let pairs = self.rows.iter().filter(|row| row.constant.is_none()).zip(computed);
        pairs.filter(|(row, key)| row.draws_identity && key.is_none()).map(|(_, key)| key).collect()
    }

    /// Each row with its shard, which is `None` if it has no usable key. `computed` answers [`Self::keys_query`].
    pub fn place<'k>(
        &self,
        arguments: &Arguments,
        computed: &'k [Option<String>],
        map: &ShardMap,
    ) -> Vec<(Option<ShardId>, RoutedRows<'k>)> {
        let mut computed = computed.iter().map(Option::as_deref);
        let place = |(position, row): (usize, &Row)| match &row.constant {
            Some(value) => (self.shard_of(value, arguments, map), (position, None)),
            None => {
                let text = computed.next().flatten();
                (self.key.shard_of_field(text.map(str::as_bytes), Format::Text, map), (position, text))
            }
        };
        self.rows.iter().enumerate().map(place).collect()
    }

    fn shard_of(&self, value: &Value, arguments: &Arguments, map: &ShardMap) -> Option<ShardId> {
        let mut shard = None;
        value.each(self.key.key_type, arguments, |found| {
            shard = match found {
                Found::Key(key) => self.key.shard_of(&key, map),
                Found::Null => Some(map.shard_of_null(self.key.colo)),
                _ => None,
            };
        });
        shard
    }

    /// The statement that inserts these rows.
    pub fn statement(&self, rows: &[RoutedRows]) -> Text {
        let mut text = Text::default();
        text.push(&self.head);
        for (number, (row, computed)) in (1..).zip(rows.iter().filter_map(|&(at, key)| Some((self.rows.get(at)?, key))))
        {
            text.sql += if number == 1 { "(" } else { ", (" };
            text.push(&row.before_key);
            let start = text.sql.len();
            match row.constant {
                Some(_) => text.push(&row.key),
                None => text.sql += &computed.map_or("NULL".into(), quote::literal),
            }
            let mut value = text.sql.split_off(start);
            if self.returning.order == Order::Marked {
                value = format!("({value})::{}", self.key.type_sql);
            }
            text.sql += &self.returning.marked(&value, itoa::Buffer::new().format(number));
            text.push(&row.after_key);
            text.sql += ") ";
        }
        text.push(&self.tail);
        text
    }

    /// Which shard a computed key picks is not known yet, so each stands for one that no other row has.
    pub(super) fn shards(&self, arguments: &Arguments, map: &ShardMap) -> ShardSet {
        let mut shards: ShardSet = self.place(arguments, &[], map).into_iter().filter_map(|(shard, _)| shard).collect();
        let computed = self.rows.iter().filter(|row| row.constant.is_none()).count();
        let others: Vec<ShardId> =
            map.shards_of(self.key.colo).iter().filter(|&shard| !shards.contains(shard)).collect();
        shards.extend(others.into_iter().take(computed));
        shards
    }

    pub(super) fn weight(&self) -> usize {
        let row =
            |row: &Row| size_of::<Row>() + row.before_key.weight() + 2 * row.key.weight() + row.after_key.weight();
        self.head.weight() + self.rows.iter().map(row).sum::<usize>() + self.tail.weight()
    }

    pub(super) fn outline(&self) -> Outline {
        Outline::new(format!("Insert into {} by {}", self.key.table, self.key.name))
            .detail("Rows", self.rows.len().to_string())
            .details("Keys computed by", self.keys_query().map(|text| text.sql))
    }
}

impl Piece {
    fn new(parsed: &Parsed, first: usize, end: usize, suffix: &str) -> Self {
        let (mut parts, mut start) = (Vec::new(), first);
        for at in first..end {
            if let Some(parameter) = parsed.statement().parameter(at) {
                parts.push((parsed.between(start, at).into(), parameter.saturating_sub(1)));
                start = at + 1;
            }
        }
        Self { parts, rest: [parsed.between(start, end), suffix].concat().into() }
    }

    fn weight(&self) -> usize {
        size_of_val(&self.parts[..]) + self.parts.iter().map(|(text, _)| text.len()).sum::<usize>() + self.rest.len()
    }
}

impl Text {
    fn push(&mut self, piece: &Piece) {
        for (text, parameter) in &piece.parts {
            let number = *self.numbers.entry(*parameter).or_insert_with(|| {
                self.parameters.push(*parameter);
                self.parameters.len()
            });
            self.sql.extend([text, " $", itoa::Buffer::new().format(number), " "]);
        }
        self.sql += &piece.rest;
    }
}
