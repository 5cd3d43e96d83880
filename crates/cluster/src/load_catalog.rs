//! Reads the catalog from the shards over the router's own connections. Only the home shard has to be up.

use std::time::Duration;

use futures_util::future::{join, join_all};
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;

use crate::shard::{Health, Shard};
use crate::topology::Topology;
use shardwire_base::error::Result;
use shardwire_catalog::sequences::{Position, SequenceLayout};
use shardwire_catalog::{Catalog, OIDS_QUERY, QUERY, Relation};

/// A shard that takes longer keeps its last known OIDs, until it answers a later load.
const OIDS_TIMEOUT: Duration = Duration::from_secs(5);
const ATTEMPTS: usize = 3;

/// Loads the catalog. Built-in objects and unchanged views are taken from `previous`, if it is given.
pub async fn load(topology: &Topology, previous: Option<&Catalog>) -> Result<Catalog> {
    let home = topology.home()?;
    let system;
    let previous = match previous {
        Some(previous) => previous,
        None => {
            system = Catalog::of_system(&picture(home, &Catalog::system_argument()).await?)?;
            &system
        }
    };
    let others = join_all(topology.shards.iter().skip(1).map(|shard| oids(shard)));
    let (picture, others) = join(picture(home, &previous.query_argument()), others).await;
    let oids: Vec<_> = std::iter::once(None).chain(others).collect();
    previous.rebuild(&picture?, &oids, &topology.rules, &topology.map)
}

async fn picture(home: &Shard, argument: &str) -> Result<String> {
    let client = home.control().await?;
    let mut attempt = 1;
    loop {
        match client.query_typed_one(QUERY, &[(&argument, Type::TEXT)]).await {
            // "cache lookup failed": an object was dropped between being listed and being printed.
            Err(error) if error.code() == Some(&SqlState::INTERNAL_ERROR) && attempt < ATTEMPTS => attempt += 1,
            answer => return answer.and_then(|row| row.try_get(0)).map_err(|error| home.tag_error(error)),
        }
    }
}

async fn oids(shard: &Shard) -> Option<String> {
    if shard.health() != Health::Up {
        return None;
    }
    let answer = async { shard.control().await.ok()?.query_typed_one(OIDS_QUERY, &[]).await.ok()?.try_get(0).ok() };
    tokio::time::timeout(OIDS_TIMEOUT, answer).await.ok()?
}

/// Configures the shards' existing sequences so that no two shards give out the same value. It can be repeated, also
/// after a crash, but meanwhile no client may call `nextval` on a sequence that is not configured yet.
pub async fn spread_sequences(topology: &Topology, catalog: &Catalog) -> Result<()> {
    for sequence in catalog.relations().filter(|relation| relation.sequence.is_some()) {
        let positions = positions(topology, sequence).await?;
        if let Some((layout, past)) = SequenceLayout::found(sequence, &positions, topology.shards.len())
            && !layout.is_settled(past, &positions)
        {
            settle(topology, &layout, layout.next(past, &positions)).await?;
        }
    }
    Ok(())
}

/// Makes the sequences of `to` continue beyond every value that the shards of `from` gave out. `catalog` is that of
/// `to`.
pub async fn carry_sequences(from: &Topology, to: &Topology, catalog: &Catalog) -> Result<()> {
    for sequence in catalog.relations().filter(|relation| relation.sequence.is_some()) {
        let positions = positions(from, sequence).await?;
        if let Some((layout, past)) = SequenceLayout::found(sequence, &positions, to.shards.len()) {
            settle(to, &layout, layout.next(past, &positions)).await?;
        }
    }
    Ok(())
}

async fn positions(topology: &Topology, sequence: &Relation) -> Result<Vec<Position>> {
    let query = Position::query(sequence);
    let mut positions = Vec::new();
    for shard in &topology.shards {
        let row = shard.control().await?.query_typed_one(&query, &[]).await.map_err(|error| shard.tag_error(error))?;
        positions.push(Position::parse(row.try_get(0)?)?);
    }
    Ok(positions)
}

/// Applies a layout in shard order, but to the home shard last, so that `SequenceLayout::found` can tell how far a
/// crashed run got.
async fn settle(topology: &Topology, layout: &SequenceLayout<'_>, next: i128) -> Result<()> {
    for shard in topology.shards.iter().skip(1).chain(topology.shards.first()) {
        let script = layout.settle(shard.id.index(), next).join("; ");
        shard.control().await?.batch_execute(&script).await.map_err(|error| shard.tag_error(error))?;
    }
    Ok(())
}
