//! What is known of code that cannot be read: Postgres's own functions, and those of common extensions.

use crate::{Effects, Function, Tables, Volatility};

/// Libraries whose functions run no SQL and read no user's table.
const TABLE_FREE_LIBRARIES: &[&str] = &[
    "_int",
    "bloom",
    "btree_gin",
    "btree_gist",
    "citext",
    "cube",
    "dict_int",
    "dict_xsyn",
    "earthdistance",
    "fuzzystrmatch",
    "hll",
    "hstore",
    "insert_username",
    "isn",
    "ltree",
    "moddatetime",
    "pg_stat_statements",
    "pg_trgm",
    "pg_uuidv7",
    "pgcrypto",
    "postgis",
    "seg",
    "unaccent",
    "uuid-ossp",
    "vector",
];

/// Stable functions that differ between shards all the same, since they read the clock or the connection.
const OF_THE_SERVER: &[&str] = &[
    "age",
    "current_database",
    "now",
    "pg_backend_pid",
    "pg_current_xact_id",
    "statement_timestamp",
    "transaction_timestamp",
    "txid_current",
];

pub fn depends_on_server(function: &str) -> bool {
    OF_THE_SERVER.contains(&function)
}

/// Whether a function of this shared library leaves tables alone.
pub fn is_table_free(library: &str) -> bool {
    let file = library.rsplit('/').next().unwrap_or(library);
    let is_version_of =
        |known: &str| file.strip_prefix(known).is_some_and(|rest| rest.is_empty() || rest.starts_with('-'));
    TABLE_FREE_LIBRARIES.iter().any(|known| is_version_of(known))
}

/// Whether what this built-in function may reach depends on which tables exist.
pub fn depends_on_schema(name: &str) -> bool {
    name.contains("_to_xml") || matches!(name, "ts_stat" | "ts_rewrite" | "setval")
}

/// What compiled code does to the session, by its name in SQL or in C.
pub fn effects_of_symbol(symbol: &str) -> Effects {
    let hidden_state = matches!(symbol, "setseed" | "dblink_connect" | "accept_weak_input");
    Effects {
        settings: Vec::from_iter((symbol == "set_limit").then(|| "pg_trgm.similarity_threshold".into())),
        unknown_settings: matches!(symbol, "set_config" | "set_config_by_name"),
        advances_sequence: matches!(symbol, "nextval" | "nextval_oid" | "setval" | "setval_oid" | "setval3_oid"),
        reads_currval: matches!(symbol, "currval" | "currval_oid" | "lastval"),
        hidden_state,
        ..Effects::default()
    }
}

impl Effects {
    /// The home shard keeps all advisory locks, so only code that runs there may use them.
    pub fn uses_advisory_locks(&self) -> bool {
        self.session_lock || self.transaction_lock
    }
}

/// Fills in the reach and effects of a built-in function. `everything` is the distributions that have tables.
pub fn describe_built_in(function: &mut Function, everything: Tables, has_spread_sequences: bool) {
    let name = function.name.as_str();
    let advisory = name.strip_prefix("pg_advisory_").or(name.strip_prefix("pg_try_advisory_"));
    function.effects.transaction_lock = advisory.is_some_and(|rest| rest.starts_with("xact_"));
    function.effects.session_lock = advisory.is_some_and(|rest| !rest.starts_with("xact_"));
    function.effects.notifies = name == "pg_notify";
    function.effects.exports_snapshot = name == "pg_export_snapshot";
    function.effects.merge(&effects_of_symbol(name));
    if name == "setval" {
        function.reach.writes = Tables { sharded: has_spread_sequences, reference: false, unsharded: true };
    } else if depends_on_schema(name) && function.volatility != Volatility::Immutable {
        function.reach.reads = everything;
    } else if name.starts_with("lo_") || matches!(name, "loread" | "lowrite") {
        // Large objects live on the home shard.
        function.reach.reads.unsharded = true;
        function.reach.writes.unsharded = !matches!(name, "lo_get" | "loread");
    }
}

/// How far a built-in function's result may differ between shards that have the same settings.
pub fn variability(function: &Function) -> Volatility {
    let name = function.name.as_str();
    let gives_nothing_new = !function.effects.is_empty()
        || name.starts_with("pg_sleep")
        || name.contains("_trigger") && name != "pg_trigger_depth";
    match function.volatility {
        Volatility::Volatile if !gives_nothing_new || function.effects.exports_snapshot => Volatility::Volatile,
        Volatility::Stable if depends_on_server(name) => Volatility::Stable,
        _ => Volatility::Immutable,
    }
}
