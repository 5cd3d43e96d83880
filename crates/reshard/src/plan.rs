//! What moves where. Shards that stay keep their positions; of a split shard's successors, the first takes its position.

use std::fmt;
use std::sync::Arc;

use indicatif::{HumanBytes, HumanCount};

use super::ReshardRequest;
use super::table::{MovedTable, RowDestination};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ColoId, Layout, ShardId, ShardSet};
use shardwire_catalog::{Catalog, CrossShardKey};
use shardwire_cluster::config::{DatabaseConfig, Login, ServerConfig, ShardUrl};
use shardwire_cluster::load_catalog;
use shardwire_cluster::shard::Shard;
use shardwire_cluster::store::{ClusterDocument, Member, ShardState, Stored, mismatch};
use shardwire_cluster::topology::Topology;

const MAX_SHARDS: usize = 1024;
const RANGES_SHOWN: usize = 3;
const ONLY_RESHARD: &str = "Use \"shardwire reshard\", which moves all shards.";

pub struct ReshardPlan {
    /// The shards of `from` and `to` skip the identity check when they connect, so they still reach a retired database.
    pub from: Topology,
    pub to: Topology,
    /// Positions in `from`.
    pub moved: ShardSet,
    /// Positions in `to`.
    pub targets: ShardSet,
    pub sources: Vec<SourceShard>,
    /// The present schema under the new map.
    pub catalog: Catalog,
    pub logins: Vec<Login>,
}

pub struct SourceShard {
    pub shard: Arc<Shard>,
    /// The tables whose rows are copied from this shard.
    pub tables: Vec<MovedTable>,
}

impl ReshardPlan {
    pub(super) async fn new(
        current: &Topology,
        config: &DatabaseConfig,
        server: &ServerConfig,
        request: &ReshardRequest,
    ) -> Result<Self> {
        let (mut document, mut urls) = next_epoch(current).await?;
        let (moved, targets) = positions(urls.len(), request)?;
        let new_urls = with_home_login(&request.to, &urls)?;
        if request.replace.is_none() {
            urls.clear();
            document.members.clear();
        }
        for (position, url) in targets.iter().zip(new_urls) {
            put(&mut document.members, position, Member::new(&url));
            put(&mut urls, position, url);
        }
        let owners: Vec<_> = targets.iter().collect();
        document.colos = document.colos.iter().map(|layout| layout.moved(&moved, &owners)).collect();
        let mut plan = Self::between(current, None, (document, &urls), (moved, targets), config, server).await?;
        plan.list_tables().await?;
        Ok(plan)
    }

    /// Appends shards, and moves nothing to them.
    pub(super) async fn adding(
        current: &Topology,
        catalog: &Catalog,
        config: &DatabaseConfig,
        server: &ServerConfig,
        new: &[ShardUrl],
    ) -> Result<Self> {
        let (mut document, mut urls) = next_epoch(current).await?;
        check_count(urls.len() + new.len())?;
        let targets = ShardSet::all(urls.len() + new.len()).iter().skip(urls.len()).collect();
        urls.extend(with_home_login(new, &urls)?);
        document.members.extend(urls.iter().skip(current.shards.len()).map(Member::new));
        Self::between(current, Some(catalog), (document, &urls), (ShardSet::default(), targets), config, server)
            .await?
            .keeping_claims()
    }

    /// Takes out a shard that must own nothing by then. The last shard takes its position.
    pub(super) async fn removing(
        current: &Topology,
        catalog: &Catalog,
        config: &DatabaseConfig,
        server: &ServerConfig,
        shard: ShardId,
    ) -> Result<Self> {
        if current.shard(shard)?.id == ShardId::HOME {
            return Err(mismatch("it has the unsharded tables and the shard map", ONLY_RESHARD));
        }
        let (mut document, mut urls) = next_epoch(current).await?;
        document.members.swap_remove(shard.index());
        urls.swap_remove(shard.index());
        let last = ShardId(urls.len() as u16);
        document.colos.iter_mut().for_each(|layout| layout.assign(&layout.units_on(last), shard));
        let positions = (ShardSet::one(shard), ShardSet::default());
        Self::between(current, Some(catalog), (document, &urls), positions, config, server).await?.keeping_claims()
    }

    fn keeping_claims(mut self) -> Result<Self> {
        let mut stored = self.to.stored.clone();
        let count = self.from.map.claim_shards;
        stored.document.claim_shards = (self.has_claims() && count <= self.to.shards.len()).then_some(count);
        self.to = Topology::new(stored, self.to.shards.clone());
        self.check_keys_can_stay().map(|()| self)
    }

    /// Fails if the shards that stay would need other triggers or claims than they have.
    pub(super) fn check_keys_can_stay(&self) -> Result<()> {
        let (before, after) = (self.from.shards.len(), self.to.shards.len());
        let keys = || self.catalog.relations().flat_map(|table| self.catalog.cross_shard_keys(table));
        let adapted = || self.catalog.adaptations(None).into_iter().next().filter(|_| before == 1).map(|it| it.subject);
        if before.min(after) == 1
            && let Some(subject) = keys().next().map(|key| key.to_string()).or_else(adapted)
        {
            return Err(Error::refused(
                format!("{subject} is kept differently on one shard than on several"),
                ONLY_RESHARD,
            ));
        }
        let renumbers = self.moved.iter().any(|shard| shard.index() < after);
        match keys().find(|key| key.parent().is_none()) {
            Some(key) if renumbers || self.to.map.claim_shards != self.from.map.claim_shards => {
                Err(Error::refused(format!("the claims of {key} would have to be made again"), ONLY_RESHARD))
            }
            _ => Ok(()),
        }
    }

    async fn between(
        current: &Topology,
        catalog: Option<&Catalog>,
        (document, urls): (ClusterDocument, &[ShardUrl]),
        (moved, targets): (ShardSet, ShardSet),
        config: &DatabaseConfig,
        server: &ServerConfig,
    ) -> Result<Self> {
        let old_urls: Vec<_> = current.shards.iter().map(|shard| shard.url()).collect();
        let from = Topology::new(current.stored.clone(), Shard::unclaimed(&old_urls, server)?);
        let stored =
            Stored { state: ShardState::Ready, revision: current.stored.revision + 1, document, ..from.stored.clone() };
        let to = Topology::new(stored, Shard::unclaimed(urls, server)?);
        let catalog = catalog_under(&to, &from, catalog).await?;
        Ok(Self { from, to, moved, targets, sources: Vec::new(), catalog, logins: config.logins.clone() })
    }

    /// Reads the schema again.
    pub(super) async fn read_schema(&mut self) -> Result<()> {
        self.catalog = catalog_under(&self.to, &self.from, Some(&self.catalog)).await?;
        self.list_tables().await
    }

    async fn list_tables(&mut self) -> Result<()> {
        let mut sources = Vec::new();
        for id in self.moved.iter().filter(|_| !self.targets.is_empty()) {
            let shard = Arc::clone(self.from.shard(id)?);
            let tables = MovedTable::list(self, &shard).await.map_err(|error| shard.tag_error(error))?;
            sources.push(SourceShard { shard, tables });
        }
        self.sources = sources;
        Ok(())
    }

    pub(super) fn targets(&self) -> impl Iterator<Item = &Shard> {
        self.to.shards.iter().map(|shard| &**shard).filter(|shard| self.targets.contains(shard.id))
    }

    /// The keys that the router must enforce across the new shards.
    pub(super) fn keys(&self) -> impl Iterator<Item = CrossShardKey<'_>> {
        let tables = self.catalog.relations().filter(|_| self.to.shards.len() > 1);
        tables.flat_map(|table| self.catalog.cross_shard_keys(table))
    }

    pub(super) fn has_claims(&self) -> bool {
        self.keys().any(|key| key.parent().is_none())
    }

    /// Whether a value of a unique index can pass from a row of one source to a row of another.
    pub(super) fn has_rival_sources(&self) -> bool {
        self.sources.iter().flat_map(|source| &source.tables).any(|table| table.waiting.is_some())
    }

    /// The source whose schema and reference tables are copied.
    pub(super) fn first_source(&self) -> Result<&Shard> {
        Ok(self.from.shard(self.moved.iter().next().unwrap_or(ShardId::HOME))?)
    }

    pub(super) fn expected_rows(&self) -> u64 {
        self.sources.iter().flat_map(|source| &source.tables).map(|table| table.rows).sum()
    }
}

/// The document of the next epoch, as yet with the present shards, and their URLs.
async fn next_epoch(current: &Topology) -> Result<(ClusterDocument, Vec<ShardUrl>)> {
    for shard in &current.shards {
        // This checks its identity.
        shard.session_even_if_retired().await?;
    }
    let mut document = current.stored.document.clone();
    document.former_members.push(document.members.clone());
    (document.epoch, document.batch, document.claim_shards) = (document.epoch.next(), None, None);
    Ok((document, current.shards.iter().map(|shard| shard.url()).collect()))
}

fn check_count(shards: usize) -> Result<()> {
    let too_many = || mismatch(format!("a database can have {MAX_SHARDS} shards at most"), "Give fewer URLs.");
    if shards > MAX_SHARDS { Err(too_many()) } else { Ok(()) }
}

/// The positions of the shards that go, and of those that come.
fn positions(shard_count: usize, request: &ReshardRequest) -> Result<(ShardSet, ShardSet)> {
    let new_count = request.to.len() + request.replace.map_or(0, |_| shard_count - 1);
    check_count(new_count)?;
    let Some(replaced) = request.replace else { return Ok((ShardSet::all(shard_count), ShardSet::all(new_count))) };
    if replaced.index() >= shard_count {
        let hint = format!("Give --replace a position from 0 to {}.", shard_count - 1);
        return Err(mismatch(format!("there is no shard {replaced}"), hint));
    }
    Ok((ShardSet::one(replaced), ShardSet::all(new_count).iter().skip(shard_count).chain([replaced]).collect()))
}

fn put<T>(list: &mut Vec<T>, position: ShardId, value: T) {
    match list.get_mut(position.index()) {
        Some(place) => *place = value,
        None => list.push(value),
    }
}

/// The stored map holds no password, so routers log in to new shards as they do to the home shard.
fn with_home_login(to: &[ShardUrl], shards: &[ShardUrl]) -> Result<Vec<ShardUrl>> {
    let login = &shards.first().ok_or_else(|| Error::internal("a database has no shards"))?.login;
    let mut urls: Vec<ShardUrl> = Vec::new();
    for url in to {
        if url.login.role != login.role || url.login.password.is_some() && url.login.password != login.password {
            let hint =
                format!("Create the role {:?} there with the same password, and name it in the URL.", login.role);
            return Err(mismatch(
                format!("{url} is given with another login than shard 0's, which routers will use"),
                hint,
            ));
        }
        if shards.iter().chain(&urls).any(|other| other.same_database(url)) {
            return Err(mismatch(
                format!("{url} is a shard already, or is given twice"),
                "Give an empty database for each new shard.",
            ));
        }
        urls.push(ShardUrl { login: login.clone(), ..url.clone() });
    }
    Ok(urls)
}

async fn catalog_under(to: &Topology, from: &Topology, previous: Option<&Catalog>) -> Result<Catalog> {
    let topology = Topology::new(to.stored.clone(), vec![Arc::clone(from.home()?)]);
    let mut catalog = load_catalog::load(&topology, previous).await?;
    catalog.assume_keys_enforced(&to.rules);
    Ok(catalog)
}

impl fmt::Display for ReshardPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Plan: the number of shards goes from {} to {}.", self.from.shards.len(), self.to.shards.len())?;
        for target in self.targets() {
            write!(f, "\nnew {target} gets")?;
            for source in &self.sources {
                self.describe(f, source, target.id)?;
            }
        }
        write!(f, "\nRows and sizes are estimates. Schema changes are refused until the reshard ends.")
    }
}

impl ReshardPlan {
    fn describe(&self, f: &mut fmt::Formatter<'_>, source: &SourceShard, target: ShardId) -> fmt::Result {
        let mut line = |what: String, share: f64, is_included: &dyn Fn(&RowDestination) -> bool| {
            let tables = source.tables.iter().filter(|table| is_included(&table.destination));
            let (rows, bytes) = tables.fold((0, 0), |(rows, bytes), table| (rows + table.rows, bytes + table.bytes));
            let (rows, bytes) = (HumanCount((rows as f64 * share) as u64), HumanBytes((bytes as f64 * share) as u64));
            write!(f, "\n  from shard {}: {what}: {rows} rows, {bytes}", source.shard.id)
        };
        for ((old, new), id) in self.from.map.layouts().iter().zip(self.to.map.layouts()).zip((0..).map(ColoId)) {
            let moving = partitions_between(old, source.shard.id, new, target);
            if !moving.is_empty() && self.to.rules.sharded.iter().any(|rule| rule.colo == id) {
                let share = moving.len() as f64 / old.partitions_on(source.shard.id) as f64;
                let what = format!("colo {:?}, {} partitions ({})", old.name, moving.len(), ranges(&moving));
                line(what, share, &|to| matches!(to, RowDestination::ByKey { colo, .. } if *colo == id))?;
            }
        }
        for (what, kind) in
            [("reference tables", RowDestination::Everywhere), ("unsharded tables", RowDestination::Home)]
        {
            let is_for_target = kind == RowDestination::Everywhere || target == ShardId::HOME;
            if is_for_target && source.tables.iter().any(|table| table.destination == kind) {
                line(what.into(), 1.0, &|to| *to == kind)?;
            }
        }
        Ok(())
    }

    /// The targets that this source has rows for.
    pub(super) fn fed_by(&self, source: &SourceShard) -> ShardSet {
        if self.moved.iter().next() == Some(source.shard.id) {
            return self.targets.clone();
        }
        let mut fed = ShardSet::default();
        for (old, new) in self.from.map.layouts().iter().zip(self.to.map.layouts()) {
            let pairs = old.owners().iter().zip(new.owners());
            fed.extend(pairs.filter(|(old, _)| **old == source.shard.id).map(|(_, new)| *new));
            if old.placed_keys().iter().any(|key| key.shard == source.shard.id) {
                fed.extend(self.targets.iter());
            }
        }
        fed
    }
}

fn partitions_between(old: &Layout, source: ShardId, new: &Layout, target: ShardId) -> Vec<usize> {
    let owners = old.owners().iter().zip(new.owners()).enumerate();
    owners.filter(|(_, owners)| *owners == (&source, &target)).map(|(partition, _)| partition).collect()
}

pub fn ranges(partitions: &[usize]) -> String {
    let runs = partitions.chunk_by(|a, b| a + 1 == *b).enumerate().take(RANGES_SHOWN + 1);
    let describe = |(number, run): (usize, &[usize])| match run {
        [first, .., last] if number < RANGES_SHOWN => format!("{first}-{last}"),
        [only] if number < RANGES_SHOWN => only.to_string(),
        _ => "...".into(),
    };
    runs.map(describe).collect::<Vec<_>>().join(", ")
}
