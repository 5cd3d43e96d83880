//! Logs in to a shard. Nothing is read past the last reply, so the caller gets an idle stream with no bytes missing.

use std::time::Duration;

use bytes::{BufMut, BytesMut};
use md5::{Digest, Md5};
use postgres_protocol::authentication::{md5_hash, sasl};
use postgres_protocol::message::frontend;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::scram::{Binding, Exchange};
use super::{Credential, DialRoute, Endpoint, Opened, Stream, failed};
use crate::config::ChannelBinding;
use shardwire_base::error::{Error, Result};
use shardwire_base::wire::{Reader, put_frame, utf8};

/// Far above any message of a login, and far below the length that another protocol's text would be misread as.
const MAX_MESSAGE_BYTES: usize = 1 << 20;

pub struct Dialed {
    pub stream: Stream,
    /// The server's `ParameterStatus` names and values.
    pub parameters: Vec<(String, String)>,
    pub pid: i32,
    pub canceller: Canceller,
}

#[derive(Clone)]
pub struct Canceller {
    route: DialRoute,
    timeout: Duration,
    /// The process id and its secret.
    key: Vec<u8>,
}

impl Canceller {
    /// Returns once the server has closed the socket, which it does after it has signalled the process.
    pub async fn cancel(&self) -> Result<()> {
        let mut request = BytesMut::new();
        request.put_u32(8 + self.key.len() as u32);
        request.put_u32(80_877_102);
        request.put_slice(&self.key);
        let exchange = async {
            let mut stream = self.route.open().await?;
            send(&mut stream, &request).await?;
            // The close may come as an end of file, a reset, or TLS cut short.
            stream.read_u8().await.ok();
            Ok(())
        };
        tokio::time::timeout(self.timeout, exchange).await.map_err(|_| failed("a cancel request got no answer"))?
    }
}

pub async fn log_in(
    mut stream: Stream,
    route: DialRoute,
    credential: Credential,
    endpoint: &Endpoint,
    role: &str,
    startup: &[(String, String)],
) -> Result<Dialed> {
    let url = &endpoint.url;
    let parameters = [("user", role), ("database", &url.database)]
        .into_iter()
        .chain(url.options.as_deref().map(|options| ("options", options)))
        .chain(startup.iter().map(|(name, value)| (name.as_str(), value.as_str())));
    let mut out = BytesMut::new();
    frontend::startup_message(parameters, &mut out).map_err(failed)?;
    send(&mut stream, &out).await?;
    authenticate(&mut stream, role, &credential, url.channel_binding).await?;

    let (mut parameters, mut key) = (Vec::new(), Vec::new());
    loop {
        match receive(&mut stream).await? {
            (b'S', body) => {
                let mut body = Reader(&body);
                parameters.push((utf8(body.cstr()?)?.to_owned(), utf8(body.cstr()?)?.to_owned()));
            }
            (b'K', body) => key = body,
            (b'Z', _) => break,
            _ => {}
        }
    }
    let pid = Reader(&key).i32()?;
    Ok(Dialed { stream, parameters, pid, canceller: Canceller { route, timeout: endpoint.connect_timeout, key } })
}

impl Dialed {
    /// The first row of a query, as text.
    pub async fn ask(&mut self, sql: &str) -> Result<Vec<Option<String>>> {
        let mut out = BytesMut::new();
        frontend::query(sql, &mut out).map_err(failed)?;
        send(&mut self.stream, &out).await?;
        let mut row = Vec::new();
        loop {
            match receive(&mut self.stream).await? {
                (b'D', body) if row.is_empty() => {
                    let mut body = Reader(&body);
                    for _ in 0..body.u16()? {
                        row.push(body.value()?.map(|text| String::from_utf8_lossy(text).into_owned()));
                    }
                }
                (b'Z', _) => return Ok(row),
                _ => {}
            }
        }
    }
}

impl Opened for Dialed {
    async fn text(&mut self, sql: &str) -> Result<String> {
        Ok(self.ask(sql).await?.pop().flatten().unwrap_or_default())
    }
}

async fn authenticate(stream: &mut Stream, role: &str, credential: &Credential, wish: ChannelBinding) -> Result<()> {
    let missing = || failed(format!("the server wants a password for role {role:?}, and the config has none"));
    let password = || match credential {
        Credential::Password(password) => Ok(password.expose().as_bytes()),
        Credential::Keys(_) => Err(failed(format!(
            "the server wants the password of role {role:?} itself; give it scram-sha-256 in pg_hba.conf"
        ))),
        Credential::Md5Hash(_) => Err(failed(format!(
            "the password of role {role:?} is an MD5 hash; give it md5 in pg_hba.conf, or set the password again"
        ))),
        Credential::None => Err(missing()),
    };
    let unbound =
        || failed("the server offers no SCRAM login with channel binding, which channel_binding=require needs");
    let (mut scram, mut owes_binding) = (None, wish == ChannelBinding::Require);
    loop {
        let (b'R', body) = receive(stream).await? else { return Err(failed("the server broke off the login")) };
        let mut body = Reader(&body);
        let mut out = BytesMut::new();
        match (body.u32()?, &mut scram) {
            (0 | 3 | 5, None) if owes_binding => return Err(unbound()),
            // `AuthenticationOk` is not accepted during SCRAM: the server has to prove that it knows the password too.
            (0, None) => return Ok(()),
            (3, None) => frontend::password_message(password()?, &mut out).map_err(failed)?,
            (5, None) => {
                let salt = body.u32()?.to_be_bytes();
                let hash = match credential {
                    Credential::Md5Hash(stored) => md5_response(stored.expose(), salt),
                    _ => md5_hash(role.as_bytes(), password()?, salt),
                };
                frontend::password_message(hash.as_bytes(), &mut out).map_err(failed)?;
            }
            (10, None) => {
                let is_offered =
                    body.0.split(|&byte| byte == 0).any(|name| name == sasl::SCRAM_SHA_256_PLUS.as_bytes());
                let binding = match stream.certificate_hash().filter(|_| wish != ChannelBinding::Disable) {
                    Some(hash) if is_offered => Binding::ToCertificate(hash),
                    _ if owes_binding => return Err(unbound()),
                    Some(_) => Binding::NotOffered,
                    None => Binding::Unsupported,
                };
                let mechanism = binding.mechanism();
                let exchange = Exchange::start(credential, binding);
                let exchange = scram.insert(exchange.ok_or_else(|| password().err().unwrap_or_else(missing))?);
                frontend::sasl_initial_response(mechanism, exchange.message(), &mut out).map_err(failed)?;
            }
            (11, Some(exchange)) => {
                exchange.answer(body.0)?;
                put_frame(&mut out, b'p', |out| out.put_slice(exchange.message()));
            }
            (12, Some(exchange)) => {
                exchange.finish(body.0)?;
                (scram, owes_binding) = (None, false);
            }
            _ => return Err(failed("the server asks for a login other than trust, password, MD5 and SCRAM")),
        }
        send(stream, &out).await?;
    }
}

/// The answer to a request for an MD5 login, from the password as Postgres stores it.
pub fn md5_response(stored: &str, salt: [u8; 4]) -> String {
    let hash = stored.strip_prefix("md5").unwrap_or(stored);
    format!("md5{}", hex::encode(Md5::new().chain_update(hash).chain_update(salt).finalize()))
}

async fn send(stream: &mut Stream, bytes: &[u8]) -> Result<()> {
    stream.write_all(bytes).await.map_err(failed)?;
    stream.flush().await.map_err(failed)
}

/// The next message that is not a notice. An error from the server becomes `Err`.
async fn receive(stream: &mut Stream) -> Result<(u8, Vec<u8>)> {
    loop {
        let mut header = [0; 5];
        stream.read_exact(&mut header).await.map_err(|_| failed("the server closed the connection"))?;
        let [tag, length @ ..] = header;
        let length = (u32::from_be_bytes(length) as usize).checked_sub(4).filter(|&length| length < MAX_MESSAGE_BYTES);
        let mut body = vec![0; length.ok_or_else(|| failed("the server does not answer as Postgres does"))?];
        stream.read_exact(&mut body).await.map_err(failed)?;
        match tag {
            b'E' => return Err(Error::from_body(&body)),
            b'N' => {}
            _ => return Ok((tag, body)),
        }
    }
}
