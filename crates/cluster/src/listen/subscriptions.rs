//! Who listens on which channel. A subscriber gets every notification in order, or an error; never a gap.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use parking_lot::{Mutex, RwLock};

use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;

const INBOX_MEGABYTES: usize = 16;

#[derive(Default)]
pub struct Subscriptions {
    /// For each channel, its subscribers' inboxes, keyed by memory address. A channel that nobody listens on has no
    /// entry.
    channels: RwLock<HashMap<String, HashMap<usize, Arc<Inbox>>>>,
}

impl Subscriptions {
    pub fn add(&self, channel: &str, inbox: &Arc<Inbox>) {
        let mut channels = self.channels.write();
        channels.entry(channel.to_owned()).or_default().insert(Arc::as_ptr(inbox).addr(), Arc::clone(inbox));
    }

    pub fn remove(&self, channel: &str, inbox: &Arc<Inbox>) {
        let mut channels = self.channels.write();
        let Some(inboxes) = channels.get_mut(channel) else { return };
        inboxes.remove(&Arc::as_ptr(inbox).addr());
        if inboxes.is_empty() {
            channels.remove(channel);
        }
    }

    pub fn wants(&self, channel: &str) -> bool {
        self.channels.read().contains_key(channel)
    }

    pub fn channels(&self) -> Vec<String> {
        self.channels.read().keys().cloned().collect()
    }

    pub fn deliver(&self, channel: &str, frame: &[u8]) {
        if let Some(inboxes) = self.channels.read().get(channel) {
            // A copy, so that a waiting frame does not keep a whole read buffer alive.
            let frame = Bytes::copy_from_slice(frame);
            inboxes.values().for_each(|inbox| inbox.push(&frame));
        }
    }
}

#[derive(Default)]
pub struct Inbox(Mutex<NotificationQueue>);

#[derive(Default)]
struct NotificationQueue {
    frames: VecDeque<Bytes>,
    bytes: usize,
    overflowed: bool,
    reader: Option<Waker>,
}

impl Inbox {
    fn push(&self, frame: &Bytes) {
        let mut queue = self.0.lock();
        if queue.overflowed {
            return;
        }
        queue.bytes += weight(frame);
        queue.frames.push_back(frame.clone());
        if queue.bytes > INBOX_MEGABYTES << 20 {
            (queue.overflowed, queue.frames) = (true, VecDeque::new());
        }
        if let Some(reader) = queue.reader.take() {
            reader.wake();
        }
    }

    pub fn poll_pop(&self, cx: &Context<'_>) -> Poll<Result<Bytes>> {
        let mut queue = self.0.lock();
        if queue.overflowed {
            let message = format!("more than {INBOX_MEGABYTES} MB of notifications were waiting for this client");
            let hint = "A listener must read its connection, and gets no notifications while it is in a transaction.";
            return Poll::Ready(Err(Error::new(sqlstate::PROGRAM_LIMIT_EXCEEDED, message).with_hint(hint)));
        }
        let Some(frame) = queue.frames.pop_front() else {
            queue.frames.shrink_to(16);
            queue.reader = Some(cx.waker().clone());
            return Poll::Pending;
        };
        queue.bytes -= weight(&frame);
        Poll::Ready(Ok(frame))
    }
}

fn weight(frame: &Bytes) -> usize {
    frame.len() + size_of::<Bytes>()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pop(inbox: &Inbox) -> Poll<Result<Bytes>> {
        inbox.poll_pop(&Context::from_waker(Waker::noop()))
    }

    #[test]
    fn a_subscriber_that_falls_behind_fails_alone() {
        let (subscriptions, slow, quick) = (Subscriptions::default(), Arc::default(), Arc::default());
        subscriptions.add("wake", &slow);
        subscriptions.add("wake", &quick);
        let frame = vec![0; 1 << 20];
        for _ in 0..2 * INBOX_MEGABYTES {
            subscriptions.deliver("wake", &frame);
            assert!(matches!(pop(&quick), Poll::Ready(Ok(_))));
        }
        assert!(matches!(pop(&slow), Poll::Ready(Err(error)) if error.code() == "54000"));
    }

    #[test]
    fn a_channel_is_wanted_until_its_last_subscriber_leaves() {
        let (subscriptions, first, second) = (Subscriptions::default(), Arc::default(), Arc::default());
        subscriptions.add("wake", &first);
        subscriptions.add("wake", &second);
        subscriptions.remove("wake", &first);
        subscriptions.deliver("wake", b"frame");
        assert!(pop(&first).is_pending() && pop(&second).is_ready() && subscriptions.wants("wake"));
        subscriptions.remove("wake", &second);
        assert!(!subscriptions.wants("wake"));
    }
}
