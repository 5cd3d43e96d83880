//! A socket to a shard, of whichever kind.

use std::convert::Infallible;
use std::future::{Ready, ready};
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::UnixStream;
use tokio_postgres::tls;
use tokio_rustls::client::TlsStream;

use crate::workers::{BatchedTcp, Migrate};

pub enum Stream {
    Tcp(BatchedTcp),
    Unix(UnixStream),
    Tls(Box<TlsStream<BatchedTcp>>),
}

impl Stream {
    /// What a login on this stream can be bound to.
    pub fn certificate_hash(&self) -> Option<Vec<u8>> {
        let Self::Tls(stream) = self else { return None };
        super::certificate_hash(stream.get_ref().1.peer_certificates()?.first()?)
    }
}

/// Hands tokio-postgres a stream whose TLS is settled already, so that it can still bind its login to the certificate.
pub struct Negotiated;

impl tls::TlsConnect<Stream> for Negotiated {
    type Stream = Stream;
    type Error = Infallible;
    type Future = Ready<Result<Stream, Infallible>>;

    fn connect(self, stream: Stream) -> Self::Future {
        ready(Ok(stream))
    }
}

impl tls::TlsStream for Stream {
    fn channel_binding(&self) -> tls::ChannelBinding {
        self.certificate_hash().map_or_else(tls::ChannelBinding::none, tls::ChannelBinding::tls_server_end_point)
    }
}

macro_rules! forward {
    ($self:ident.$method:ident($($argument:ident),*)) => {
        match $self.get_mut() {
            Self::Tcp(stream) => Pin::new(stream).$method($($argument),*),
            Self::Unix(stream) => Pin::new(stream).$method($($argument),*),
            Self::Tls(stream) => Pin::new(stream).$method($($argument),*),
        }
    };
}

impl AsyncRead for Stream {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        forward!(self.poll_read(cx, buffer))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        forward!(self.poll_write(cx, bytes))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        forward!(self.poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        forward!(self.poll_shutdown(cx))
    }
}

impl Migrate for Stream {
    fn migrate(&mut self) -> io::Result<()> {
        match self {
            Self::Tcp(stream) => stream.migrate(),
            Self::Unix(stream) => stream.migrate(),
            Self::Tls(stream) => stream.get_mut().0.migrate(),
        }
    }
}
