//! What a primary and a standby are asked, to compare how far each has come.

use crate::dial::Dialed;
use crate::shard::Shard;
use shardwire_base::error::{Error, Result};

/// The snapshot is taken before the positions are read.
const PRIMARY: &str = "SELECT pg_current_snapshot()::text, (pg_current_wal_insert_lsn() - '0/0')::int8,
    (pg_current_wal_flush_lsn() - '0/0')::int8";

/// Which transactions had ended on the primary.
#[derive(Default, PartialEq, Eq)]
pub struct Snapshot {
    /// None from this id on had.
    xmax: i64,
    running: Vec<i64>,
}

pub struct PrimaryPosition {
    pub snapshot: Snapshot,
    pub inserted: i64,
    /// Standbys are sent only what is flushed.
    pub flushed: i64,
}

pub struct StandbyPosition {
    pub replayed: i64,
    /// The transactions that have committed here, and had not ended in the primary's snapshot.
    pub early: Vec<i64>,
}

impl Snapshot {
    pub fn has_ended(&self, id: i64) -> bool {
        id < self.xmax && !self.running.contains(&id)
    }

    /// Reads `xmin:xmax:running,running`.
    fn parse(text: &str) -> Option<Self> {
        let (xmax, running) = text.split_once(':')?.1.split_once(':')?;
        Some(Self { xmax: xmax.parse().ok()?, running: numbers(running)? })
    }
}

impl PrimaryPosition {
    pub async fn read(shard: &Shard) -> Result<Self> {
        let control = shard.control().await?;
        let row = control.query_one(&control.prepare_cached(PRIMARY).await?, &[]).await?;
        let snapshot = Snapshot::parse(row.try_get(0)?).ok_or_else(|| Error::protocol("a snapshot is malformed"))?;
        Ok(Self { snapshot, inserted: row.try_get(1)?, flushed: row.try_get(2)? })
    }
}

impl StandbyPosition {
    /// A standby's `pg_current_snapshot` does not list the transactions that are running, so each is asked about.
    pub async fn read(standby: &mut Dialed, primary: &Snapshot) -> Result<Self> {
        let Snapshot { xmax, running } = primary;
        let sql = format!(
            "SELECT pg_last_wal_replay_lsn() - '0/0', array_to_string(ARRAY(
                 SELECT id FROM unnest(ARRAY{running:?}::int8[] || ARRAY(SELECT generate_series({xmax}, own_xmax - 1))) id
                 WHERE CASE WHEN id < own_xmax THEN pg_xact_status(id::text::xid8) = 'committed' END), ',')
             FROM CAST(pg_snapshot_xmax(pg_current_snapshot())::text AS int8) own_xmax WHERE pg_is_in_recovery()"
        );
        let position = match &standby.ask(&sql).await?[..] {
            [Some(replayed), Some(early)] => replayed.parse().ok().zip(numbers(early)),
            _ => None,
        };
        position
            .map(|(replayed, early)| Self { replayed, early })
            .ok_or_else(|| super::unusable("it has left recovery"))
    }
}

fn numbers(list: &str) -> Option<Vec<i64>> {
    list.split_terminator(',').map(|number| number.parse().ok()).collect()
}
