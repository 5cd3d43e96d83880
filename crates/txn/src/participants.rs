//! The connections that one client holds: those in its transaction, and those that are pinned between transactions.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use futures_util::future::{join_all, try_join_all};
use tokio::time::timeout;

use super::block::Block;
use super::cancel::CancelHandle;
use super::client_state::ClientState;
use super::cluster_view::ClusterView;
use super::deadlock::{Deadlocks, Watch};
use super::participant::{Participant, PinLevel};
use super::pinning;
use super::settings::SettingsSync;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::sqlstate;
use shardwire_base::wire::backend::Status;
use shardwire_cluster::config::Login;
use shardwire_cluster::connection::ReplyAction;
use shardwire_cluster::pool::{Lane, Lease, Pool};
use shardwire_cluster::shard::Shard;
use shardwire_cluster::target::{ServerRole, Target};

/// Dereferences to the connections that have joined the transaction, sorted by target.
pub struct Participants {
    /// The role to connect as. `None` means the login in each shard's URL.
    login: Option<Login>,
    cancel: CancelHandle,
    deadlocks: Arc<Deadlocks>,
    /// The registration with the deadlock detector. The field is
    /// declared before the connections, so that it is dropped before they go to other clients.
    watch: Option<Watch>,
    joined: Vec<Participant>,
    /// Pinned connections that the present transaction has not used.
    parked: Vec<Participant>,
}

impl Participants {
    pub fn new(login: Option<Login>, deadlocks: Arc<Deadlocks>) -> Self {
        Self { login, cancel: CancelHandle::default(), deadlocks, watch: None, joined: Vec::new(), parked: Vec::new() }
    }

    pub fn login(&self) -> Option<&Login> {
        self.login.as_ref()
    }

    #[inline]
    pub fn cancel_handle(&self) -> &CancelHandle {
        &self.cancel
    }

    #[inline]
    pub fn has_parked(&self) -> bool {
        !self.parked.is_empty()
    }

    /// Where the target's connection is, or else where it would be inserted.
    #[inline]
    pub fn position(&self, target: Target) -> Result<usize, usize> {
        self.joined.binary_search_by_key(&target, Participant::target)
    }

    #[inline]
    pub fn get(&mut self, target: impl Into<Target>) -> Result<&mut Participant> {
        let target = target.into();
        match self.position(target) {
            Ok(at) => Ok(&mut self.joined[at]),
            Err(_) => Err(Error::internal(format!("the transaction has not joined shard {}", target.shard))),
        }
    }

    /// Adds a connection to the transaction, and returns its position.
    #[inline]
    pub fn insert(&mut self, participant: Participant) -> usize {
        let (Ok(at) | Err(at)) = self.position(participant.target());
        self.joined.insert(at, participant);
        at
    }

    /// Takes all connections out of the transaction.
    pub fn take_joined(&mut self) -> Vec<Participant> {
        std::mem::take(&mut self.joined)
    }

    /// A shard that the client already has a connection to, or else a random one, preferring those that are reachable
    /// and have a free connection.
    pub fn any_shard(&self, cluster: &ClusterView) -> ShardId {
        let held = self.joined.first().map(Participant::shard);
        if let Some(shard) = held.or_else(|| self.parked.iter().map(Participant::shard).min()) {
            return shard;
        }
        let (shards, size) = (&cluster.topology().shards, cluster.database().config().pool_size);
        let from_random = shards.iter().cycle().skip(rand::random_range(0..shards.len().max(1))).take(shards.len());
        let delay = |shard: &&Arc<Shard>| {
            let pool = shard.pool(ServerRole::Primary, self.login(), Lane::Main);
            (shard.is_probe_overdue() || pool.is_unreachable(), pool.is_exhausted(size))
        };
        let mut candidates = from_random.clone();
        let best = candidates.find(|shard| delay(shard) == (false, false)).or_else(|| from_random.min_by_key(delay));
        best.map_or(ShardId::HOME, |shard| shard.id)
    }

    #[inline]
    pub fn pool(&self, cluster: &ClusterView, target: Target, lane: Lane) -> Result<Arc<Pool>> {
        Ok(cluster.topology().shard(target.shard)?.pool(target.role, self.login(), lane))
    }

    /// Takes a connection with no transaction open: the client's pinned one, or else one from the pool. It does not
    /// join the transaction.
    pub async fn take(
        &mut self,
        cluster: &ClusterView,
        client: &ClientState,
        target: Target,
        lane: Lane,
        sync: SettingsSync,
    ) -> Result<Participant> {
        let settings = client.settings_for(sync);
        let mut participant = match self.parked.iter().position(|participant| participant.target() == target) {
            Some(at) => {
                let mut participant = self.parked.swap_remove(at);
                if !participant.is_silent() {
                    return Err(pinning::lost(&format!("{} closed it", participant.shard_name())));
                }
                participant
            }
            None => {
                let pool = self.pool(cluster, target, lane)?;
                let idle = |is_holder| pool.take_idle(settings.fingerprint, client.sequences.wanted(), is_holder);
                let mut lease = match idle(false).or_else(|| self.cancel.has_targets().then(|| idle(true))?) {
                    Some(lease) => lease,
                    None => Box::pin(self.wait_for_lease(cluster, target, lane)).await?,
                };
                if sync != SettingsSync::Any && !client.only_sets && !settings.suit(&lease) {
                    let connect = cluster.topology().shard(target.shard)?.connect(target.role, self.login());
                    let exchange = Box::pin(lease.exchange(|other| settings.suit(other), connect));
                    lease = self.cancel.unless_cancelled(exchange).await??;
                }
                let mut participant = Participant::new(lease, &self.cancel);
                client.sequences.take_over(&mut participant);
                participant
            }
        };
        if participant.applied != Some(settings.fingerprint)
            && sync != SettingsSync::Any
            && let Err(error) = Box::pin(participant.adopt(settings)).await
        {
            self.park_or_release(participant)?;
            return Err(error);
        }
        participant.translate_by(client.catalog(cluster.catalog()));
        Ok(participant)
    }

    async fn wait_for_lease(&self, cluster: &ClusterView, target: Target, lane: Lane) -> Result<Lease> {
        let (shard, pool) = (cluster.topology().shard(target.shard)?, self.pool(cluster, target, lane)?);
        let size = if lane == Lane::Main { cluster.database().config().pool_size } else { 1 };
        let limit = cluster.database().server().pool_timeout;
        let _timer = shard.pools.waits.time();
        let holds = self.cancel.backends();
        let lease = pool.lease(size, &holds, || shard.connect(target.role, self.login()));
        self.cancel.unless_cancelled(timeout(limit, lease)).await?.map_err(|_| {
            let message = format!("no connection to {shard} came free within {} ms", limit.as_millis());
            let cause = if pool.finds_shard_full() { "the shard's max_connections" } else { "pool_size" };
            Error::new(sqlstate::TOO_MANY_CONNECTIONS, message)
                .with_hint(format!("Shorten transactions, or raise {cause} or pool_timeout_ms."))
        })?
    }

    /// Keeps a pinned connection for the client's next transaction, and gives any other back to its pool.
    pub fn park_or_release(&mut self, mut participant: Participant) -> Result<()> {
        if !participant.is_pinned() {
            return Ok(());
        }
        if !participant.is_idle() || participant.loss().is_some() {
            return Err(pinning::lost(&participant.loss().map(|error| error.message()).unwrap_or_default()));
        }
        participant.pin();
        self.parked.push(participant);
        Ok(())
    }

    /// Queues on a joining connection the block's `BEGIN`, modes and savepoints, and the deadlock detector's tag.
    /// `begin` is used if the client sent no `BEGIN`.
    #[inline]
    pub fn replay_block(&mut self, participant: &mut Participant, block: &Block, begin: Option<&str>) {
        block.replay_opening(participant, begin);
        // The tag comes before the savepoints, so that no `ROLLBACK TO` releases it.
        participant.marks.holds_owner_lock = self.tag(participant);
        block.replay_savepoints(participant);
    }

    /// Tags connections that joined without [`Self::replay_block`].
    pub fn tag_all(&mut self) {
        for mut participant in self.take_joined() {
            self.tag(&mut participant);
            self.insert(participant);
        }
    }

    /// Returns false for the transaction's first connection, which needs no tag.
    #[inline]
    fn tag(&mut self, participant: &mut Participant) -> bool {
        // A pinned connection may hold locks between transactions, so it counts as the transaction's first connection.
        let Some(first) = self.parked.first().or(self.joined.first()) else { return false };
        let watch = || self.deadlocks.watch(first.shard(), first.pid(), self.cancel.clone());
        self.watch.get_or_insert_with(watch).tag(participant);
        true
    }

    /// The key of the owner lock, if this shard's connection holds it.
    pub fn owner_key(&self, shard: ShardId) -> Option<u128> {
        let holder = &self.joined[self.position(shard.into()).ok()?];
        self.watch.as_ref().filter(|_| holder.marks.holds_owner_lock).map(|watch| watch.owner_key)
    }

    pub fn pinned_shards(&self) -> ShardSet {
        self.parked
            .iter()
            .chain(&self.joined)
            .filter(|participant| participant.is_pinned())
            .map(Participant::shard)
            .collect()
    }

    /// Marks for closing the connections with state that no query reveals, such as a random seed. Nothing else resets
    /// it.
    pub fn discard_hidden_state(&mut self) {
        for participant in self.parked.iter_mut().chain(&mut self.joined) {
            if std::mem::take(&mut participant.has_hidden_state) {
                participant.close_after_use();
            }
        }
    }

    /// Queues a `BEGIN` on each connection that is not in a block yet.
    pub fn open_blocks(&mut self) {
        self.iter_mut()
            .filter(|participant| participant.status() == Status::Idle)
            .for_each(|participant| participant.begin("BEGIN"));
    }

    /// Runs `sql` on every connection of the transaction.
    pub async fn broadcast(&mut self, sql: &str) -> Result<()> {
        self.iter_mut().for_each(|participant| participant.query(sql, ReplyAction::Swallow));
        self.settle().await
    }

    /// Waits for all replies that are still owed.
    pub async fn settle(&mut self) -> Result<()> {
        match &mut self.joined[..] {
            [only] => only.settle().await,
            all => Box::pin(try_join_all(all.iter_mut().map(|participant| participant.settle()))).await.map(drop),
        }
    }

    pub async fn roll_back(&mut self) {
        join_all(self.iter_mut().map(Participant::roll_back)).await;
    }

    /// Whether there are connections, and none has done anything that cannot be replayed.
    #[inline]
    pub fn are_incidental(&self) -> bool {
        !self.is_empty() && self.iter().all(|participant| participant.pin_level == PinLevel::Incidental)
    }

    /// Prepares an open block to wait for the client. A Sync stops the shards' statement timers, and if the transaction
    /// has done nothing that cannot be replayed, its connections go back to their pools.
    pub async fn end_batch(&mut self) -> Result<()> {
        if self.are_incidental() {
            Box::pin(self.roll_back()).await;
            self.release();
        }
        self.iter_mut().filter(|participant| participant.is_unsynced()).for_each(|participant| participant.sync());
        self.settle().await
    }

    /// No cancel reaches a shard from here to the end of the transaction.
    pub async fn stop_cancels(&mut self) {
        self.cancel.shield();
        self.cancel.quiet().await;
        self.cancel.take_reason();
    }

    /// From here on the deadlock detector cannot pick the transaction as a victim.
    #[inline]
    pub fn stop_watching(&mut self) {
        self.watch = None;
    }

    /// Gives the transaction's connections back to their pools.
    #[inline]
    pub fn release(&mut self) {
        self.stop_watching();
        self.joined.clear();
    }
}

impl Deref for Participants {
    type Target = [Participant];

    #[inline]
    fn deref(&self) -> &[Participant] {
        &self.joined
    }
}

impl DerefMut for Participants {
    #[inline]
    fn deref_mut(&mut self) -> &mut [Participant] {
        &mut self.joined
    }
}
