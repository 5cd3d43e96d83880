//! Turns a goal into the shards to add, the rows to move, and the shard to remove. It changes nothing.

use std::collections::BTreeMap;
use std::fmt;

use indicatif::{HumanBytes, HumanCount};
use tokio_postgres::types::Type;

use super::sizes::{Estimate, Size, Sizes};
use super::table::ShardedTable;
use super::{Destination, Goal, balance};
use crate::plan::ranges;
use crate::{ReshardPlan, preflight};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ColoId, KeyType, Layout, ShardId, ShardSet, Unit};
use shardwire_catalog::Catalog;
use shardwire_cluster::config::{DatabaseConfig, ServerConfig, ShardUrl};
use shardwire_cluster::store::{Member, mismatch};
use shardwire_cluster::topology::Topology;
use shardwire_cluster::verify;

/// A key with more rows than this may keep its writers waiting for longer than a quarter of a second.
const LARGE_KEY_ROWS: f64 = 10_000.0;

/// Units of one colo that go from one shard to another.
pub struct Transfer {
    pub colo: ColoId,
    pub from: ShardId,
    pub to: ShardId,
    pub units: Vec<Unit>,
    pub size: Size,
}

pub struct RebalancePlan {
    /// The shards and the layouts that the plan starts from.
    pub(super) members: Vec<Member>,
    pub(super) settled: Vec<Layout>,
    pub(super) catalog: Catalog,
    /// How the new shards join, if there are any.
    pub(super) addition: Option<ReshardPlan>,
    /// The layouts before any row moves, with the key to move set apart.
    pub(super) layouts: Vec<Layout>,
    /// Sorted by colo, source and target.
    pub(super) transfers: Vec<Transfer>,
    /// The shard to drain, and why it must stay in the cluster if it must.
    pub(super) drained: Option<(ShardId, Option<Error>)>,
}

impl RebalancePlan {
    pub(super) async fn new(
        topology: &Topology,
        catalog: &Catalog,
        (config, server): (&DatabaseConfig, &ServerConfig),
        goal: &Goal,
    ) -> Result<Self> {
        let urls = match goal {
            Goal::Add(urls) => &urls[..],
            Goal::Move { to: Destination::Url(url), .. } => std::slice::from_ref(&**url),
            _ => &[],
        };
        let (named, new) = positions(topology, urls);
        let addition = match &new[..] {
            [] => None,
            new => Some(ReshardPlan::adding(topology, catalog, config, server, new).await?),
        };
        let (tables, layouts) = (ShardedTable::list(topology, catalog).await?, super::settled_layouts(topology));
        let (members, settled) = (topology.stored.document.members.clone(), layouts.clone());
        let mut plan = Self {
            members,
            settled,
            catalog: catalog.clone(),
            addition,
            layouts,
            transfers: Vec::new(),
            drained: None,
        };
        match goal {
            Goal::Drain(shard) => {
                check_exists(topology, *shard)?;
                plan.drained =
                    Some((*shard, ReshardPlan::removing(topology, catalog, config, server, *shard).await.err()));
            }
            Goal::Move { colo, .. } if topology.map.colo_named(colo).is_none() => {
                let names: Vec<_> = topology.map.layouts().iter().map(|layout| &layout.name).collect();
                return Err(mismatch(format!("there is no colo {colo:?}"), format!("Use one of {names:?}.")));
            }
            Goal::Move { to: Destination::Position(shard), .. } => check_exists(topology, *shard)?,
            _ => {}
        }
        for ((layout, tables), colo) in plan.layouts.iter_mut().zip(&tables).zip((0..).map(ColoId)) {
            let listed =
                config.colos.iter().find(|colo| colo.name == layout.name).and_then(|colo| colo.shards.as_ref());
            let is_allowed = |shard: &ShardId| listed.is_none_or(|shards| shards.contains(shard));
            let (mut wanted, mut sizes) = (layout.clone(), None);
            match goal {
                Goal::Add(_) => wanted = balance::grown(layout, &named.iter().filter(is_allowed).collect()),
                Goal::Drain(shard) if layout.shards().contains(*shard) => {
                    wanted = balance::drained(layout, *shard, &heirs(topology, layout, *shard, is_allowed)?);
                }
                Goal::Even => {
                    let sizes = sizes.insert(Sizes::read(topology, layout, tables, Estimate::FromSample).await?);
                    wanted = balance::evened(layout, |unit| sizes.of(&[unit]).bytes);
                }
                Goal::Move { colo: name, key, to } if *name == layout.name => {
                    let declared =
                        topology.rules.sharded.iter().filter(|rule| rule.colo == colo).flat_map(|rule| rule.data_type);
                    let units = set_apart(layout, key, tables.iter().map(|table| table.key_type).chain(declared))?;
                    let position = if let Destination::Position(shard) = to { Some(*shard) } else { named.only() };
                    wanted = layout.clone();
                    position.into_iter().for_each(|shard| wanted.assign(&units, shard));
                }
                Goal::Drain(_) | Goal::Move { .. } => {}
            }
            let mut moves = BTreeMap::<_, Vec<Unit>>::new();
            for ((unit, from), (_, to)) in layout.units().zip(wanted.units()).filter(|(old, new)| old != new) {
                moves.entry((from, to)).or_default().push(unit);
            }
            if sizes.is_none() && !moves.is_empty() {
                let how = if layout.placed_keys().is_empty() { Estimate::FromStatistics } else { Estimate::FromSample };
                sizes = Some(Sizes::read(topology, layout, tables, how).await?);
            }
            let sizes = sizes.unwrap_or_default();
            let transfer =
                |((from, to), units): (_, Vec<_>)| Transfer { colo, from, to, size: sizes.of(&units), units };
            plan.transfers.extend(moves.into_iter().map(transfer));
        }
        if !plan.transfers.is_empty() {
            check_shards(topology, &tables.concat()).await?;
        }
        Ok(plan)
    }

    pub fn is_empty(&self) -> bool {
        self.addition.is_none() && self.transfers.is_empty() && !matches!(self.drained, Some((_, None)))
    }

    fn describe(&self, Transfer { colo, units, .. }: &Transfer) -> String {
        let Some(layout) = self.layouts.get(usize::from(colo.0)) else { return String::new() };
        let number = |unit: &Unit| if let Unit::Partition(number) = unit { Some(*number as usize) } else { None };
        let partitions: Vec<_> = units.iter().filter_map(number).collect();
        let keys = layout.placed_keys().iter().filter(|key| units.contains(&Unit::Key(key.hash)));
        let partitions =
            (!partitions.is_empty()).then(|| format!("{} partitions ({})", partitions.len(), ranges(&partitions)));
        let parts: Vec<_> = partitions.into_iter().chain(keys.map(|key| format!("key {}", key.text))).collect();
        format!("colo {:?}, {}", layout.name, parts.join(", "))
    }
}

/// The position that each URL has or will get, and the URLs that are no shards yet.
fn positions(topology: &Topology, urls: &[ShardUrl]) -> (ShardSet, Vec<ShardUrl>) {
    let (mut named, mut new) = (ShardSet::default(), Vec::new());
    for url in urls {
        let known = topology.shards.iter().find(|shard| shard.url().same_database(url));
        named.insert(known.map_or(ShardId((topology.shards.len() + new.len()) as u16), |shard| shard.id));
        new.extend(known.is_none().then(|| url.clone()));
    }
    (named, new)
}

fn check_exists(topology: &Topology, shard: ShardId) -> Result<()> {
    let hint = format!("Give a position from 0 to {}.", topology.shards.len() - 1);
    topology.shard(shard).map(drop).map_err(|_| mismatch(format!("there is no shard {shard}"), hint))
}

/// The shards that take over from a drained one: the colo's other owners, or else any that it may use.
fn heirs(
    topology: &Topology,
    layout: &Layout,
    drained: ShardId,
    is_allowed: impl Fn(&ShardId) -> bool,
) -> Result<ShardSet> {
    let others =
        |shards: &ShardSet| shards.iter().filter(|shard| *shard != drained && is_allowed(shard)).collect::<ShardSet>();
    let heirs =
        [others(&balance::owners(layout)), others(topology.map.all_shards())].into_iter().find(|it| !it.is_empty());
    heirs.ok_or_else(|| {
        let message = format!("colo {:?} has no other shard to go to than {drained}", layout.name);
        mismatch(message, "Add a shard first. If the colo has its own list of `shards`, extend that.")
    })
}

/// The tables of a colo may have keys of several types, and the text may be a value of more than one.
fn set_apart(layout: &mut Layout, text: &str, types: impl Iterator<Item = KeyType>) -> Result<Vec<Unit>> {
    let units: Vec<_> =
        types.filter_map(|it| it.read_text(text.as_bytes())).map(|key| layout.set_apart(&key)).collect();
    if units.is_empty() {
        let message = format!("{text:?} is not a value of the shard key of any table in colo {:?}", layout.name);
        return Err(mismatch(message, "Give --key as the column would show it."));
    }
    Ok(units)
}

async fn check_shards(topology: &Topology, tables: &[ShardedTable]) -> Result<()> {
    let (names, mut problems) = (tables.iter().map(|table| &table.sql).collect::<Vec<_>>(), Vec::new());
    for shard in &topology.shards {
        let control = shard.control().await?;
        for row in control.query_typed(include_str!("obstacles.sql"), &[(&names, Type::TEXT_ARRAY)]).await? {
            problems.push(shard.tag_error(mismatch(row.try_get::<_, &str>(0)?, row.try_get::<_, &str>(1)?)));
        }
    }
    let differences: Vec<_> = verify::schema::differences(topology).await?.iter().map(ToString::to_string).collect();
    if !differences.is_empty() {
        problems.push(
            mismatch("the shards do not pass \"verify\"", "Mend that first.").with_detail(differences.join("\n")),
        );
    }
    preflight::report(&problems)
}

impl fmt::Display for RebalancePlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_empty() { "Nothing has to move." } else { "Plan:" })?;
        for shard in self.addition.iter().flat_map(ReshardPlan::targets) {
            write!(f, "\n  add {shard}, with the schema and the reference tables")?;
        }
        for transfer @ Transfer { from, to, size, units, .. } in &self.transfers {
            let (rows, bytes) = (HumanCount(size.rows as u64), HumanBytes(size.bytes as u64));
            write!(f, "\n  from shard {from} to shard {to}: {}: {rows} rows, {bytes}", self.describe(transfer))?;
            if size.rows > LARGE_KEY_ROWS && units.iter().all(|unit| matches!(unit, Unit::Key(_))) {
                write!(f, "\n    A key moves in one transaction, and its writers wait until all its rows are copied.")?;
            }
        }
        match &self.drained {
            Some((shard, None)) => {
                write!(f, "\n  remove shard {shard}; unless it is the last, the last shard takes its position")?
            }
            Some((shard, Some(reason))) => write!(f, "\n  keep shard {shard} in the cluster: {}", reason.message())?,
            None => {}
        }
        if self.addition.as_ref().is_some_and(ReshardPlan::has_claims) {
            write!(
                f,
                "\nThe claims of unique values stay where they are, so most inserts of such values will use two shards."
            )?;
        }
        if !self.is_empty() {
            write!(f, "\nRows and sizes are estimates. Schema changes are refused until the command ends.")?;
        }
        Ok(())
    }
}
