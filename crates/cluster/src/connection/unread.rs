//! Replies that nobody waits for. The connection counts as idle meanwhile, and its next user drops them.

use std::task::{Context, Poll, Waker};

use bytes::Buf;

use super::Connection;
use shardwire_base::error::{Error, Result};
use shardwire_base::wire::{HEADER_BYTES, frame_length};

impl Connection {
    /// Sends what is queued, with a Sync. It must neither wait for a lock nor leave a transaction open. Should it fail,
    /// the connection is closed after its next use.
    pub async fn send_and_forget(&mut self) -> Result<()> {
        self.sync();
        self.flush().await?;
        self.unread_batches += self.awaited.drain(..).filter(|awaited| awaited.sent.ends_with_ready()).count();
        self.own_portal_open = false;
        Ok(())
    }

    /// Whether nothing has arrived. A server writes to an idle connection only when it is closing it. This costs no
    /// system call, unless there are replies to drop.
    pub fn is_silent(&mut self) -> bool {
        loop {
            match self.drop_unread() {
                Ok(true) if !self.channel.inbox.is_empty() => return false,
                Ok(_) => {}
                Err(_) => return false,
            }
            match self.channel.poll_read(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(Ok(())) => {}
                read => return read.is_pending(),
            }
        }
    }

    /// Drops those that have arrived, and returns whether no more are to come.
    #[inline]
    pub(super) fn drop_unread(&mut self) -> Result<bool> {
        while self.unread_batches > 0 {
            let length = frame_length(&self.channel.inbox).map_err(|error| self.lose(error))?;
            let Some(frame) = length.and_then(|length| self.channel.inbox.get(..length)) else { return Ok(false) };
            let (tag, length) = (frame[0], frame.len());
            if tag == b'E' {
                let error = Error::from_body(&frame[HEADER_BYTES..]);
                if error.is_fatal() {
                    return Err(self.lose(error.message()).with_field(b'C', error.code()));
                }
                self.prepared.own.clear();
                self.close_after_use();
            }
            self.unread_batches -= usize::from(tag == b'Z');
            self.channel.inbox.advance(length);
        }
        Ok(true)
    }
}
