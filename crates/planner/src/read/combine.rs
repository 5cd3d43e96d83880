//! How each built-in aggregate splits into steps on the shards and a final one, with the type and, but for floats, the
//! very digits that one Postgres gives.

use shardwire_base::type_oid;
use shardwire_catalog::Oid;

pub struct Parts<'p> {
    /// SQL for the argument.
    pub value: &'p str,
    pub argument: Oid,
    /// Has the shards compute an aggregate of an expression, and returns the column with its results.
    pub partial: &'p mut dyn FnMut(&str, &str) -> String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Number {
    /// Summed as `bigint`.
    Small,
    /// Summed as `numeric`.
    Exact,
    Float,
    Other,
}

/// Whether the split depends on the argument's type.
pub fn is_typed(name: &str) -> bool {
    matches!(name, "sum" | "avg" | "min" | "max") || name.starts_with("var") || name.starts_with("stddev")
}

pub fn final_step(name: &str, Parts { value, argument, partial }: Parts) -> Option<String> {
    let number = match argument {
        type_oid::INT2 | type_oid::INT4 => Number::Small,
        type_oid::INT8 | type_oid::NUMERIC => Number::Exact,
        type_oid::FLOAT4 | type_oid::FLOAT8 => Number::Float,
        _ => Number::Other,
    };
    let mut total = |function: &str, of: &str| format!("pg_catalog.sum({})", partial(function, of));
    Some(match (name, number) {
        ("count", _) => format!("coalesce({}, 0)::int8", total("count", value)),
        ("sum", Number::Small) => format!("{}::int8", total("sum", value)),
        ("sum", _) => total("sum", value),
        ("avg", Number::Small | Number::Exact) => format!("({} / {})", total("sum", value), total("count", value)),
        ("avg", Number::Float) => {
            format!("({} / {}::float8)", total("sum", &format!("({value})::float8")), total("count", value))
        }
        ("avg", _) if argument == type_oid::INTERVAL => {
            format!("({} / {}::float8)", total("sum", value), total("count", value))
        }
        ("min" | "max" | "bool_and" | "bool_or" | "every" | "bit_and" | "bit_or" | "bit_xor", _) => {
            format!("pg_catalog.{name}({})", partial(name, value))
        }
        ("variance" | "var_samp" | "var_pop" | "stddev" | "stddev_samp" | "stddev_pop", _) => {
            let (freedom, is_root) = (usize::from(!name.ends_with("pop")), name.starts_with("stddev"));
            match number {
                Number::Float => float_variance(value, freedom, is_root, partial),
                Number::Other => return None,
                _ => exact_variance(value, freedom, is_root, &mut total),
            }
        }
        _ => return None,
    })
}

/// Postgres's own formula, so that the division picks the same scale. The root is taken at that scale too.
fn exact_variance(value: &str, freedom: usize, is_root: bool, total: &mut dyn FnMut(&str, &str) -> String) -> String {
    const GUARD_DIGITS: usize = 30;
    let (count, sum) = (total("count", value), total("sum", value));
    let squares = total("sum", &format!("({value})::numeric * ({value})::numeric"));
    let spread = format!("({count} * {squares} - {sum} * {sum})");
    let mut result = format!("({spread} / ({count} * ({count} - {freedom})))");
    if is_root {
        let scale = format!("coalesce(pg_catalog.scale({result}), 0)");
        result =
            format!("pg_catalog.round(pg_catalog.sqrt(pg_catalog.round({result}, {scale} + {GUARD_DIGITS})), {scale})");
    }
    format!("CASE WHEN {count} <= {freedom} THEN NULL WHEN {spread} <= 0 THEN 0 ELSE {result} END")
}

/// Adds the spread within each shard to the spread of their means, since sums of squares would cancel out.
fn float_variance(value: &str, freedom: usize, is_root: bool, partial: &mut dyn FnMut(&str, &str) -> String) -> String {
    let [count, mean, variance] = ["count", "avg", "var_pop"].map(|function| partial(function, value));
    let all = format!("pg_catalog.sum({count})::float8");
    let between = format!(
        "(SELECT pg_catalog.sum(n * (m - pg_catalog.sum({count} * {mean}) / {all}) ^ 2) \
         FROM unnest(pg_catalog.array_agg({count}), pg_catalog.array_agg({mean})) AS means(n, m))"
    );
    let root = if is_root { "pg_catalog.sqrt" } else { "" };
    format!("{root}((pg_catalog.sum({count} * {variance}) + {between}) / nullif({all} - {freedom}, 0))")
}
