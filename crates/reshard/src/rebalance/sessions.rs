//! The command's session on each shard, and the transaction over them in which a batch moves.
//!
//! The home shard's session holds the routers, and its commit decides the transaction. So a command that has lost its
//! hold can no longer commit. If the command dies, recovery finishes the other shards like those of any client.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;

use super::routers;
use crate::target;
use shardwire_base::error::{Error, Result};
use shardwire_base::fail_point;
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_cluster::claims::KeyFunctions;
use shardwire_cluster::control::ControlSession;
use shardwire_cluster::hold::SILENCE_LIMIT;
use shardwire_cluster::moves::{BatchCommit, Users};
use shardwire_cluster::store::{AdvisoryLock, Stored};
use shardwire_cluster::topology::Topology;
use shardwire_sql::quote;
use shardwire_txn::decision::{Decision, PreparedName};

const BEGIN: &str = "BEGIN; SET LOCAL lock_timeout = 100";
/// Rows are found by their places, and printed so that any session reads them back exactly.
const SOURCE_SETTINGS: &str = "SET LOCAL enable_seqscan = off; SET LOCAL DateStyle = 'ISO, YMD';
    SET LOCAL IntervalStyle = postgres; SET LOCAL extra_float_digits = 3; SET LOCAL search_path = pg_catalog, pg_temp";
/// Takes everything that the triggers of unique keys have posted, even for a deferrable key.
const DRAIN: &str =
    r#"SELECT step, key, owner, entries::pg_catalog.text FROM shardwire.drain($1, false, true, '{"": false}')"#;

pub struct Sessions<'a> {
    topology: &'a Topology,
    sessions: BTreeMap<ShardId, Arc<ControlSession>>,
    in_transaction: ShardSet,
    held: Vec<AdvisoryLock>,
}

impl<'a> Sessions<'a> {
    pub async fn open(topology: &'a Topology, shards: &ShardSet) -> Result<Self> {
        let open = async |id: ShardId| {
            let session = target::writer(topology.shard(id)?).await?;
            session.expire_after(SILENCE_LIMIT).await?;
            Ok::<_, Error>((id, session.kept_alive()))
        };
        let sessions = try_join_all(shards.iter().map(open)).await?.into_iter().collect();
        let this = Self { topology, sessions, in_transaction: ShardSet::default(), held: Vec::new() };
        this.home()?.batch_execute(&format!("SELECT pg_catalog.pg_advisory_lock({})", AdvisoryLock::Mover)).await?;
        Ok(this)
    }

    pub fn on(&self, shard: ShardId) -> Result<Arc<ControlSession>> {
        self.sessions.get(&shard).cloned().ok_or_else(|| Error::internal(format!("no session on shard {shard}")))
    }

    pub fn home(&self) -> Result<Arc<ControlSession>> {
        self.on(ShardId::HOME)
    }

    async fn run(&self, shard: ShardId, sql: &str) -> Result<()> {
        let named = self.topology.shard(shard)?;
        self.on(shard)?.batch_execute(sql).await.map_err(|error| named.tag_error(error))
    }

    /// Stops the routers from giving permits to these users. Returns whether all that were out came back in time.
    pub async fn hold(&mut self, users: Users, patience: Duration) -> Result<bool> {
        let (home, millis) = (self.home()?, patience.as_millis().max(1));
        for lock in [users.hold_lock(), users.running_lock()] {
            let sql = format!("SET LOCAL lock_timeout = {millis}; SELECT pg_catalog.pg_advisory_lock({lock})");
            // A lock that is granted just as the timeout fires stays with the session, though the statement fails.
            self.held.push(lock);
            match home.batch_execute(&sql).await {
                Err(error) if error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE) => return Ok(false),
                outcome => outcome?,
            }
            if lock as i32 == users.hold_lock() as i32 {
                routers::notify(self.topology.home()?).await?;
            }
        }
        Ok(true)
    }

    pub async fn release(&mut self) -> Result<()> {
        let unlock = |lock| format!("SELECT pg_catalog.pg_advisory_unlock({lock});");
        let sql: String = self.held.drain(..).rev().map(unlock).collect();
        self.run(ShardId::HOME, &sql).await?;
        routers::notify(self.topology.home()?).await
    }

    async fn join(&mut self, shard: ShardId) -> Result<()> {
        if !self.in_transaction.contains(shard) {
            self.in_transaction.insert(shard);
            self.run(shard, BEGIN).await?;
        }
        Ok(())
    }

    pub async fn begin(&mut self, source: ShardId, target: ShardId) -> Result<()> {
        self.in_transaction.extend([source, target]);
        let reading = format!("{BEGIN}; {SOURCE_SETTINGS}");
        tokio::try_join!(self.run(source, &reading), self.run(target, BEGIN)).map(drop)
    }

    /// Has the claims of the moved rows name the target. Every release comes before any claim, since a value has both.
    pub async fn forward_claims(&mut self, source: ShardId, target: ShardId) -> Result<()> {
        let secret = self.topology.secret.expose();
        for holder in [source, target] {
            let mut by_owner = BTreeMap::<ShardId, Vec<(String, String, String)>>::new();
            for row in self.on(holder)?.query_typed(DRAIN, &[(&secret, Type::TEXT)]).await? {
                let owner =
                    u16::try_from(row.try_get::<_, i32>(2)?).map_err(|_| Error::protocol("a claim has no owner"))?;
                by_owner.entry(ShardId(owner)).or_default().push((row.try_get(0)?, row.try_get(1)?, row.try_get(3)?));
            }
            for &owner in by_owner.keys() {
                self.join(owner).await?;
            }
            let apply = async |(&owner, calls): (&ShardId, &Vec<(String, String, String)>)| {
                let (session, named, holder) = (self.on(owner)?, self.topology.shard(owner)?, i32::from(holder.0));
                for (step, id, entries) in calls {
                    let sql = KeyFunctions { id, secret }.sql("apply");
                    let applied = session
                        .query_typed(
                            &sql,
                            &[(&secret, Type::TEXT), (step, Type::TEXT), (&holder, Type::INT4), (entries, Type::TEXT)],
                        )
                        .await;
                    applied.map_err(|error| named.tag_error(error))?;
                }
                Ok::<_, Error>(())
            };
            try_join_all(by_owner.iter().map(apply)).await?;
        }
        Ok(())
    }

    pub async fn roll_back(&mut self) -> Result<()> {
        let shards = std::mem::take(&mut self.in_transaction);
        try_join_all(shards.iter().map(|shard| self.run(shard, "ROLLBACK"))).await.map(drop)
    }

    /// Commits the rows together with the map that has them on their new shard.
    pub async fn commit(&mut self, stored: &mut Stored) -> Result<()> {
        self.join(ShardId::HOME).await?;
        let id = PreparedName::new_id(rand::random(), rand::random(), &self.in_transaction);
        let others: Vec<_> = self.in_transaction.iter().filter(|&shard| shard != ShardId::HOME).collect();
        let name = |shard| PreparedName::new(self.topology, ShardId::HOME, shard, &id);
        if let Some(batch) = &mut stored.document.batch {
            batch.commit = Some(BatchCommit { id: id.clone(), shards: others.clone() });
        }
        let home = self.home()?;
        let decide =
            format!("SET LOCAL lock_timeout = 0; INSERT INTO shardwire.decisions VALUES ({})", quote::literal(&id));
        self.run(ShardId::HOME, &decide).await?;
        let prepare = async |&shard: &ShardId| {
            let sql = format!("PREPARE TRANSACTION {}", quote::literal(&name(shard).to_string()));
            let named = self.topology.shard(shard)?;
            self.on(shard)?.commit_replicated(&sql).await.map_err(|error| named.tag_error(error))
        };
        tokio::try_join!(try_join_all(others.iter().map(prepare)), stored.write(&**home))?;
        fail_point::reach("rebalance.prepared").await;
        home.commit_replicated("COMMIT").await?;
        fail_point::reach("rebalance.decided").await;
        let finish = async |&shard: &ShardId| {
            let named = self.topology.shard(shard)?;
            match self.on(shard)?.batch_execute(&Decision::Commit.statement(&name(shard))).await {
                // A router's recovery has finished it, or is just doing so.
                Err(error)
                    if [SqlState::UNDEFINED_OBJECT, SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE]
                        .iter()
                        .any(|it| error.code() == Some(it)) =>
                {
                    let commit = BatchCommit { id: id.clone(), shards: vec![shard] };
                    while !commit.is_finished(self.topology).await? {
                        tokio::time::sleep(Duration::from_millis(2)).await;
                    }
                    Ok(())
                }
                outcome => outcome.map_err(|error| named.tag_error(error)),
            }
        };
        try_join_all(others.iter().map(finish)).await?;
        self.in_transaction = ShardSet::default();
        Ok(())
    }
}
