//! Typed values and conditions over the columns in scope. None of them can fail.

use super::Generator;
use super::from::Scope;
use super::tables::Type::{self, Array, Bool, Date, Float, Int, Interval, Json, Key, Numeric, Shop, Text, Time};

#[derive(Clone)]
pub struct Value {
    pub sql: String,
    pub kind: Type,
}

/// The type of `{}`, the expression, and the type of its result.
const FUNCTIONS: &[(Type, &str, Type)] = &[
    (Int, "({} % 3)", Int),
    (Int, "({} + 1)", Int),
    (Int, "abs({} - 3)", Int),
    (Int, "halved({}::bigint)", Int),
    (Int, "({} > 2)", Bool),
    (Shop, "({} + 1)", Shop),
    (Shop, "({} % 4)", Int),
    (Key, "upper({})", Text),
    (Key, "left({}, 2)", Key),
    (Key, "{}::text", Key),
    (Text, "lower({})", Text),
    (Text, "length({})", Int),
    (Text, "({} || '!')", Text),
    (Numeric, "({} * 2)", Numeric),
    (Numeric, "floor({})::int", Int),
    (Float, "({} + 0.5::float8)", Float),
    (Bool, "(NOT {})", Bool),
    (Date, "({} + 3)", Date),
    (Date, "extract(month FROM {})::int", Int),
    (Time, "date_trunc('day', {})", Time),
    (Time, "({} AT TIME ZONE 'Asia/Tokyo')::date", Date),
    (Interval, "({} * 2)", Interval),
    (Json, "({} ->> 'size')", Text),
    (Json, "jsonb_typeof({})", Text),
    (Array, "cardinality({})", Int),
    (Array, "({})[1]", Text),
];

const COMPARISONS: [&str; 7] = ["=", "<>", "<", "<=", ">", ">=", "IS DISTINCT FROM"];

pub fn list(values: &[Value]) -> String {
    values.iter().map(|value| value.sql.as_str()).collect::<Vec<_>>().join(", ")
}

fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

impl Generator {
    /// Keys come up more often than the rest, since plans turn on them.
    pub(super) fn column(&mut self, scope: &Scope) -> Value {
        let key = if self.chance(15) { self.column_of(scope, &[Key, Shop]) } else { None };
        key.unwrap_or_else(|| self.pick(&scope.columns))
    }

    pub(super) fn column_of(&mut self, scope: &Scope, kinds: &[Type]) -> Option<Value> {
        let columns: Vec<_> = scope.columns.iter().filter(|column| kinds.contains(&column.kind)).collect();
        (!columns.is_empty()).then(|| self.pick(&columns).clone())
    }

    pub(super) fn value(&mut self, scope: &Scope) -> Value {
        let column = self.column(scope);
        let Value { sql, kind } = &column;
        let sql = match self.below(20) {
            0..=3 => return self.apply(FUNCTIONS, &column).unwrap_or(column),
            4 => format!("coalesce({sql}, {})", self.constant(*kind)),
            5 => format!("nullif({sql}, {})", self.constant(*kind)),
            6 => format!("CASE WHEN {} THEN {sql} END", self.comparison(scope)),
            _ => return column,
        };
        Value { sql, kind: *kind }
    }

    pub(super) fn value_of(&mut self, scope: &Scope, kind: Type) -> Value {
        self.column_of(scope, &[kind]).unwrap_or_else(|| Value { sql: self.constant(kind), kind })
    }

    /// One of the functions that take the argument's type, if any does.
    pub(super) fn apply(&mut self, functions: &[(Type, &str, Type)], argument: &Value) -> Option<Value> {
        let fitting: Vec<_> = functions.iter().filter(|function| function.0 == argument.kind).collect();
        let &(_, template, kind) = (!fitting.is_empty()).then(|| self.pick(&fitting))?;
        Some(Value { sql: template.replace("{}", &argument.sql), kind })
    }

    pub(super) fn constant(&mut self, kind: Type) -> String {
        let sample = self.pick(kind.samples());
        if matches!(kind, Int | Shop) { sample.to_owned() } else { format!("{}::{}", literal(sample), kind.name()) }
    }

    /// A constant, or a parameter, that takes its type from what it is compared with.
    fn operand(&mut self, kind: Type) -> String {
        let sample = self.pick(kind.samples());
        match self.below(4) {
            0 => {
                self.parameters.push(Some(sample.to_owned()));
                format!("${}", self.parameters.len())
            }
            1 => self.constant(kind),
            _ if matches!(kind, Int | Shop) => sample.to_owned(),
            _ => literal(sample),
        }
    }

    pub(super) fn compare_with_constant(&mut self, value: &Value) -> String {
        format!("{} {} {}", value.sql, self.pick(&COMPARISONS), self.constant(value.kind))
    }

    pub(super) fn comparison(&mut self, scope: &Scope) -> String {
        let column = self.column(scope);
        let Value { sql, kind } = &column;
        match (self.below(10), *kind) {
            (0, _) => format!("{sql} IS {}NULL", self.pick(&["", "NOT ", "NOT "])),
            (1, _) => format!("{sql} {} {}", self.pick(&COMPARISONS), self.value_of(scope, *kind).sql),
            (2, _) => format!("{sql} BETWEEN SYMMETRIC {} AND {}", self.constant(*kind), self.constant(*kind)),
            (3..=5, Text | Key) => format!("{sql} {}", self.pick(&["LIKE '%e%'", "ILIKE 'A%'", "~ '[k-o]'"])),
            (3..=5, Json) => format!("{sql} ? 'size'"),
            (3..=5, Array) => format!("'red' = ANY ({sql})"),
            (3..=5, Bool) => format!("{sql} IS NOT TRUE"),
            _ => self.compare_with_constant(&column),
        }
    }

    fn key_condition(&mut self, scope: &Scope) -> String {
        let Some(Value { sql, kind }) = self.column_of(scope, &[Key, Shop]) else { return self.comparison(scope) };
        match self.below(8) {
            0 | 1 => format!("{sql} IN ({})", self.some(3, |g| g.operand(kind)).join(", ")),
            2 => format!("{sql} NOT IN ({})", self.some(2, |g| g.operand(kind)).join(", ")),
            3 => format!("{sql} = ANY ('{{{}}}')", self.some(3, |g| g.pick(kind.samples())).join(",")),
            4 => format!("{} = {sql}", self.operand(kind)),
            _ => format!("{sql} = {}", self.operand(kind)),
        }
    }

    pub(super) fn condition(&mut self, scope: &Scope) -> String {
        if self.may_nest(40) {
            return self.subquery_condition(scope);
        }
        match self.below(14) {
            0 => format!("({} AND {})", self.condition(scope), self.condition(scope)),
            1 | 2 => format!("({} OR {})", self.condition(scope), self.condition(scope)),
            3 => format!("NOT ({})", self.condition(scope)),
            4..=7 => self.key_condition(scope),
            _ => self.comparison(scope),
        }
    }

    fn subquery_condition(&mut self, outer: &Scope) -> String {
        let Value { sql, kind } = self.column(outer);
        let not = self.pick(&["", "NOT "]);
        let is_correlated = self.chance(30);
        let (rest, inner) = if is_correlated { self.correlated(outer) } else { self.filtered_table(kind) };
        let other = self.value_of(&inner, kind).sql;
        match self.below(7) {
            0 | 1 if is_correlated => format!("{not}EXISTS (SELECT 1 {rest})"),
            0..=2 => format!("{sql} {not}IN (SELECT {other} {rest})"),
            3 => format!("{sql} {} (SELECT {other} {rest})", self.pick(&["= ANY", "< ANY", ">= ALL", "<> ALL"])),
            4 => format!("{sql} >= (SELECT {other} {rest} ORDER BY 1 LIMIT 1 OFFSET {})", self.below(4)),
            5 => format!("(SELECT count(*) {rest}) > {}", self.below(3)),
            _ => format!("({not}EXISTS (SELECT {other} {rest}))"),
        }
    }

    pub(super) fn scalar_subquery(&mut self, outer: &Scope) -> Value {
        let (rest, inner) = if self.chance(60) { self.correlated(outer) } else { self.filtered_table(Int) };
        let Value { sql, kind } = self.exact_aggregate(&inner);
        Value { sql: format!("(SELECT {sql} {rest})"), kind }
    }
}
