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

use crate::error::Error;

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
pub enum Stop {
    HungUp,
    Broken(io::Error),
    /// The client is told this before its connection is closed.
    Rejected(Error),
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::HungUp,
            _ => Self::Broken(error),
        }
    }
}

impl From<PgWireError> for Stop {
    fn from(error: PgWireError) -> Self {
        Self::Rejected(Error::protocol(format!("invalid login message: {error}")))
    }
}

impl Handshake {
    pub fn new(stream: MaybeTls, unread: BytesMut) -> Self {
        Self { stream, unread, unsent: BytesMut::new() }
    }

    pub async fn opening(&mut self) -> Result<Opening, Stop> {
        // A length, then a protocol version or a request code.
        while self.unread.len() < 8 {
            self.fill().await?;
        }
        if CancelRequest::is_cancel_request_packet(&self.unread) {
            return self.receive().await.map(Opening::Cancel);
        }
        let mut header = &self.unread[..];
        let (length, major, minor) = (header.get_u32() as usize, header.get_u16(), header.get_u16());
        if length > Startup::max_message_length() {
            return Err(Stop::Rejected(Error::protocol("invalid length of startup packet")));
        }
        if major != Startup::PG_PROTOCOL_LATEST {
            let message = format!("unsupported frontend protocol {major}.{minor}: server supports 3.0 to 3.2");
            return Err(Stop::Rejected(Error::refused(message, "Use a newer driver.")));
        }
        self.receive().await.map(Opening::Startup)
    }

    /// Sends what is queued and reads the client's next step of the SASL exchange.
    pub async fn response(&mut self) -> Result<PasswordMessageFamily, Stop> {
        self.flush().await?;
        while self.unread.is_empty() {
            self.fill().await?;
        }
        match self.unread.first() {
            Some(b'p') => self.receive().await,
            // psql leaves like this to ask for a password.
            Some(b'X') => Err(Stop::HungUp),
            _ => Err(Stop::Rejected(Error::protocol("expected SASL response"))),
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
    async fn receive<M: Message>(&mut self) -> Result<M, Stop> {
        loop {
            if let Some(message) = M::decode(&mut self.unread, &DecodeContext::default())? {
                return Ok(message);
            }
            self.fill().await?;
        }
    }

    async fn fill(&mut self) -> Result<(), Stop> {
        match self.stream.read_buf(&mut self.unread).await? {
            0 => Err(Stop::HungUp),
            _ => Ok(()),
        }
    }
}
