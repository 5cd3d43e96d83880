//! Reaches the writable server among a shard's hosts. Every attempt has a time limit.

mod channel_binding;
mod failover;
mod login;
mod scram;
mod stream;
mod tls;

use std::cmp::Reverse;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;

pub use self::channel_binding::certificate_hash;
pub use self::failover::Opened;
use self::failover::{Current, Primary};
pub use self::login::{Canceller, Dialed, log_in, md5_response};
pub use self::scram::{Credential, ScramKeys};
pub use self::stream::{Negotiated, Stream};
use crate::config::{Host, Login, ShardUrl, SslMode};
use crate::workers::BatchedTcp;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;

const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 0x04, 0xd2, 0x16, 0x2f];

/// Where a shard is, and how to get there.
pub struct Endpoint {
    pub url: ShardUrl,
    pub connect_timeout: Duration,
    tls: TlsConnector,
    current: Arc<Current>,
}

/// A server's resolved address, so that a cancel request reaches the same server whatever its name resolves to by then.
#[derive(Clone)]
pub enum DialRoute {
    Unix(PathBuf),
    Tcp(SocketAddr),
    Tls(SocketAddr, TlsConnector, ServerName<'static>),
}

fn failed(cause: impl std::fmt::Display) -> Error {
    Error::new(sqlstate::SQLCLIENT_UNABLE_TO_ESTABLISH_SQLCONNECTION, cause.to_string())
}

/// Whether the server turned the role or its password down.
pub(crate) fn is_refused_login(error: &Error) -> bool {
    error.code().starts_with("28")
}

impl Endpoint {
    pub fn new(url: ShardUrl, connect_timeout: Duration) -> Result<Self> {
        let tls =
            tls::connector(&url).map_err(|cause| Error::new(sqlstate::CONFIG_FILE_ERROR, format!("{url}: {cause}")))?;
        Ok(Self { current: Current::of(&url), url, connect_timeout, tls })
    }

    /// The host that last took a connection.
    pub fn current_host(&self) -> Option<&Host> {
        self.url.hosts.get(self.current.get().unwrap_or_default().position)
    }

    /// Tries the hosts until `start` succeeds on a new socket to one, beginning with the host that last worked.
    pub async fn connect<T: Opened, F>(
        &self,
        login: &Login,
        start: impl Fn(Stream, DialRoute, Credential) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let (hosts, start) = (&self.url.hosts, &start);
        if let [only] = &hosts[..] {
            return self.in_time(self.connect_to(only, login, start)).await;
        }
        let attempt = async |position: usize| (position, self.try_host(position, login, start).await);
        let (mut causes, mut is_full) = (Vec::new(), false);
        let mut judge = |(position, outcome): (usize, Result<(Primary, T)>)| {
            let accepted = outcome.and_then(|(found, connection)| self.current.accept(found).map(|()| connection));
            is_full |= accepted.as_ref().is_err_and(|error| error.code() == sqlstate::TOO_MANY_CONNECTIONS);
            accepted.map_err(|error| causes.push(format!("{}: {}", hosts[position], error.message()))).ok()
        };
        let connection = match self.current.get() {
            Some(current) => {
                let mut in_turn = (current.position..hosts.len()).chain(0..current.position);
                loop {
                    let Some(position) = in_turn.next() else { break None };
                    if let Some(connection) = judge(attempt(position).await) {
                        break Some(connection);
                    }
                }
            }
            // Nothing is known of earlier failovers, so every host is tried, and the one on the highest timeline wins.
            None => {
                let mut outcomes = join_all((0..hosts.len()).map(attempt)).await;
                outcomes.sort_by_key(|(_, outcome)| Reverse(outcome.as_ref().ok().map(|(found, _)| found.timeline)));
                outcomes.into_iter().find_map(judge)
            }
        };
        let causes = causes.join("; ");
        connection
            .ok_or_else(|| if is_full { Error::new(sqlstate::TOO_MANY_CONNECTIONS, causes) } else { failed(causes) })
    }

    async fn try_host<T: Opened, F>(
        &self,
        position: usize,
        login: &Login,
        start: &impl Fn(Stream, DialRoute, Credential) -> F,
    ) -> Result<(Primary, T)>
    where
        F: Future<Output = Result<T>>,
    {
        let open = async {
            let mut connection = self.connect_to(&self.url.hosts[position], login, start).await?;
            Ok((Primary::at(position, &mut connection).await?, connection))
        };
        self.in_time(open).await
    }

    async fn in_time<T>(&self, open: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = tokio::time::timeout(self.connect_timeout, open).await;
        outcome.unwrap_or_else(|_| Err(failed(format!("no answer within {:?}", self.connect_timeout))))
    }

    /// Tries once more if the login is refused and there is a newer password, since a token may have expired.
    async fn connect_to<T, F>(
        &self,
        host: &Host,
        login: &Login,
        start: &impl Fn(Stream, DialRoute, Credential) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let (began, mut refused) = (Instant::now(), None::<(Credential, Error)>);
        loop {
            let is_retry = refused.is_some();
            let credential = login.credential(host, is_retry.then_some(began)).await?;
            if let Some((_, error)) = refused.take_if(|(tried, _)| *tried == credential) {
                return Err(error);
            }
            match self.open_socket(host, &credential, start).await {
                Err(error) if is_refused_login(&error) && !is_retry => refused = Some((credential, error)),
                outcome => return outcome,
            }
        }
    }

    async fn open_socket<T, F>(
        &self,
        host: &Host,
        credential: &Credential,
        start: &impl Fn(Stream, DialRoute, Credential) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        if let Some(path) = host.socket_path() {
            let route = DialRoute::Unix(path);
            return start(route.open().await?, route, credential.clone()).await;
        }
        let socket = tcp((host.name.as_str(), host.port)).await?;
        let address = socket.peer_addr().map_err(failed)?;
        let name = ServerName::try_from(host.name.clone()).unwrap_or_else(|_| address.ip().into());
        let (plain, encrypted) = (DialRoute::Tcp(address), DialRoute::Tls(address, self.tls.clone(), name));
        let (first, second) = match self.url.ssl_mode {
            SslMode::Disable => (plain, None),
            SslMode::Allow => (plain, Some(encrypted)),
            SslMode::Prefer => (encrypted, Some(plain)),
            SslMode::Require | SslMode::VerifyCa | SslMode::VerifyFull => (encrypted, None),
        };
        let (outcome, second) = match (first.negotiate(socket).await, second) {
            (Ok(stream @ Stream::Tcp(_)), Some(plain @ DialRoute::Tcp(_))) => {
                return start(stream, plain, credential.clone()).await;
            }
            (Ok(stream), second) => match first.demand(stream) {
                Ok(stream) => (start(stream, first, credential.clone()).await, second),
                Err(error) => return Err(error),
            },
            // libpq would go on in plain text here, which would hide that the server's TLS cannot be used.
            (Err(error), _) => return Err(error),
        };
        match (outcome, second) {
            (Err(error), Some(second)) if error.code() == sqlstate::INVALID_AUTHORIZATION_SPECIFICATION => {
                start(second.open().await.map_err(|_| error)?, second, credential.clone()).await
            }
            (outcome, _) => outcome,
        }
    }
}

async fn tcp(address: impl tokio::net::ToSocketAddrs) -> Result<BatchedTcp> {
    let socket = TcpStream::connect(address).await.map_err(failed)?;
    socket.set_nodelay(true).map_err(failed)?;
    let keepalive = socket2::TcpKeepalive::new().with_time(Duration::from_secs(60));
    socket2::SockRef::from(&socket).set_tcp_keepalive(&keepalive).map_err(failed)?;
    Ok(BatchedTcp::new(socket))
}

impl DialRoute {
    async fn open(&self) -> Result<Stream> {
        match self {
            Self::Unix(path) => UnixStream::connect(path).await.map(Stream::Unix).map_err(failed),
            Self::Tcp(address) | Self::Tls(address, ..) => self.demand(self.negotiate(tcp(address).await?).await?),
        }
    }

    /// Leaves the socket plain if the server has no TLS.
    async fn negotiate(&self, mut socket: BatchedTcp) -> Result<Stream> {
        let Self::Tls(_, connector, name) = self else { return Ok(Stream::Tcp(socket)) };
        socket.write_all(&SSL_REQUEST).await.map_err(failed)?;
        match socket.read_u8().await.map_err(failed)? {
            b'N' => Ok(Stream::Tcp(socket)),
            b'S' => match connector.connect(name.clone(), socket).await {
                Ok(stream) => Ok(Stream::Tls(Box::new(stream))),
                Err(error) => Err(failed(format!("TLS failed: {error}"))),
            },
            _ => Err(failed("the server does not answer as Postgres does")),
        }
    }

    fn demand(&self, stream: Stream) -> Result<Stream> {
        match (self, stream) {
            (Self::Tls(..), Stream::Tcp(_)) => Err(failed("the server has no TLS, which this sslmode requires")),
            (_, stream) => Ok(stream),
        }
    }
}
