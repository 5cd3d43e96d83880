//! Brings the stored rules in line with the config, but only if no existing row would belong elsewhere.

use crate::config::{ColoConfig, DatabaseConfig};
use crate::control::ControlSession;
use crate::hold::Hold;
use crate::store::{AdvisoryLock, ClusterDocument, ShardState, Stored, map_copy, mismatch};
use crate::topology::Topology;
use crate::{load_catalog, verify};
use shardwire_base::error::Result;
use shardwire_base::placement::{ColoId, Distribution, Epoch, HashFunction, Layout, Rule, Rules};
use shardwire_catalog::{Catalog, Relation};

pub(super) fn initial_layout(colo: &ColoConfig, shard_count: usize) -> Result<Layout> {
    let name = &colo.name;
    let fits = |layout: &Layout| layout.shards().iter().all(|shard| shard.index() < shard_count);
    let layout = colo.initial_layout(shard_count).filter(fits).ok_or_else(|| {
        mismatch(format!("colo {name:?} names a shard that does not exist"), "Correct its [[colos]] entry.")
    })?;
    let shards = colo.shards.as_ref().map_or(shard_count, Vec::len);
    if colo.hash == HashFunction::Postgres && !(layout.partitions() as usize).is_multiple_of(shards) {
        let message = format!("colo {name:?} has hash = \"postgres\" and {} partitions", layout.partitions());
        return Err(mismatch(message, format!("Give it a multiple of {shards}, or leave `partitions` out.")));
    }
    if layout.shards().len() < shards {
        tracing::warn!(colo = name, shards, "the colo has fewer partitions than shards, so some shards stay idle");
    }
    Ok(layout)
}

/// Whether a stored layout is what the config asks for. Once rows have moved the match is loose, since that leaves
/// layouts that no config would produce.
fn satisfies(layout: &Layout, colo: &ColoConfig, document: &ClusterDocument, config_is_outdated: bool) -> bool {
    if document.epoch == Epoch::FIRST && !document.is_rebalanced {
        return colo.initial_layout(document.members.len()).as_ref() == Some(layout);
    }
    layout.hash == colo.hash
        && layout.hash_part == colo.hash_part
        && colo.partitions.is_none_or(|partitions| partitions == layout.partitions())
        && (config_is_outdated
            || colo.shards.as_ref().is_none_or(|shards| layout.owners().iter().all(|shard| shards.contains(shard))))
}

/// The topology under the config's rules, if they are not the stored ones. Fails if any row would then be on the wrong
/// shard.
pub async fn proposed_rules(
    current: &Topology,
    config: &DatabaseConfig,
    config_is_outdated: bool,
) -> Result<Option<Topology>> {
    let mut stored = current.stored.clone();
    let document = &mut stored.document;
    let mut ids = Vec::new();
    for colo in &config.colos {
        let position = document.colos.iter().position(|layout| layout.name == colo.name);
        ids.push(ColoId(position.unwrap_or(document.colos.len()) as u16));
        match position {
            Some(at) if satisfies(&document.colos[at], colo, document, config_is_outdated) => {}
            Some(at) => document.colos[at] = initial_layout(colo, document.members.len())?,
            None => document.colos.push(initial_layout(colo, document.members.len())?),
        }
    }
    let renumbered = |rule: &Rule| Some(Rule { colo: *ids.get(usize::from(rule.colo.0))?, ..rule.clone() });
    let sharded = config.rules.sharded.iter().filter_map(renumbered).collect();
    document.rules = Rules { sharded, reference: config.rules.reference.clone() };
    if document.colos == current.stored.document.colos && same_rules(&document.rules, &current.rules) {
        return Ok(None);
    }
    if stored.state == ShardState::Resharding {
        let hint = "Use the stored rules until \"shardwire reshard\" has finished.";
        return Err(mismatch("the sharding rules cannot change during a reshard", hint));
    }
    (stored.state, stored.revision) = (ShardState::Ready, stored.revision + 1);
    let proposed = Topology::new(stored, current.shards.clone());
    check_rows(current, &proposed).await?;
    Ok(Some(proposed))
}

fn same_rules(a: &Rules, b: &Rules) -> bool {
    fn same_items<T: PartialEq>(a: &[T], b: &[T]) -> bool {
        a == b || a.iter().all(|item| b.contains(item)) && b.iter().all(|item| a.contains(item))
    }
    same_items(&a.sharded, &b.sharded) && same_items(&a.reference, &b.reference)
}

/// Stores the config's rules if they differ, and says whether they did. Every router then follows them.
pub async fn adopt_rules(current: &Topology, config: &DatabaseConfig, config_is_outdated: bool) -> Result<bool> {
    // Checked before taking the hold, so that a config that will be refused does not stall clients.
    let Some(proposed) = proposed_rules(current, config, config_is_outdated).await? else { return Ok(false) };
    let home = current.home()?;
    let setup = home.session().await?;
    setup.batch_execute(&format!("SELECT pg_advisory_lock({})", AdvisoryLock::Setup)).await?;
    let hold = Hold::take_patiently(home).await?;
    let latest = Stored::read(&setup).await?;
    if latest.revision == current.stored.revision && latest.state != ShardState::Resharding {
        if proposed.stored.document.needs_latest_format() {
            refuse_older_routers(&setup).await?;
        }
        let catalog = check_rows(current, &proposed).await?;
        load_catalog::spread_sequences(&proposed, &catalog).await?;
        map_copy::withdraw(&current.shards).await?;
        proposed.stored.write(&**hold.session()).await?;
        tracing::info!(database = config.name, "stored the config's new sharding rules");
    }
    Ok(true)
}

/// A router of 0.1.0 does not start with a map that it cannot read, but one that is running would keep its old map.
pub async fn refuse_older_routers(home: &ControlSession) -> Result<()> {
    let holders = |lock: AdvisoryLock| {
        format!(
            "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND (classid, objid) = ({lock})
             AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
        )
    };
    let sql = format!(
        "SELECT coalesce(host(client_addr), 'a local socket') FROM pg_stat_activity WHERE pid IN ({} EXCEPT {}) LIMIT 1",
        holders(AdvisoryLock::Present),
        holders(AdvisoryLock::ReadsLatestFormat)
    );
    let Some(row) = home.query_typed_opt(&sql, &[]).await? else { return Ok(()) };
    let message = format!("a router of an earlier release is connected from {}", row.try_get::<_, &str>(0)?);
    Err(mismatch(message, "Upgrade every router before you add a `hash_part` or a `preset`, or move rows."))
}

/// Returns the catalog under the proposed rules.
async fn check_rows(current: &Topology, proposed: &Topology) -> Result<Catalog> {
    let before = load_catalog::load(current, None).await?;
    let after = load_catalog::load(proposed, Some(&before)).await?;
    if let Some(fault) = after.faults().find(|fault| !before.faults().any(|old| old == *fault)) {
        return Err(fault.clone());
    }
    for table in after.relations() {
        let Some(old) = before.relation_by_oid(table.oid) else { continue };
        let layout = |topology: &Topology, table: &Relation| topology.map.layout(table.key()?.0).cloned();
        if old.distribution == table.distribution && layout(current, old) == layout(proposed, table) {
            continue;
        }
        if let Some(finding) = verify::first_problem(proposed, table).await? {
            let (name, was, would_be) = (verify::name_of(table), describe(current, old), describe(proposed, table));
            let message =
                format!("the config would place the rows of {name} elsewhere: it is {was}, and would be {would_be}");
            let hint = "Restore the earlier rule, or empty the table first and load its rows again through the router.";
            return Err(mismatch(message, hint).with_detail(finding));
        }
    }
    Ok(after)
}

fn describe(topology: &Topology, table: &Relation) -> String {
    match table.key().and_then(|(colo, column)| Some((topology.map.layout(colo)?, column))) {
        Some((layout, column)) => format!("sharded by {:?} (colo {layout:?})", column.name),
        None if table.distribution == Distribution::Reference => "a reference table".into(),
        None => "unsharded".into(),
    }
}
