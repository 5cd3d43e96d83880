//! Serves `LISTEN` for many clients over one connection to each shard. Every shard is needed, since a trigger's
//! `NOTIFY` runs on the shard of its row.
//!
//! A notification is sent on one shard and received by one connection, so each subscriber gets it once.

mod listen_connection;
mod subscriptions;

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::watch;

use self::listen_connection::ListenConnection;
use self::subscriptions::{Inbox, Subscriptions};
use super::database::Database;
use shardwire_base::error::Result;
use shardwire_base::placement::ShardSet;

#[derive(Clone)]
pub struct Listeners(Arc<Hub>);

struct Hub {
    database: Arc<Database>,
    subscriptions: Arc<Subscriptions>,
    /// Empty until the first `LISTEN`.
    listen_connections: Mutex<Vec<ListenConnection>>,
}

/// One client's channels, and the notifications that it has yet to be sent.
pub struct Subscriber {
    hub: Arc<Hub>,
    inbox: Arc<Inbox>,
    channels: BTreeSet<String>,
}

impl Listeners {
    pub fn new(database: Arc<Database>) -> Self {
        let hub = Arc::new(Hub { database, subscriptions: Arc::default(), listen_connections: Mutex::default() });
        tokio::spawn(follow_topology(Arc::downgrade(&hub), hub.database.topology_changes()));
        Self(hub)
    }

    pub fn subscriber(&self) -> Subscriber {
        Subscriber { hub: Arc::clone(&self.0), inbox: Arc::default(), channels: BTreeSet::new() }
    }
}

async fn follow_topology(hub: Weak<Hub>, mut changes: watch::Receiver<()>) {
    while changes.changed().await.is_ok()
        && let Some(hub) = hub.upgrade()
    {
        if !hub.listen_connections.lock().is_empty() {
            hub.cover_every_shard();
        }
    }
}

impl Hub {
    fn cover_every_shard(&self) {
        let mut listen_connections = self.listen_connections.lock();
        // Include a reshard's new shards: another router may use them before this one has switched.
        let mut shards = self.database.upcoming_shards();
        shards.extend_from_slice(&self.database.topology().shards);
        listen_connections.retain(|listen_connection| shards.iter().any(|shard| listen_connection.is_on(shard)));
        for shard in &shards {
            if !listen_connections.iter().any(|listen_connection| listen_connection.is_on(shard)) {
                listen_connections.push(ListenConnection::spawn(
                    shard,
                    &self.subscriptions,
                    self.database.server().shard_timeout,
                ));
            }
        }
    }
}

impl Subscriber {
    /// Subscribes to a channel on every shard that can be reached. Fails if none can.
    pub async fn listen(&mut self, channel: &str) -> Result<()> {
        let is_new = self.channels.insert(channel.to_owned());
        self.hub.subscriptions.add(channel, &self.inbox);
        self.hub.cover_every_shard();
        let confirmations: Vec<_> = self
            .hub
            .listen_connections
            .lock()
            .iter()
            .map(|listen_connection| listen_connection.confirm(channel))
            .collect();
        let outcome = join_all(confirmations).await.into_iter().reduce(Result::or).unwrap_or(Ok(()));
        if outcome.is_err() && is_new {
            self.unlisten(channel);
        }
        outcome
    }

    /// Waits until the notifications that these shards have sent so far are in this subscriber's queue.
    pub async fn catch_up(&self, shards: &ShardSet) {
        let Some(channel) = self.channels.first() else { return };
        let is_asked =
            |listen_connection: &&ListenConnection| shards.iter().any(|shard| shard == listen_connection.shard());
        let confirmations: Vec<_> = self
            .hub
            .listen_connections
            .lock()
            .iter()
            .filter(is_asked)
            .map(|listen_connection| listen_connection.confirm(channel))
            .collect();
        join_all(confirmations).await;
    }

    pub fn unlisten(&mut self, channel: &str) {
        if self.channels.remove(channel) {
            self.leave(channel);
        }
    }

    pub fn unlisten_all(&mut self) {
        std::mem::take(&mut self.channels).iter().for_each(|channel| self.leave(channel));
    }

    pub fn channels(&self) -> impl ExactSizeIterator<Item = &str> {
        self.channels.iter().map(String::as_str)
    }

    /// The next whole `NotificationResponse` frame. After an error some are lost, so the client must be closed.
    pub fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Result<Bytes>> {
        self.inbox.poll_pop(cx)
    }

    fn leave(&self, channel: &str) {
        self.hub.subscriptions.remove(channel, &self.inbox);
        if !self.hub.subscriptions.wants(channel) {
            self.hub
                .listen_connections
                .lock()
                .iter()
                .for_each(|listen_connection| listen_connection.reconsider(channel));
        }
    }
}

impl Drop for Subscriber {
    fn drop(&mut self) {
        self.unlisten_all();
    }
}
