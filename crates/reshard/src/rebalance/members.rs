//! Adds shards that own no partitions yet, and removes one that owns none any more.
//!
//! Either changes the sequences of every shard, so all transactions are held for a moment, as at a reshard's cutover.
//! The steps and the job are those of a reshard that has no sources, or no targets.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::time::sleep;

use super::routers::{self, Waiting};
use super::table::{columns, pipe};
use crate::job::{Job, ReshardLock};
use crate::monitor::{Monitor, Watched};
use crate::sequences::Sequences;
use crate::status::ReshardStep;
use crate::{ReshardPlan, cutover, dump, keys, target};
use shardwire_base::error::Result;
use shardwire_base::fail_point;
use shardwire_base::placement::Distribution;
use shardwire_catalog::{Oid, Relation};
use shardwire_cluster::hold::Hold;
use shardwire_cluster::{setup, verify};
use shardwire_txn::recovery;

const FIRST_PATIENCE: Duration = Duration::from_millis(100);
const LONGEST_PATIENCE: Duration = Duration::from_secs(2);
/// Clients run for this many times as long as a failed attempt has held them.
const BREAK_FACTOR: u32 = 5;

pub async fn add(lock: &ReshardLock, plan: &mut ReshardPlan, pg_dump: &Path) -> Result<()> {
    lock.begin(&Job::new(plan), &plan.from).await?;
    fail_point::reach("rebalance.adding").await;
    // The schema is read again, because schema changes are refused only from here on.
    plan.read_schema().await?;
    plan.check_keys_can_stay()?;
    let (plan, monitor) = (&*plan, &Monitor::new(0));
    let work = async {
        let script = dump::schema(pg_dump, plan).await?;
        let deferred = try_join_all(plan.targets().map(|shard| target::prepare(plan, shard, &script))).await?;
        let mut copies = ReferenceCopies::default();
        copies.refresh(plan).await?;
        try_join_all(plan.targets().zip(&deferred).map(|(shard, statements)| target::finish(shard, statements)))
            .await?;
        keys::install::all(plan).await?;
        fail_point::reach("rebalance.schema").await;
        switch(lock, plan, &mut copies, monitor).await
    };
    crate::watching(lock, monitor, Watched::of(plan)?, work).await
}

pub async fn remove(lock: &ReshardLock, plan: &mut ReshardPlan) -> Result<()> {
    lock.begin(&Job::new(plan), &plan.from).await?;
    plan.read_schema().await?;
    plan.check_keys_can_stay()?;
    let (plan, monitor, mut copies) = (&*plan, &Monitor::new(0), ReferenceCopies::default());
    crate::watching(lock, monitor, Watched::of(plan)?, switch(lock, plan, &mut copies, monitor)).await
}

async fn switch(lock: &ReshardLock, plan: &ReshardPlan, copies: &mut ReferenceCopies, monitor: &Monitor) -> Result<()> {
    monitor.set_step(ReshardStep::CuttingOver);
    let (ticket, mut patience) = (cutover::ask_routers_to_prepare(lock, plan).await?, FIRST_PATIENCE);
    loop {
        cutover::routers_are_ready(lock, ticket, monitor).await?;
        let mut waiting = Waiting::new(monitor);
        while let Some(reason) = routers::find_stranger(plan.from.home()?, &plan.from.shards).await? {
            waiting.pause(&reason).await;
        }
        let Some(obstacle) = attempt(plan, copies, patience).await? else { return Ok(()) };
        monitor.say(&format!("{obstacle}; clients go on, and the list of shards is changed later"));
        sleep(patience * BREAK_FACTOR).await;
        patience = LONGEST_PATIENCE.min(patience * 3 / 2);
    }
}

/// Publishes the new list of shards, or returns what is in the way.
async fn attempt(plan: &ReshardPlan, copies: &mut ReferenceCopies, patience: Duration) -> Result<Option<String>> {
    let (home, sequences) = (plan.from.home()?, Sequences::lay_out_targets(plan).await?);
    copies.refresh(plan).await?;
    try_join_all(plan.from.shards.iter().chain(&plan.to.shards).map(|shard| shard.control())).await?;
    let Some(hold) = Hold::take(home.session().await?, patience).await? else {
        return Ok(Some("a transaction stayed open, or a router is slow to answer".into()));
    };
    if let Some(stranger) = routers::find_stranger(home, &plan.from.shards).await? {
        return Ok(Some(format!("{stranger}, is in the way")));
    } else if recovery::settle(&plan.from, &plan.logins).await? > 0 {
        return Ok(Some("a prepared transaction is still undecided".into()));
    }
    copies.refresh(plan).await?;
    if let Some(obstacle) = sequences.carry(hold.session()).await? {
        return setup::repair_sequences(&plan.from).await.map(|()| Some(obstacle));
    }
    fail_point::reach("rebalance.sequences").await;
    cutover::publish(plan, &hold).await?;
    try_join_all(plan.from.shards.iter().map(|shard| routers::raise_fence(shard, plan.to.stored.revision))).await?;
    fail_point::reach("rebalance.published").await;
    Ok(None)
}

/// For each reference table, a summary of the row versions that the new shards were given.
#[derive(Default)]
struct ReferenceCopies(HashMap<Oid, String>);

impl ReferenceCopies {
    /// Copies the tables again that have changed on the home shard.
    async fn refresh(&mut self, plan: &ReshardPlan) -> Result<()> {
        let is_reference = |table: &&Relation| table.distribution == Distribution::Reference;
        if plan.targets.is_empty() || !plan.catalog.relations().any(|table| is_reference(&table)) {
            return Ok(());
        }
        let home = plan.from.home()?;
        let reader = home.session().await?;
        reader.batch_execute("SET row_security = off; BEGIN ISOLATION LEVEL REPEATABLE READ").await?;
        for table in verify::tables(&plan.from, &plan.catalog).await?.into_iter().filter(is_reference) {
            let (sql, columns) = (table.sql(), columns(table)?);
            let summary =
                format!("SELECT concat(count(*), ' ', sum(hashtidextended(ctid, xmin::text::int8))) FROM ONLY {sql}");
            let summary: String = reader.query_typed_one(&summary, &[]).await?.try_get(0)?;
            if self.0.insert(table.oid, summary.clone()) == Some(summary) {
                continue;
            }
            for shard in plan.targets() {
                let (writer, failed) = (target::writer(shard).await?, |error| shard.tag_error(error));
                writer.batch_execute(&format!("BEGIN; DELETE FROM ONLY {sql}")).await.map_err(failed)?;
                let into = if columns.is_empty() { sql.clone() } else { format!("{sql} ({columns})") };
                pipe((home, &reader), &format!("SELECT {columns} FROM ONLY {sql}"), (shard, &writer), &into, |_| {})
                    .await?;
                writer.batch_execute("COMMIT").await.map_err(failed)?;
            }
        }
        Ok(())
    }
}
