//! Reads the catalog from the shards over the router's own connections. Only the one that is read has to be up.

use std::time::Duration;

use deadpool_postgres::ClientWrapper;
use futures_util::future::join_all;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;

use crate::refresh_catalog::{CatalogSource, Suspects, refresh};
use crate::shard::{Health, Shard};
use crate::topology::Topology;
use shardwire_base::error::Result;
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_catalog::queries::Query;
use shardwire_catalog::sequences::{Position, SequenceLayout};
use shardwire_catalog::{Catalog, Relation};

/// A shard that takes longer keeps its last known OIDs, until it answers a later load.
const OIDS_TIMEOUT: Duration = Duration::from_secs(5);
const ATTEMPTS: usize = 3;

/// Reads the catalog over the router's own connections.
pub(crate) struct ControlSource<'a> {
    topology: &'a Topology,
    /// The shard whose objects are read.
    home: ShardId,
    silent: ShardSet,
}

/// Loads the catalog. Whatever has not changed is taken from `previous`, if it is given.
pub async fn load(topology: &Topology, previous: Option<&Catalog>) -> Result<Catalog> {
    let Some(previous) = previous else { return load_from(ShardId::HOME, topology).await };
    let mut source = ControlSource::new(topology);
    let mut catalog = refresh(previous, Suspects::default(), &mut source, topology).await?;
    catalog.apply_rules(&topology.rules, &topology.map);
    for (shard, oids) in source.ask_others(&Query::oids(&catalog, None)).await? {
        catalog.match_oids(shard, None, &oids)?;
    }
    Ok(catalog)
}

/// Loads the whole catalog as this shard has it, with its OIDs.
pub(crate) async fn load_from(home: ShardId, topology: &Topology) -> Result<Catalog> {
    let mut source = ControlSource { home, ..ControlSource::new(topology) };
    let system = Catalog::of_system(&source.ask_home(&Query::built_in_objects()).await?)?;
    refresh(&system, Suspects::default(), &mut source, topology).await
}

impl<'a> ControlSource<'a> {
    pub fn new(topology: &'a Topology) -> Self {
        Self { topology, home: ShardId::HOME, silent: ShardSet::default() }
    }

    /// The shards that were asked, and did not answer.
    pub fn silent_shards(&self) -> impl Iterator<Item = ShardId> {
        self.silent.iter()
    }
}

impl CatalogSource for ControlSource<'_> {
    async fn ask_home(&mut self, query: &Query) -> Result<String> {
        let home = self.topology.shard(self.home)?;
        let mut client = home.control().await?;
        let mut attempt = 1;
        loop {
            match ask(&mut client, query).await {
                // "cache lookup failed": an object was dropped between being listed and being printed.
                Err(error) if error.code() == Some(&SqlState::INTERNAL_ERROR) && attempt < ATTEMPTS => attempt += 1,
                answer => return answer.map_err(|error| home.tag_error(error)),
            }
        }
    }

    async fn ask_others(&mut self, query: &Query) -> Result<Vec<(ShardId, String)>> {
        let others = self.topology.shards.get(1..).unwrap_or_default();
        let answers = join_all(others.iter().map(|shard| ask_if_up(shard, query)).collect::<Vec<_>>()).await;
        let mut answered = Vec::new();
        for (shard, answer) in others.iter().zip(answers) {
            match answer {
                Some(answer) => answered.push((shard.id, answer)),
                None => self.silent.insert(shard.id),
            }
        }
        Ok(answered)
    }
}

pub(crate) async fn ask_if_up(shard: &Shard, query: &Query) -> Option<String> {
    if shard.health() != Health::Up {
        return None;
    }
    let answer = async { ask(&mut *shard.control().await.ok()?, query).await.ok() };
    tokio::time::timeout(OIDS_TIMEOUT, answer).await.ok()?
}

async fn ask(client: &mut ClientWrapper, query: &Query) -> Result<String, tokio_postgres::Error> {
    if !query.is_narrow {
        let parameters = [(&query.argument as _, Type::TEXT), (&query.oids as _, Type::OID_ARRAY)];
        return client.query_typed_one(&query.sql, &parameters).await?.try_get(0);
    }
    // Planning would cost several times as much as running. The plan that is kept must stay good as the catalogs grow.
    let statement = client.prepare_typed_cached(&query.sql, &[Type::TEXT, Type::OID_ARRAY]).await?;
    let transaction = client.transaction().await?;
    transaction.batch_execute("SET LOCAL plan_cache_mode = force_generic_plan; SET LOCAL enable_seqscan = off").await?;
    transaction.query_one(&statement, &[&query.argument, &query.oids]).await?.try_get(0)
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
            settle(to, &layout, layout.aligned(layout.next(past, &positions))).await?;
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
