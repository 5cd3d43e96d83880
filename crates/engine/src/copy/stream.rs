//! The client's side of a `COPY`: the source of the data that comes in, and the sink of the data that goes out.

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll};

use bytes::{Bytes, BytesMut};

use shardwire_base::error::{Error, Result};

/// The session implements this for its socket. Every error from it means that the client is gone.
pub trait CopyStream: Send {
    /// The client's next whole frame.
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Bytes>>;

    /// Where frames for the client are queued.
    fn out(&mut self) -> &mut BytesMut;

    /// Whether so much is queued that the client must take it before more is added.
    fn is_full(&self) -> bool;

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>>;

    /// Sends what is queued, and is ready only once the client is gone.
    fn poll_disconnect(&mut self, cx: &mut Context<'_>) -> Poll<Error>;
}

impl dyn CopyStream + '_ {
    /// Nothing is lost if the future is dropped.
    pub(super) async fn frame(&mut self) -> Result<Bytes> {
        poll_fn(|cx| self.poll_frame(cx)).await
    }

    pub(super) async fn flush(&mut self) -> Result<()> {
        poll_fn(|cx| self.poll_flush(cx)).await
    }
}

/// Runs `work`, and drops it if the client leaves.
#[inline]
pub async fn unless_gone<T>(
    client: &mut (impl CopyStream + ?Sized),
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let mut work = pin!(work);
    poll_fn(|cx| match work.as_mut().poll(cx) {
        Poll::Pending => client.poll_disconnect(cx).map(Err),
        done => done,
    })
    .await
}
