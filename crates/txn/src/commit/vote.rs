//! Asks a shard before the commit whether it wrote and can be prepared, unless that is already known.

use super::steps::{FOREIGN_WRITE, HAS_DEFERRED_WORK, RUN_DEFERRED, STATE};
use crate::participant::Participant;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_cluster::connection::{Reply, ReplyAction};

#[derive(Clone)]
pub struct Vote {
    pub shard: ShardId,
    /// If not, its deferred triggers have yet to run.
    pub was_asked: bool,
    pub wrote: bool,
    pub allows_prepared: bool,
    pub is_read_only: bool,
    /// The statements that close its cursors `WITH HOLD`, if it declared any. The commit runs their queries, and so can
    /// fail.
    pub close_cursors: Option<String>,
    /// The notifications that it held, as JSON. Empty if there were none.
    pub notifications: String,
    /// It holds a cursor or has used a foreign table.
    is_unpreparable: bool,
    /// It may have notified, touched a temporary object or exported a snapshot.
    may_be_unpreparable: bool,
    is_pinned: bool,
    holds_owner_lock: bool,
}

impl Vote {
    /// The vote of a shard that has changed rows, and can have nothing else to tell under this generation of the catalog.
    pub fn presume(participant: &Participant, generation: u64) -> Option<Self> {
        let is_plain = participant.may_skip_vote == Some((generation, true))
            && participant.marks.has_changed_rows
            && !participant.unpreparable
            && !participant.is_pinned();
        is_plain.then(|| Self::of_plain_writer(participant))
    }

    fn of_plain_writer(participant: &Participant) -> Self {
        Self {
            shard: participant.shard(),
            was_asked: false,
            wrote: true,
            allows_prepared: true,
            is_read_only: false,
            close_cursors: None,
            notifications: String::new(),
            is_unpreparable: false,
            may_be_unpreparable: participant.unpreparable,
            is_pinned: participant.is_pinned(),
            holds_owner_lock: participant.marks.holds_owner_lock,
        }
    }

    /// Asks a shard for its vote. Deferred constraints and triggers run first, since they may write too. With the
    /// generation of the schema that it sees, the connection learns whether later transactions need be asked.
    pub async fn collect(participant: &mut Participant, generation: Option<u64>) -> Result<Self> {
        RUN_DEFERRED.into_iter().for_each(|sql| participant.send_prepared(sql, &[], ReplyAction::Swallow));
        let unknown = generation.filter(|&it| participant.may_skip_vote.is_none_or(|(known, _)| known != it));
        let row = ask(participant, [Some(STATE), unknown.map(|_| HAS_DEFERRED_WORK)]).await?;
        let values: Vec<&str> = row.iter().map(String::as_str).collect();
        let [has_id, max_prepared, read_only, has_foreign, cursors, held, ref has_deferred @ ..] = values[..] else {
            return Err(Error::internal(format!("{} did not say whether it wrote", participant.shard_name())));
        };
        if let Some(generation) = unknown {
            participant.may_skip_vote =
                Some((generation, max_prepared != "0" && has_foreign == "f" && has_deferred == ["f"]));
        }
        let foreign_write =
            if has_foreign == "t" { ask(participant, [Some(FOREIGN_WRITE)]).await?.pop() } else { None };
        Ok(Self {
            was_asked: true,
            wrote: has_id == "t" || foreign_write.as_deref() == Some("t"),
            allows_prepared: max_prepared != "0",
            is_read_only: read_only == "on",
            close_cursors: (!cursors.is_empty()).then(|| cursors.to_owned()),
            notifications: held.to_owned(),
            is_unpreparable: foreign_write.is_some() || !cursors.is_empty(),
            ..Self::of_plain_writer(participant)
        })
    }

    pub fn can_prepare(&self) -> bool {
        self.allows_prepared && !self.is_unpreparable && !self.may_be_unpreparable
    }

    /// The writer with the highest rank becomes the coordinator. Only the coordinator is never prepared, so the rank
    /// favors a shard that cannot be. If another cannot be either, its `PREPARE` fails and nothing is committed.
    pub fn rank_as_coordinator(&self) -> impl Ord + use<> {
        let Self { allows_prepared, is_unpreparable, may_be_unpreparable, is_pinned, holds_owner_lock, shard, .. } =
            *self;
        // A statement over several shards marks them all as pinned, but temporary tables exist only on the home shard.
        let may_have_temporary_tables = is_pinned && shard == ShardId::HOME;
        (
            !allows_prepared,
            is_unpreparable,
            may_be_unpreparable,
            is_pinned,
            may_have_temporary_tables,
            holds_owner_lock,
            shard,
        )
    }
}

/// The values of these queries that are not NULL.
async fn ask<const N: usize>(participant: &mut Participant, queries: [Option<&'static str>; N]) -> Result<Vec<String>> {
    queries.into_iter().flatten().for_each(|sql| participant.send_prepared(sql, &[], ReplyAction::Keep));
    participant.sync();
    Ok(Reply::text_rows(&participant.replies().await?)?.into_iter().flatten().flatten().collect())
}
