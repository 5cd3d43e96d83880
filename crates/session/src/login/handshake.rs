//! A client's socket before it has logged in. It buffers one small message at most, whatever length is announced.

use std::io;

use bytes::{Buf, BytesMut};
use pgwire::error::{ErrorInfo, PgWireError};
use pgwire::messages::cancel::CancelRequest;
use pgwire::messages::response::ErrorResponse;
use pgwire::messages::startup::{PasswordMessageFamily, Startup};
use pgwire::messages::{DecodeContext, Message};
use pgwire::tokio::server::MaybeTls;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;

use shardwire_base::error::Error;

/// A length, then a protocol version or a request code.
const HEADER_BYTES: usize = 8;
const SSL_REQUEST: [u8; HEADER_BYTES] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f];
const GSS_REQUEST: [u8; HEADER_BYTES] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x30];
/// The first byte of a TLS handshake, which libpq sends at once with `sslnegotiation=direct`.
const TLS_RECORD: u8 = 0x16;

pub struct Handshake {
    pub stream: MaybeTls,
    pub unread: BytesMut,
    unsent: BytesMut,
}

pub enum Opening {
    Startup(Startup),
    Cancel(CancelRequest),
}

/// Why a login ended early.
pub enum LoginFailure {
    HungUp,
    Broken(io::Error),
    /// The client is told this before its connection is closed.
    Rejected(Error),
}

impl From<io::Error> for LoginFailure {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::HungUp,
            _ => Self::Broken(error),
        }
    }
}

impl From<PgWireError> for LoginFailure {
    fn from(error: PgWireError) -> Self {
        Self::Rejected(Error::protocol(format!("invalid login message: {error}")))
    }
}

impl Handshake {
    /// Answers the client's requests for encryption, each kind once at most.
    pub async fn negotiate(mut socket: TcpStream, acceptor: Option<&TlsAcceptor>) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        let mut first = [0];
        socket.peek(&mut first).await?;
        let (is_direct, mut unread) = (first == [TLS_RECORD], BytesMut::new());
        let mut requests = vec![SSL_REQUEST, GSS_REQUEST];
        let acceptor = loop {
            if is_direct {
                break acceptor;
            }
            while lacks_header(&unread) && socket.read_buf(&mut unread).await? > 0 {}
            let Some(at) = requests.iter().position(|request| unread.starts_with(request)) else { break None };
            unread.advance(HEADER_BYTES);
            let granted = acceptor.filter(|_| requests[at] == SSL_REQUEST);
            requests.remove(at);
            socket.write_all(if granted.is_some() { b"S" } else { b"N" }).await?;
            if granted.is_some() {
                break granted;
            }
        };
        let stream = match acceptor {
            None => MaybeTls::Plain(socket),
            // These bytes arrived before TLS began. An attacker could have injected them, and they would pass for
            // encrypted.
            Some(_) if !unread.is_empty() => {
                return Err(io::Error::other("received unencrypted data after SSL request"));
            }
            Some(acceptor) => {
                let stream = acceptor.accept(socket).await?;
                if is_direct && stream.get_ref().1.alpn_protocol().is_none() {
                    return Err(io::Error::other("received direct SSL connection request without ALPN"));
                }
                MaybeTls::Tls(Box::new(stream))
            }
        };
        Ok(Self { stream, unread, unsent: BytesMut::new() })
    }

    pub async fn opening(&mut self) -> Result<Opening, LoginFailure> {
        while lacks_header(&self.unread) {
            self.fill().await?;
        }
        if has_invalid_length(&self.unread) {
            return Err(LoginFailure::Rejected(Error::protocol("invalid length of startup packet")));
        }
        if CancelRequest::is_cancel_request_packet(&self.unread) {
            return self.receive().await.map(Opening::Cancel);
        }
        let mut version = &self.unread[4..];
        let (major, minor) = (version.get_u16(), version.get_u16());
        if major != Startup::PG_PROTOCOL_LATEST {
            let message = format!("unsupported frontend protocol {major}.{minor}: server supports 3.0 to 3.2");
            return Err(LoginFailure::Rejected(Error::refused(message, "Use a newer driver.")));
        }
        self.receive().await.map(Opening::Startup)
    }

    /// Sends what is queued and reads the client's next step of the login.
    pub async fn response(&mut self) -> Result<PasswordMessageFamily, LoginFailure> {
        self.flush().await?;
        while self.unread.is_empty() {
            self.fill().await?;
        }
        match self.unread.first() {
            Some(b'p') => self.receive().await,
            // psql disconnects like this before it prompts for a password.
            Some(b'X') => Err(LoginFailure::HungUp),
            _ => Err(LoginFailure::Rejected(Error::protocol("expected password response"))),
        }
    }

    pub fn queue(&mut self, message: &impl Message) -> io::Result<()> {
        Ok(message.encode(&mut self.unsent)?)
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        self.stream.write_all_buf(&mut self.unsent).await?;
        self.stream.flush().await
    }

    pub async fn reject(mut self, error: &Error) -> io::Result<()> {
        let mut told = ErrorInfo::new("FATAL".into(), error.code().into(), error.message().into());
        told.hint = error.field(b'H').map(Into::into);
        self.queue(&ErrorResponse::from(told))?;
        self.flush().await?;
        self.stream.shutdown().await
    }

    /// The decoder refuses a length over 10,000 bytes as soon as it sees the header.
    async fn receive<M: Message>(&mut self) -> Result<M, LoginFailure> {
        loop {
            if let Some(message) = M::decode(&mut self.unread, &DecodeContext::default())? {
                return Ok(message);
            }
            self.fill().await?;
        }
    }

    async fn fill(&mut self) -> Result<(), LoginFailure> {
        match self.stream.read_buf(&mut self.unread).await? {
            0 => Err(LoginFailure::HungUp),
            _ => Ok(()),
        }
    }
}

/// Whether more bytes are needed for a header. An invalid length ends the wait, since such a packet may never have a
/// whole header.
fn lacks_header(packet: &[u8]) -> bool {
    packet.len() < HEADER_BYTES && !has_invalid_length(packet)
}

fn has_invalid_length(packet: &[u8]) -> bool {
    let length = packet.first_chunk().map(|length| u32::from_be_bytes(*length) as usize);
    length.is_some_and(|length| !(HEADER_BYTES..=Startup::max_message_length()).contains(&length))
}
