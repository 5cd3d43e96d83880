//! How each built-in aggregate splits into steps on the shards and a final one, with the type and, but for floats, the
//! very digits that one Postgres gives.

use self::Operand::Value;
use shardwire_base::type_oid;
use shardwire_catalog::Oid;

/// The aggregates whose results they can aggregate again.
const OWN_COMBINERS: [&str; 8] = ["min", "max", "bool_and", "bool_or", "every", "bit_and", "bit_or", "bit_xor"];

/// What a partial aggregate takes of the client's argument.
#[derive(Clone, Copy)]
pub enum Operand {
    Value,
    Float,
    Square,
}

/// Has the shards compute an aggregate, and returns the column with its results.
type Partial<'p> = &'p mut dyn FnMut(&'static str, Operand) -> String;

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

/// The aggregate that turns several results of a partial one into one, if there is any.
pub fn combiner(partial: &'static str) -> Option<&'static str> {
    match partial {
        "count" | "sum" => Some("sum"),
        _ => OWN_COMBINERS.contains(&partial).then_some(partial),
    }
}

pub fn final_step(name: &str, argument: Oid, partial: Partial) -> Option<String> {
    if let Some(name) = OWN_COMBINERS.into_iter().find(|own| *own == name) {
        return Some(format!("pg_catalog.{name}({})", partial(name, Value)));
    }
    let number = match argument {
        type_oid::INT2 | type_oid::INT4 => Number::Small,
        type_oid::INT8 | type_oid::NUMERIC => Number::Exact,
        type_oid::FLOAT4 | type_oid::FLOAT8 => Number::Float,
        _ => Number::Other,
    };
    let mut total = |function: &'static str, of: Operand| format!("pg_catalog.sum({})", partial(function, of));
    Some(match (name, number) {
        ("count", _) => format!("coalesce({}, 0)::int8", total("count", Value)),
        ("sum", Number::Small) => format!("{}::int8", total("sum", Value)),
        ("sum", _) => total("sum", Value),
        ("avg", Number::Small | Number::Exact) => format!("({} / {})", total("sum", Value), total("count", Value)),
        ("avg", Number::Float) => {
            format!("({} / {}::float8)", total("sum", Operand::Float), total("count", Value))
        }
        ("avg", _) if argument == type_oid::INTERVAL => {
            format!("({} / {}::float8)", total("sum", Value), total("count", Value))
        }
        ("variance" | "var_samp" | "var_pop" | "stddev" | "stddev_samp" | "stddev_pop", _) => {
            let (freedom, is_root) = (usize::from(!name.ends_with("pop")), name.starts_with("stddev"));
            match number {
                Number::Float => float_variance(freedom, is_root, partial),
                Number::Other => return None,
                _ => exact_variance(freedom, is_root, &mut total),
            }
        }
        _ => return None,
    })
}

/// Postgres's own formula, so that the division picks the same scale. The root is taken at that scale too.
fn exact_variance(freedom: usize, is_root: bool, total: Partial) -> String {
    const GUARD_DIGITS: usize = 30;
    let (count, sum) = (total("count", Value), total("sum", Value));
    let squares = total("sum", Operand::Square);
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
fn float_variance(freedom: usize, is_root: bool, partial: Partial) -> String {
    let [count, mean, variance] = ["count", "avg", "var_pop"].map(|function| partial(function, Value));
    let all = format!("pg_catalog.sum({count})::float8");
    let between = format!(
        "(SELECT pg_catalog.sum(n * (m - pg_catalog.sum({count} * {mean}) / {all}) ^ 2) \
         FROM unnest(pg_catalog.array_agg({count}), pg_catalog.array_agg({mean})) AS means(n, m))"
    );
    let root = if is_root { "pg_catalog.sqrt" } else { "" };
    format!("{root}((pg_catalog.sum({count} * {variance}) + {between}) / nullif({all} - {freedom}, 0))")
}
