//! Asks a shard before the commit whether it wrote and can be prepared, which the router can only guess from the SQL.

use crate::participant::Participant;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::wire::backend::Status;
use shardwire_cluster::connection::{Reply, ReplyAction};
use shardwire_sql::quote;

/// Deferred triggers may notify, so a second round collects what the first has held.
const RUN_DEFERRED: [&str; 4] = [
    "SET LOCAL shardwire.notifications = 0",
    "SET CONSTRAINTS ALL IMMEDIATE",
    "SET CONSTRAINTS ALL IMMEDIATE",
    "SET LOCAL jit = off",
];

/// The last columns are the statements that close the cursors `WITH HOLD` which this transaction declared, and the
/// notifications that it held.
const STATE: &str = "SELECT pg_catalog.pg_current_xact_id_if_assigned() IS NOT NULL, \
    pg_catalog.current_setting('max_prepared_transactions'), pg_catalog.current_setting('synchronous_commit'), \
    pg_catalog.current_setting('transaction_read_only'), CURRENT_USER, SESSION_USER, \
    EXISTS (SELECT FROM pg_catalog.pg_foreign_table), \
    pg_catalog.array_to_string(ARRAY(SELECT pg_catalog.format('CLOSE %I', name) FROM pg_catalog.pg_cursors \
        WHERE is_holdable AND creation_time >= pg_catalog.now()), '; '), \
    CASE pg_catalog.current_setting('shardwire.notifications') WHEN '0' THEN '' ELSE shardwire.take_notifications() END";

/// NULL if the transaction used no foreign table, or else whether it wrote one. Such a write takes no transaction id.
const FOREIGN_WRITE: &str = "SELECT pg_catalog.bool_or(mode <> 'AccessShareLock') \
    FROM pg_catalog.pg_locks JOIN pg_catalog.pg_foreign_table ON ftrelid = relation \
    WHERE pid = pg_catalog.pg_backend_pid()";

#[derive(Clone)]
pub struct Vote {
    pub shard: ShardId,
    pub wrote: bool,
    pub allows_prepared: bool,
    pub is_read_only: bool,
    /// Whether its commits wait for the disk and for a synchronous standby, as a decision must.
    pub is_durable: bool,
    /// The value of `synchronous_commit` that is durable, and no weaker than the client's.
    pub durable_level: &'static str,
    pub has_set_role: bool,
    /// The statements that close its cursors `WITH HOLD`, if it declared any. The commit runs their queries, and so can
    /// fail.
    pub close_cursors: Option<String>,
    /// The statement that sends the notifications which it held, if there were any.
    pub notify: Option<String>,
    /// It holds a cursor or has used a foreign table.
    is_unpreparable: bool,
    /// It may have notified, touched a temporary object or exported a snapshot.
    may_be_unpreparable: bool,
    is_pinned: bool,
}

impl Vote {
    /// Asks a shard for its vote. Deferred constraints and triggers run first, since they may write too.
    pub async fn collect(participant: &mut Participant) -> Result<Self> {
        if participant.status() == Status::Idle {
            participant.begin("BEGIN");
        }
        RUN_DEFERRED.into_iter().for_each(|sql| participant.run(sql));
        let row = ask(participant, STATE).await?;
        let values: Vec<&str> = row.iter().flatten().map(String::as_str).collect();
        let [has_id, max_prepared, level, read_only, current_user, session_user, has_foreign, cursors, held] =
            values[..]
        else {
            return Err(Error::internal(format!("{} did not say whether it wrote", participant.shard_name())));
        };
        let foreign_write =
            if has_foreign == "t" { ask(participant, FOREIGN_WRITE).await?.pop().flatten() } else { None };
        Ok(Self {
            shard: participant.shard(),
            wrote: has_id == "t" || foreign_write.as_deref() == Some("t"),
            allows_prepared: max_prepared != "0",
            is_read_only: read_only == "on",
            is_durable: matches!(level, "on" | "remote_apply"),
            durable_level: if level == "remote_apply" { "remote_apply" } else { "on" },
            has_set_role: current_user != session_user,
            close_cursors: (!cursors.is_empty()).then(|| cursors.to_owned()),
            notify: (!held.is_empty()).then(|| notify_all(held)),
            is_unpreparable: foreign_write.is_some() || !cursors.is_empty(),
            may_be_unpreparable: participant.unpreparable,
            is_pinned: participant.is_pinned(),
        })
    }

    pub fn can_prepare(&self) -> bool {
        self.allows_prepared && !self.is_unpreparable && !self.may_be_unpreparable
    }

    /// The writer with the highest rank becomes the coordinator. Only the coordinator is never prepared, so the rank
    /// favors a shard that cannot be. If another cannot be either, its `PREPARE` fails and nothing is committed.
    pub fn rank_as_coordinator(&self) -> impl Ord + use<> {
        let Self { allows_prepared, is_unpreparable, may_be_unpreparable, is_pinned, shard, .. } = *self;
        // A statement over several shards marks them all as pinned, but temporary tables exist only on the home shard.
        let may_have_temporary_tables = is_pinned && shard == ShardId::HOME;
        (!allows_prepared, is_unpreparable, may_be_unpreparable, is_pinned, may_have_temporary_tables, shard)
    }
}

fn notify_all(json: &str) -> String {
    format!(
        "SELECT pg_catalog.count(pg_catalog.pg_notify(held ->> 0, held ->> 1)) FROM pg_catalog.json_array_elements({}) held",
        quote::literal(json)
    )
}

async fn ask(participant: &mut Participant, sql: &'static str) -> Result<Vec<Option<String>>> {
    participant.send_prepared(sql, &[], ReplyAction::Keep);
    participant.sync();
    Ok(Reply::text_rows(&participant.replies().await?)?.pop().unwrap_or_default())
}
