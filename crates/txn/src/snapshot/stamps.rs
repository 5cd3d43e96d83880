//! Each shard's two stamps, which change when another router commits over several shards, and when the schema changes.
//!
//! A stamp changes before the commit is visible on that shard. So whoever has a snapshot, and then finds the stamp as it
//! was at a time when no commit was half done, cannot see a part of any later one.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::participant::Participant;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{Epoch, ShardId, ShardSet};
use shardwire_cluster::connection::{Connection, Reply, ReplyAction};
use shardwire_cluster::shard::Shard;

const STAMPS: &str = "SELECT commits, schema FROM shardwire.stamps()";
/// For how long after another router's commit the next one is expected, so that readers take the shard barrier at once.
const CONTESTED_FOR: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug)]
pub struct Stamps {
    pub shard: ShardId,
    pub commits: Option<i64>,
    pub schema: Option<i64>,
}

#[derive(Default)]
pub struct KnownStamps(Mutex<Known>);

#[derive(Default)]
struct Known {
    /// The map and the router id that `commits` holds for.
    owner: Option<(Epoch, u64)>,
    /// As of the last shard barrier.
    commits: Vec<(ShardId, i64)>,
    contested_until: Option<Instant>,
    /// As of a time before the catalog was last refreshed.
    schema: HashMap<ShardId, Option<i64>>,
}

/// The commit stamps that some shards have unless another router has committed.
pub struct ExpectedStamps(Vec<(ShardId, i64)>);

impl Stamps {
    /// Queues the question. It takes a snapshot like any query, before it reads the stamps.
    pub fn ask(connection: &mut Connection) {
        connection.send_prepared(STAMPS, &[], ReplyAction::Keep);
    }

    /// Asks on a control connection, for a participant that is busy.
    pub async fn of(shard: &Shard) -> Result<Self> {
        let control = shard.control().await?;
        let row = control.query_one(&control.prepare_cached(STAMPS).await?, &[]).await?;
        Ok(Self { shard: shard.id, commits: row.try_get(0)?, schema: row.try_get(1)? })
    }

    pub async fn read(participant: &mut Participant) -> Result<Self> {
        Self::in_replies(participant.shard(), &participant.replies().await?)
    }

    pub fn in_replies(shard: ShardId, replies: &[Reply]) -> Result<Self> {
        Self::in_row(shard, Reply::text_rows(replies)?.pop())
    }

    /// Like [`Self::read`], but leaves later replies unread.
    pub async fn read_next(participant: &mut Participant) -> Result<Self> {
        Self::in_row(participant.shard(), participant.answer().await?.rows.pop())
    }

    fn in_row(shard: ShardId, row: Option<Vec<Option<String>>>) -> Result<Self> {
        let row = row.ok_or_else(|| Error::protocol("a shard did not send its stamps"))?;
        let stamp = |at: usize| row.get(at)?.as_ref()?.parse().ok();
        Ok(Self { shard, commits: stamp(0), schema: stamp(1) })
    }
}

impl ExpectedStamps {
    pub fn matches(&self, found: &[Stamps]) -> bool {
        let stamp_of = |shard| found.iter().find(|stamps| stamps.shard == shard)?.commits;
        self.0.iter().all(|&(shard, stamp)| stamp_of(shard) == Some(stamp))
    }
}

impl KnownStamps {
    /// `None` if they are not known, or are likely to have changed.
    pub fn expected(&self, owner: (Epoch, u64), shards: &ShardSet) -> Option<ExpectedStamps> {
        let known = self.0.lock();
        let is_usable = known.owner == Some(owner) && known.contested_until.is_none_or(|end| end < Instant::now());
        let stamps: Vec<_> = known.commits.iter().copied().filter(|&(shard, _)| shards.contains(shard)).collect();
        (is_usable && stamps.len() == shards.len()).then_some(ExpectedStamps(stamps))
    }

    /// Takes stamps that were read while the shard barrier was closed.
    pub fn settle(&self, owner: (Epoch, u64), commits: Vec<(ShardId, i64)>) {
        let mut known = self.0.lock();
        if known.owner == Some(owner) && known.commits != commits {
            known.contested_until = Some(Instant::now() + CONTESTED_FOR);
        }
        (known.owner, known.commits) = (Some(owner), commits);
    }

    pub fn has_schema(&self, stamps: &Stamps) -> bool {
        self.0.lock().schema.get(&stamps.shard) == Some(&stamps.schema)
    }

    pub fn note_schema(&self, stamps: &Stamps) {
        self.0.lock().schema.insert(stamps.shard, stamps.schema);
    }
}
