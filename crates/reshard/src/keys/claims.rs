//! Keeps the targets' claims in step with their rows.

use std::collections::BTreeMap;

use futures_util::future::try_join_all;
use tokio_postgres::{Client, SimpleQueryRow};

use crate::feed::Feeds;
use crate::snapshot::CopySnapshot;
use crate::{ReshardPlan, compare, target};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::sqlstate;
use shardwire_cluster::claims::KeyFunctions;
use shardwire_cluster::control::ControlSession;

/// Empties the transaction's outbox, and says how many claims each value has gained.
pub const TAKE_CHANGES: &str = "WITH taken AS (
        DELETE FROM shardwire.outbox WHERE xact = pg_catalog.pg_current_xact_id_if_assigned() RETURNING *)
    SELECT key, owner, entry, pg_catalog.sum(CASE step WHEN 'claim' THEN 1 ELSE -1 END)
    FROM taken WHERE step IN ('claim', 'release') GROUP BY key, owner, entry";

/// Claims that one call can make or release.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Group {
    owner: ShardId,
    key: String,
    holder: ShardId,
}

/// For each value, how many claims are still to be made. A negative number stands for claims to release.
#[derive(Default)]
pub struct WaitingClaims(BTreeMap<Group, BTreeMap<String, isize>>);

impl WaitingClaims {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Takes a row of [`TAKE_CHANGES`]. A release cancels a claim that is waiting.
    pub fn add(&mut self, holder: ShardId, row: &SimpleQueryRow) -> Result<()> {
        let read = || {
            let group = Group { owner: ShardId(row.get(1)?.parse().ok()?), key: row.get(0)?.to_owned(), holder };
            Some((group, row.get(2)?.to_owned(), row.get(3)?.parse::<isize>().ok()?))
        };
        let (group, entry, gain) = read().ok_or_else(|| Error::protocol("a shard sent an unreadable claim"))?;
        *self.0.entry(group).or_default().entry(entry).or_default() += gain;
        Ok(())
    }

    /// Makes the releases, and then the claims. Those whose values are taken go on waiting.
    pub async fn forward(&mut self, plan: &ReshardPlan, owners: Vec<(ShardId, &Client)>) -> Result<()> {
        let mut forwarding = Vec::new();
        for (owner, session) in owners {
            forwarding.push(self.forward_to(plan, owner, session));
        }
        let taken = try_join_all(forwarding).await?;
        self.0.clear();
        for (group, entry) in taken.into_iter().flatten() {
            *self.0.entry(group).or_default().entry(entry).or_default() += 1;
        }
        Ok(())
    }

    async fn forward_to(&self, plan: &ReshardPlan, owner: ShardId, session: &Client) -> Result<Vec<(Group, String)>> {
        let mut taken = Vec::new();
        for sign in [-1, 1] {
            for (group, gains) in &self.0 {
                let mut entries = Vec::new();
                for (entry, gain) in gains.iter().filter(|_| group.owner == owner).collect::<Vec<_>>() {
                    entries.extend(vec![entry.clone(); (gain * sign).max(0).unsigned_abs()]);
                }
                let functions = KeyFunctions { id: &group.key, secret: plan.to.secret.expose() };
                match sign {
                    _ if entries.is_empty() => {}
                    -1 => functions.release(session, group.holder, &entries).await?,
                    _ => {
                        let entries = functions.claim(session, group.holder, &entries).await?;
                        taken.extend(entries.into_iter().map(|entry| (group.clone(), entry)));
                    }
                }
            }
        }
        Ok(taken)
    }

    fn count(&self, key: &str) -> i128 {
        let groups = self.0.iter().filter(|(group, _)| group.key == key);
        groups.flat_map(|(_, gains)| gains.values()).sum::<isize>() as i128
    }
}

/// Claims the values of the copied rows. They come from snapshots that agree, so a duplicate is a real one.
pub async fn fill(plan: &ReshardPlan) -> Result<()> {
    if !plan.has_claims() {
        return Ok(());
    }
    let connect = async || -> Result<Vec<ControlSession>> {
        let sessions = try_join_all(plan.targets().map(target::writer)).await?;
        try_join_all(sessions.iter().map(|session| session.batch_execute("SET synchronous_commit = off"))).await?;
        Ok(sessions)
    };
    let (readers, writers) = (connect().await?, connect().await?);
    for key in plan.keys().filter(|key| key.parent().is_none()) {
        let functions = KeyFunctions { id: &key.id, secret: plan.to.secret.expose() };
        if let Some(value) = functions.claim_all(&readers, &writers).await? {
            return Err(super::duplicated(format!("{key} has the value {value} in several rows")));
        }
        let tidy = format!("TRUNCATE shardwire.outbox; ANALYZE {}", functions.table());
        try_join_all(writers.iter().map(|writer| writer.batch_execute(&tidy))).await?;
    }
    Ok(())
}

/// Proves that the targets' claims match their rows. Of a key that has waiting claims, only the number is compared.
pub async fn compare(plan: &ReshardPlan, feeds: &Feeds) -> Result<()> {
    if !plan.has_claims() {
        return Ok(());
    }
    let conflicts = feeds.conflicts().lock().await;
    let snapshots = try_join_all(plan.targets().map(CopySnapshot::now)).await?;
    let unique = plan.keys().filter(|key| key.parent().is_none());
    let keys: Vec<_> = unique.map(|key| (conflicts.claims.count(&key.id), key)).collect();
    drop(conflicts);
    for (waiting, key) in keys {
        let functions = KeyFunctions { id: &key.id, secret: plan.to.secret.expose() };
        let totals = feeds.alongside(functions.totals(snapshots.iter().map(CopySnapshot::client))).await?;
        if totals.values != totals.claims + waiting || waiting == 0 && !totals.agree() {
            let message = format!("the new claims of {key} do not match its values");
            return Err(Error::new(sqlstate::DATA_CORRUPTED, message).with_hint(compare::NO_OTHER_WRITERS));
        }
    }
    Ok(())
}
