//! The connection that listens on one shard. Whenever it is up, it listens on exactly the channels that are wanted.

use std::collections::HashSet;
use std::convert::Infallible;
use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{mpsc, oneshot};
use tokio::task::AbortHandle;
use tokio::time::timeout;

use super::subscriptions::Subscriptions;
use crate::channel::Channel;
use crate::config::ShardUrl;
use crate::control::APPLICATION_NAME;
use crate::dial::Stream;
use crate::shard::Shard;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::sqlstate;
use shardwire_base::wire::{HEADER_BYTES, Reader, frame_length, frontend, utf8};
use shardwire_sql::quote;

/// Short, because notifications sent between a shard's restart and the next attempt to connect are lost.
const RETRY_AFTER: Duration = Duration::from_millis(100);
/// A server that vanished without closing the socket is only noticed by asking it something.
const PING_AFTER: Duration = Duration::from_secs(1);
const CHANGES_AT_ONCE: usize = 1000;

pub struct ListenConnection {
    shard: Arc<Shard>,
    changes: mpsc::UnboundedSender<ChannelChange>,
    task: AbortHandle,
}

/// Says that a channel may have gained its first subscriber, or lost its last.
struct ChannelChange {
    channel: String,
    applied: Option<oneshot::Sender<Result<()>>>,
}

impl ListenConnection {
    pub fn spawn(shard: &Arc<Shard>, subscriptions: &Arc<Subscriptions>, patience: Duration) -> Self {
        let (changes, queued) = mpsc::unbounded_channel();
        let worker = Worker {
            shard: Arc::clone(shard),
            subscriptions: Arc::clone(subscriptions),
            patience,
            queued,
            taken: Vec::new(),
        };
        Self { shard: Arc::clone(shard), changes, task: tokio::spawn(worker.run()).abort_handle() }
    }

    pub fn is_on(&self, shard: &Arc<Shard>) -> bool {
        Arc::ptr_eq(&self.shard, shard)
    }

    pub fn shard(&self) -> ShardId {
        self.shard.id
    }

    /// Resolves once the shard listens on the channel and has delivered what was due, or has proved unreachable.
    pub fn confirm(&self, channel: &str) -> impl Future<Output = Result<()>> + use<> {
        let (applied, outcome) = oneshot::channel();
        _ = self.changes.send(ChannelChange { channel: channel.to_owned(), applied: Some(applied) });
        // If this connection was dropped, its replacement listens on every wanted channel from the start.
        async { outcome.await.unwrap_or(Ok(())) }
    }

    pub fn reconsider(&self, channel: &str) {
        _ = self.changes.send(ChannelChange { channel: channel.to_owned(), applied: None });
    }
}

impl Drop for ListenConnection {
    fn drop(&mut self) {
        self.task.abort();
    }
}

struct Worker {
    shard: Arc<Shard>,
    subscriptions: Arc<Subscriptions>,
    patience: Duration,
    queued: mpsc::UnboundedReceiver<ChannelChange>,
    /// Changes that were taken from the queue, and whose senders have not been told the outcome yet.
    taken: Vec<ChannelChange>,
}

impl Worker {
    async fn run(mut self) {
        let name = format!("{} listener", *APPLICATION_NAME);
        let startup = [("client_encoding", "UTF8"), ("idle_session_timeout", "0"), ("application_name", &name)]
            .map(|(name, value)| (name.to_owned(), value.to_owned()));
        loop {
            let (address, failover) = (self.shard.url(), self.shard.failover());
            match self.shard.dial(None, &startup).await {
                Ok(dialed) => {
                    let Err(error) = tokio::select! {
                        lost = self.serve(Channel::new(dialed.stream, &[]), &address) => lost,
                        () = failover => continue,
                    };
                    tracing::warn!(shard = %self.shard, %error, "lost the connection for notifications");
                    // The shard may be back already, so waiting clients get an error only if reconnecting fails.
                    tokio::time::sleep(RETRY_AFTER).await;
                }
                Err(error) => {
                    self.taken.extend(std::iter::from_fn(|| self.queued.try_recv().ok()));
                    self.answer(&Err(error));
                    _ = timeout(RETRY_AFTER, self.queued.recv_many(&mut self.taken, CHANGES_AT_ONCE)).await;
                }
            }
        }
    }

    async fn serve(&mut self, mut socket: Channel<Stream>, address: &ShardUrl) -> Result<Infallible> {
        let mut listening = HashSet::new();
        let mut changed = self.subscriptions.channels();
        loop {
            changed.extend(self.taken.iter().map(|change| change.channel.clone()));
            let sql: String = changed.drain(..).filter_map(|channel| self.command(channel, &mut listening)).collect();
            if !sql.is_empty() {
                frontend::query(&mut socket.outbox, &sql);
                self.exchange(&mut socket).await?;
            } else if self.taken.iter().any(|change| change.applied.is_some()) {
                self.ping(&mut socket).await?;
            }
            self.answer(&Ok(()));
            tokio::select! {
                _ = self.queued.recv_many(&mut self.taken, CHANGES_AT_ONCE) => {}
                lost = relay_until_ready(&mut socket, &self.subscriptions) => lost?,
                () = tokio::time::sleep(PING_AFTER) => self.ping(&mut socket).await?,
            }
            if self.shard.url() != *address {
                return Err(broken("the shard has a new address"));
            }
        }
    }

    fn command(&self, channel: String, listening: &mut HashSet<String>) -> Option<String> {
        let name = quote::name(&channel);
        if self.subscriptions.wants(&channel) {
            listening.insert(channel).then(|| format!("LISTEN {name};"))
        } else {
            listening.remove(&channel).then(|| format!("UNLISTEN {name};"))
        }
    }

    /// Makes a round trip. Postgres sends any pending notifications before it answers.
    async fn ping(&mut self, socket: &mut Channel<Stream>) -> Result<()> {
        socket.outbox.extend_from_slice(frontend::SYNC);
        self.exchange(socket).await
    }

    async fn exchange(&mut self, socket: &mut Channel<Stream>) -> Result<()> {
        let exchange = async {
            poll_fn(|cx| socket.poll_write(cx)).await.map_err(broken)?;
            relay_until_ready(socket, &self.subscriptions).await
        };
        let outcome = timeout(self.patience, exchange).await.unwrap_or_else(|_| Err(broken("no answer in time")));
        // A new connection would fail on the same command, so the waiting clients get the error instead of waiting for
        // ever.
        if outcome.as_ref().is_err_and(|error| !error.is_fatal()) {
            self.answer(&outcome);
        }
        outcome
    }

    fn answer(&mut self, outcome: &Result<()>) {
        for waiter in self.taken.drain(..).filter_map(|change| change.applied) {
            _ = waiter.send(outcome.clone());
        }
    }
}

/// Delivers notifications up to the next `ReadyForQuery`. It can be dropped at any point without losing one.
async fn relay_until_ready(socket: &mut Channel<Stream>, subscriptions: &Subscriptions) -> Result<()> {
    loop {
        let frame = next_frame(socket).await?;
        let mut body = Reader(&frame[HEADER_BYTES..]);
        match frame[0] {
            b'Z' => return Ok(()),
            b'E' => return Err(Error::from_body(body.0)),
            b'A' => {
                let _sender_pid = body.i32()?;
                subscriptions.deliver(utf8(body.cstr()?)?, &frame);
            }
            _ => {}
        }
    }
}

async fn next_frame(socket: &mut Channel<Stream>) -> Result<Bytes> {
    loop {
        match frame_length(&socket.inbox)? {
            Some(length) if length <= socket.inbox.len() => return Ok(socket.inbox.split_to(length).freeze()),
            _ => poll_fn(|cx| socket.poll_read(cx)).await.map_err(broken)?,
        }
    }
}

fn broken(cause: impl std::fmt::Display) -> Error {
    Error::new(sqlstate::CONNECTION_FAILURE, format!("the connection for notifications failed: {cause}"))
        .with_severity("FATAL")
}
