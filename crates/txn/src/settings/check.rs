//! Which values of settings the router accepts.

use super::{CONSISTENT_READS, MULTI_COLO, MULTI_SHARD, REPLICA_READS};
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;

/// Refuses the values under which the router would read a statement or a key differently from Postgres.
pub fn check(name: &str, value: &str) -> Result<()> {
    let one_of = |allowed: &[&str]| allowed.iter().any(|allowed| value.eq_ignore_ascii_case(allowed));
    let invalid = |allowed: &str| {
        let error = Error::new(
            sqlstate::INVALID_PARAMETER_VALUE,
            format!("invalid value for parameter \"{name}\": \"{value}\""),
        );
        Err(error.with_hint(format!("Available values: {allowed}.")))
    };
    match name {
        "standard_conforming_strings" | "array_nulls" if boolean(value) != Some(true) => Err(Error::refused(
            format!("{name} = off is not supported: it changes how shard keys are spelled"),
            format!("Leave {name} on."),
        )),
        "transform_null_equals" if boolean(value) != Some(false) => Err(Error::refused(
            "transform_null_equals = on is not supported: it changes which shards a condition needs",
            "Write IS NULL.",
        )),
        "seed" => Err(Error::refused(
            "a seed for random() cannot follow a client from connection to connection",
            "Call setseed in the transaction that calls random(), on one shard.",
        )),
        CONSISTENT_READS if boolean(value).is_none() => invalid("on, off"),
        REPLICA_READS if boolean(value).is_none() && !one_of(&["default"]) => invalid("on, off, default"),
        MULTI_SHARD | MULTI_COLO if !one_of(&["allow", "warn", "refuse", "default"]) => {
            invalid("allow, warn, refuse, default")
        }
        CONSISTENT_READS | REPLICA_READS | MULTI_SHARD | MULTI_COLO | "shardwire.shard" | "shardwire.sharding_key" => {
            Ok(())
        }
        _ if name.starts_with("shardwire.") => {
            Err(Error::new(sqlstate::UNDEFINED_OBJECT, format!("unrecognized configuration parameter \"{name}\"")))
        }
        _ => Ok(()),
    }
}

pub fn boolean(value: &str) -> Option<bool> {
    let one_of = |words: [&str; 6]| words.iter().any(|word| value.eq_ignore_ascii_case(word));
    let on = one_of(["on", "true", "yes", "1", "t", "y"]);
    (on || one_of(["off", "false", "no", "0", "f", "n"])).then_some(on)
}
