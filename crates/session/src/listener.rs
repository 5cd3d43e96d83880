//! A client's `LISTEN`: the channels that change when it commits, and the notifications that wait for it.

use std::collections::BTreeSet;
use std::task::{Context, Poll};

use bytes::{BufMut, Bytes};

use super::socket::{FULL_BYTES, Socket};
use shardwire_base::error::Result;
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_cluster::listen::{Listeners, Subscriber};
use shardwire_txn::block::Deferred;
use shardwire_txn::transaction::Transaction;

/// Empty until the client first listens.
#[derive(Default)]
pub struct Listener(Option<Subscriber>);

impl Listener {
    #[inline]
    pub fn is_active(&self) -> bool {
        self.0.is_some()
    }

    pub fn channels(&self) -> impl Iterator<Item = &str> {
        self.0.iter().flat_map(Subscriber::channels)
    }

    /// Follows a `LISTEN` that a function has committed.
    pub async fn listen(&mut self, channels: Vec<String>, listeners: &Listeners) -> Result<()> {
        for channel in channels {
            self.0.get_or_insert_with(|| listeners.subscriber()).listen(&channel).await?;
        }
        Ok(())
    }

    /// Commits a transaction that may listen or notify, and returns its notices.
    pub async fn commit(&mut self, txn: &mut Transaction, listeners: &Listeners) -> Result<Vec<Bytes>> {
        let notifying = notifying_shards(txn);
        let notices =
            if txn.deferred().iter().any(|action| matches!(action, Deferred::Listen(_) | Deferred::Unlisten(_))) {
                commit_with_listens(txn, self.0.get_or_insert_with(|| listeners.subscriber())).await?
            } else {
                txn.commit().await?
            };
        // As in Postgres, a listening client gets its own notifications before `ReadyForQuery`.
        if let Some(subscriber) = &self.0 {
            subscriber.catch_up(&notifying).await;
        }
        Ok(notices)
    }

    /// Queues the notifications that have arrived, until the socket is full. Returns whether there were any.
    #[inline]
    pub fn queue_notifications(&mut self, cx: &mut Context<'_>, socket: &mut Socket) -> Result<bool> {
        let Some(subscriber) = &mut self.0 else { return Ok(false) };
        let out = socket.out();
        let before = out.len();
        while out.len() < FULL_BYTES
            && let Poll::Ready(frame) = subscriber.poll_next(cx)
        {
            out.put_slice(&frame.map_err(|error| error.with_severity("FATAL"))?);
        }
        Ok(out.len() > before)
    }
}

/// The shards from which the transaction's notifications may come.
fn notifying_shards(txn: &Transaction) -> ShardSet {
    let deferred = txn.deferred().iter().any(|action| matches!(action, Deferred::Notify(_)));
    let participants = txn
        .participants()
        .iter()
        .filter(|participant| participant.may_have_written && (deferred || participant.unpreparable));
    let shards: ShardSet = participants.map(|participant| participant.shard()).collect();
    if deferred && shards.is_empty() { ShardSet::one(ShardId::HOME) } else { shards }
}

/// Listening starts before the commit, so that nothing notified after it is missed.
async fn commit_with_listens(txn: &mut Transaction, subscriber: &mut Subscriber) -> Result<Vec<Bytes>> {
    let before: BTreeSet<_> = subscriber.channels().map(str::to_owned).collect();
    let mut after = before.clone();
    for action in txn.deferred() {
        match action {
            Deferred::Listen(channel) => _ = after.insert(channel.clone()),
            Deferred::Unlisten(Some(channel)) => _ = after.remove(channel),
            Deferred::Unlisten(None) => after.clear(),
            Deferred::Notify(_) | Deferred::Reconnect | Deferred::CheckKeys(_) | Deferred::FireTriggers => {}
        }
    }
    let mut listening = Ok(());
    for channel in &after {
        if listening.is_ok() {
            listening = subscriber.listen(channel).await;
        }
    }
    let committed = match listening {
        Ok(()) => txn.commit().await,
        Err(error) => txn.roll_back().await.and(Err(error)),
    };
    let unwanted = if committed.is_ok() { before.difference(&after) } else { after.difference(&before) };
    unwanted.for_each(|channel| subscriber.unlisten(channel));
    committed
}
