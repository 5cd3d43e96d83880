//! Aggregates, groups and windows whose results do not depend on the order in which rows arrive.

use super::Generator;
use super::expression::{Value, list};
use super::from::Scope;
use super::query::Query;
use super::tables::Type::{
    self, Array, Bool, Date, Float, Inexact, Int, Interval, Key, Mood, Numeric, Shop, Text, Time,
};

/// These can be window functions too.
const PLAIN: &[(Type, &str, Type)] = &[
    (Int, "sum({}::int)", Int),
    (Int, "min({})", Int),
    (Int, "max({})", Int),
    (Int, "bit_or({})", Int),
    (Int, "sum_of_squares({}::bigint % 100)", Int),
    (Shop, "max({})", Shop),
    (Key, "min({})", Key),
    (Numeric, "sum({})", Numeric),
    (Numeric, "max({})", Numeric),
    (Float, "sum({})", Float),
    (Float, "min({})", Float),
    (Text, "min({})", Text),
    (Text, "max({})", Text),
    (Bool, "bool_and({})", Bool),
    (Bool, "bool_or({})", Bool),
    (Bool, "every({})", Bool),
    (Date, "max({})", Date),
    (Time, "min({})", Time),
    (Interval, "sum({})", Interval),
    (Interval, "max({})", Interval),
    (Mood, "max({})", Mood),
    (Array, "min({})", Array),
];

const SORTING: &[(Type, &str, Type)] = &[
    (Int, "sum(DISTINCT {}::int)", Int),
    (Int, "percentile_disc(0.5) WITHIN GROUP (ORDER BY {})", Int),
    (Int, "percentile_cont(0.5) WITHIN GROUP (ORDER BY {})", Float),
    (Key, "string_agg(DISTINCT {}, ',')", Text),
    (Text, "array_agg(DISTINCT {}::text)", Array),
    (Text, "string_agg({}, '/' ORDER BY {} DESC)", Text),
    (Mood, "mode() WITHIN GROUP (ORDER BY {})", Mood),
    (Date, "percentile_disc(0.25) WITHIN GROUP (ORDER BY {} DESC)", Date),
];

const DIVIDING: &[(Type, &str, Type)] = &[
    (Int, "avg({})", Inexact),
    (Int, "avg(DISTINCT {})", Inexact),
    (Int, "var_samp({})", Inexact),
    (Int, "stddev_pop({})", Inexact),
    (Shop, "avg({})", Inexact),
    (Shop, "sum({})", Inexact),
    (Numeric, "avg({})", Inexact),
    (Numeric, "var_pop({})", Inexact),
    (Numeric, "stddev({})", Inexact),
    (Float, "avg({})", Inexact),
    (Float, "variance({})", Inexact),
    (Interval, "avg({})", Inexact),
];

const FRAMES: [&str; 4] =
    ["", "", " GROUPS BETWEEN 1 PRECEDING AND CURRENT ROW", " RANGE BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING"];

impl Generator {
    fn call(&mut self, functions: &[(Type, &str, Type)], scope: &Scope) -> Value {
        let argument = self.value(scope);
        let call = self.apply(functions, &argument);
        let Value { sql, kind } = call.unwrap_or(Value { sql: format!("count({})", argument.sql), kind: Int });
        Value { sql: sql + &self.maybe(15, |g| format!(" FILTER (WHERE {})", g.comparison(scope))), kind }
    }

    pub(super) fn exact_aggregate(&mut self, scope: &Scope) -> Value {
        match self.below(12) {
            0 | 1 => Value { sql: "count(*)".to_owned(), kind: Int },
            2 => Value { sql: format!("count(DISTINCT {})", self.value(scope).sql), kind: Int },
            3 => self.call(SORTING, scope),
            4 => Value { sql: format!("(count(*) - count({}))", self.value(scope).sql), kind: Int },
            5 => {
                let Value { sql, kind } = self.call(PLAIN, scope);
                Value { sql: format!("coalesce({sql}, {})", self.constant(kind)), kind }
            }
            _ => self.call(PLAIN, scope),
        }
    }

    /// Only a query at the top may show averages and variances.
    pub(super) fn grouped(&mut self, rest: &str, scope: &Scope, is_top: bool) -> Query {
        let mut keys = if self.chance(25) { Vec::new() } else { self.some(2, |g| g.value(scope)) };
        keys.dedup_by(|a, b| a.sql == b.sql);
        let mut outputs = keys.clone();
        let grouping = if keys.is_empty() { String::new() } else { self.grouping(&keys, scope, &mut outputs) };
        for _ in 0..=self.below(3) {
            outputs.push(if is_top && self.chance(30) {
                self.call(DIVIDING, scope)
            } else {
                self.exact_aggregate(scope)
            });
        }
        if self.chance(8) {
            let order = self.exact_aggregate(scope).sql;
            outputs.push(Value { sql: format!("rank() OVER (ORDER BY {order} DESC)"), kind: Int });
        }
        let having = self.maybe(25, |g| {
            let aggregate = g.exact_aggregate(scope);
            format!(" HAVING {}", g.compare_with_constant(&aggregate))
        });
        let mut query = Query::select("", &outputs, &format!("{rest}{grouping}{having}"));
        if query.sql.contains("GROUPING(") && (rest.contains("WHERE") || rest.contains("AND")) {
            // Postgres 15 misplaces the total when it sorts by a grouping column that a condition makes constant.
            query.sql = format!("SELECT * FROM ({} OFFSET 0) {}", query.sql, self.alias());
        }
        query
    }

    fn grouping(&mut self, keys: &[Value], scope: &Scope, outputs: &mut Vec<Value>) -> String {
        let all = list(keys);
        let hides_aliases = scope.columns.iter().any(|column| column.sql.ends_with(".c0"));
        let sets = match self.below(20) {
            0 => format!("ROLLUP ({all})"),
            1 => format!("CUBE ({all})"),
            2 => format!("GROUPING SETS (({all}), ())"),
            3..=6 => return format!(" GROUP BY {}", ["1", "2"][..keys.len()].join(", ")),
            7 | 8 if !hides_aliases => return format!(" GROUP BY {}", ["c0", "c1"][..keys.len()].join(", ")),
            _ => return format!(" GROUP BY {all}"),
        };
        // It tells a total from the group of NULLs.
        outputs.push(Value { sql: format!("GROUPING({all})"), kind: Int });
        format!(" GROUP BY {sets}")
    }

    pub(super) fn window(&mut self, scope: &Scope) -> Value {
        let partition = self.maybe(65, |g| format!("PARTITION BY {} ", g.column(scope).sql));
        let order = format!("ORDER BY {}{}", self.value(scope).sql, self.direction());
        let total_order = format!("{order}, {}", list(&scope.identity));
        let (Value { sql, kind }, order) = match self.below(6) {
            0 => (Value { sql: self.pick(&["rank()", "dense_rank()"]).to_owned(), kind: Int }, order),
            1 => (Value { sql: self.pick(&["row_number()", "ntile(3)"]).to_owned(), kind: Int }, total_order),
            2 => {
                let (function, Value { sql, kind }) = (self.pick(&["lag", "lead", "first_value"]), self.column(scope));
                (Value { sql: format!("{function}({sql})"), kind }, total_order)
            }
            3 => (self.call(PLAIN, scope), String::new()),
            _ => (self.call(PLAIN, scope), order + self.pick(&FRAMES)),
        };
        Value { sql: format!("{sql} OVER ({partition}{order})"), kind }
    }
}
