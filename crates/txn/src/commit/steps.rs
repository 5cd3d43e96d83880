//! The SQL of a commit over several shards. Each connection prepares it once, since parsing and planning it would cost
//! the shard more than running it.

/// The value of `synchronous_commit` that is durable, and no weaker than the client's.
macro_rules! durable_level {
    () => {
        "CASE pg_catalog.current_setting('synchronous_commit') WHEN 'remote_apply' THEN 'remote_apply' ELSE 'on' END"
    };
}

/// The notifications that the transaction has held, as JSON, or else ''.
macro_rules! held_notifications {
    () => {
        "CASE pg_catalog.current_setting('shardwire.notifications', true) WHEN '0' THEN '' \
         ELSE shardwire.take_notifications() END"
    };
}

/// Deferred triggers may notify, so a second round collects what the first has held.
pub const RUN_DEFERRED: [&str; 4] = [
    "SET LOCAL shardwire.notifications = 0",
    "SET CONSTRAINTS ALL IMMEDIATE",
    "SET CONSTRAINTS ALL IMMEDIATE",
    "SET LOCAL jit = off",
];

/// The same where only the router's own triggers are expected. One that a migration has just added must not wait for a
/// lock without end, since no deadlock is detected once another shard has prepared.
pub const RUN_OWN_DEFERRED: [&str; 3] = [
    "SELECT pg_catalog.set_config('shardwire.notifications', '0', true), pg_catalog.set_config('lock_timeout', '5s', true)",
    "SET CONSTRAINTS ALL IMMEDIATE",
    "SET CONSTRAINTS ALL IMMEDIATE",
];

/// A vote. Its last column but one has the statements that close the cursors `WITH HOLD` of this transaction.
pub const STATE: &str = concat!(
    "SELECT pg_catalog.pg_current_xact_id_if_assigned() IS NOT NULL, \
     pg_catalog.current_setting('max_prepared_transactions'), pg_catalog.current_setting('transaction_read_only'), \
     EXISTS (SELECT FROM pg_catalog.pg_foreign_table), \
     pg_catalog.array_to_string(ARRAY(SELECT pg_catalog.format('CLOSE %I', name) FROM pg_catalog.pg_cursors \
         WHERE is_holdable AND creation_time >= pg_catalog.now()), '; '), ",
    held_notifications!()
);

/// NULL if the transaction used no foreign table, or else whether it wrote one. Such a write takes no transaction id.
pub const FOREIGN_WRITE: &str = "SELECT pg_catalog.bool_or(mode <> 'AccessShareLock') \
    FROM pg_catalog.pg_locks JOIN pg_catalog.pg_foreign_table ON ftrelid = relation \
    WHERE pid = pg_catalog.pg_backend_pid()";

/// Whether the schema has a user's deferrable trigger or constraint, or a function that may declare a cursor `WITH HOLD`.
pub const HAS_DEFERRED_WORK: &str = "SELECT EXISTS (SELECT FROM pg_catalog.pg_trigger \
        JOIN pg_catalog.pg_class c ON c.oid = tgrelid \
        WHERE tgdeferrable AND tgenabled <> 'D' AND relnamespace <> 'shardwire'::pg_catalog.regnamespace) \
    OR EXISTS (SELECT FROM pg_catalog.pg_proc WHERE oid >= 16384 AND prosrc ~* E'with\\\\s+hold')";

/// Keeps the client's settings from cutting the coordinator's steps short, or from making them less than durable. A
/// client can have plans and parameters sent to it as notices, and those would reveal the cluster's secret.
pub const BECOME_COORDINATOR: &str = concat!(
    "SELECT ",
    held_notifications!(),
    ", pg_catalog.set_config('statement_timeout', '0', true), pg_catalog.set_config('lock_timeout', '0', true), \
     pg_catalog.set_config('client_min_messages', 'error', true), \
     pg_catalog.set_config('idle_in_transaction_session_timeout', $1, true), \
     pg_catalog.set_config('synchronous_commit', ",
    durable_level!(),
    ", true)"
);

pub const INSERT_DECISION: &str = "SELECT shardwire.decide($1, $2)";

/// The same for a shard that is about to prepare. Only a superuser or the role that prepared a transaction may finish it,
/// so it is prepared as the login role, which recovery can connect as. Such changes must last until `COMMIT PREPARED`,
/// and the second column is true if none was needed.
pub const BECOME_PARTICIPANT: &str = concat!(
    "SELECT ",
    held_notifications!(),
    ", is_fit, pg_catalog.set_config('statement_timeout', '0', is_fit), \
     pg_catalog.set_config('client_min_messages', 'warning', true), \
     CASE WHEN NOT is_fit THEN pg_catalog.concat(pg_catalog.set_config('session_authorization', NULL, false), \
         pg_catalog.set_config('role', 'none', false), pg_catalog.set_config('synchronous_commit', ",
    durable_level!(),
    ", false)) END \
     FROM (SELECT $1 AND pg_catalog.nameeq(CURRENT_USER, SESSION_USER) \
         AND pg_catalog.current_setting('synchronous_commit') IN ('on', 'remote_apply') OFFSET 0) AS given (is_fit)"
);

pub const TAKE_WIDE_LOCK: &str =
    "SELECT pg_catalog.set_config('lock_timeout', '0', true), pg_catalog.pg_advisory_xact_lock_shared($1, $2)";

pub const TAKE_BARRIER: &str = "SELECT pg_catalog.set_config('idle_session_timeout', $1, false), \
    pg_catalog.set_config('client_min_messages', 'warning', true), pg_catalog.pg_advisory_lock_shared($2), \
    shardwire.mark_commit($3)";

pub const RELEASE_BARRIER: &str =
    "SELECT pg_catalog.pg_advisory_unlock_shared($1), pg_catalog.set_config('idle_session_timeout', NULL, false)";

/// Between transactions, the connection's default modes are a client's.
pub const BEGIN_OWN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED READ WRITE";

pub const MARK_COMMIT: &str = "SELECT shardwire.mark_commit($1)";
