//! From a new socket to a known user: TLS, the startup message and SCRAM-SHA-256.
//!
//! A wrong password and an unknown user look the same. Nothing here has a time limit: the caller sets one.

mod handshake;
mod scram;
mod verifiers;

use std::io;
use std::net::SocketAddr;

use bytes::BytesMut;
use pgwire::messages::startup::{Authentication, NegotiateProtocolVersion, Startup};
use pgwire::tokio::server::MaybeTls;
use tokio::net::TcpStream;

use self::handshake::{Handshake, LoginFailure, Opening};
use self::scram::Exchange;
use self::verifiers::Verifiers;
use super::tls::Tls;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_cluster::config::Config;

const NEWEST_MINOR_VERSION: u16 = 2;
const PROTOCOL_OPTION_PREFIX: &str = "_pq_.";

/// The users and the certificate of one config. Building it derives every user's keys, so logins are cheap.
pub struct Authenticator {
    verifiers: Verifiers,
    tls: Option<Tls>,
    tls_required: bool,
}

pub enum StartupOutcome {
    Cancel {
        pid: i32,
        secret: Vec<u8>,
    },
    Client(Box<AuthenticatedClient>),
    /// The client hung up, or was turned away and told why.
    Gone,
}

/// A client that has been sent `AuthenticationOk` and nothing after it.
pub struct AuthenticatedClient {
    pub stream: MaybeTls,
    pub unread: BytesMut,
    pub user: String,
    pub database: String,
    /// The startup message's other parameters, `options` among them.
    pub parameters: Vec<(String, String)>,
    pub address: SocketAddr,
}

impl Authenticator {
    pub fn new(config: &Config) -> Result<Self> {
        let server = &config.server;
        let files = server.tls_cert.as_deref().zip(server.tls_key.as_deref());
        Ok(Self {
            verifiers: Verifiers::new(config.users.iter().map(|user| (user.name.as_str(), user.password.expose())))?,
            tls: files.map(|(cert, key)| Tls::load(cert, key)).transpose()?,
            tls_required: server.tls_required,
        })
    }

    pub async fn greet(&self, socket: TcpStream) -> io::Result<StartupOutcome> {
        let address = socket.peer_addr()?;
        let mut handshake = Handshake::negotiate(socket, self.tls.as_ref().map(|tls| &tls.acceptor)).await?;

        let admitted = match handshake.opening().await {
            // Older drivers cancel without TLS even when their connection has it.
            Ok(Opening::Cancel(request)) => {
                return Ok(StartupOutcome::Cancel { pid: request.pid, secret: request.secret_key.to_bytes().to_vec() });
            }
            Ok(Opening::Startup(mut startup)) => {
                self.admit(&mut handshake, &mut startup).await.map(|user| (user, startup.parameters))
            }
            Err(stop) => Err(stop),
        };
        match admitted {
            Ok((user, mut parameters)) => {
                let database = parameters.remove("database").filter(|name| !name.is_empty());
                Ok(StartupOutcome::Client(Box::new(AuthenticatedClient {
                    stream: handshake.stream,
                    unread: handshake.unread,
                    database: database.unwrap_or_else(|| user.clone()),
                    user,
                    parameters: parameters.into_iter().collect(),
                    address,
                })))
            }
            Err(LoginFailure::Rejected(error)) => {
                tracing::warn!(%address, reason = ?error.message(), "login refused");
                handshake.reject(&error).await.map(|()| StartupOutcome::Gone)
            }
            Err(LoginFailure::HungUp) => Ok(StartupOutcome::Gone),
            Err(LoginFailure::Broken(error)) => Err(error),
        }
    }

    /// Returns the user's name, which it takes out of the startup message along with the protocol's own options.
    async fn admit(&self, handshake: &mut Handshake, startup: &mut Startup) -> Result<String, LoginFailure> {
        if let Some(counter_offer) = negotiate(startup) {
            handshake.queue(&counter_offer)?;
        }
        let Some(user) = startup.parameters.remove("user").filter(|name| !name.is_empty()) else {
            return Err(LoginFailure::Rejected(Error::new(
                sqlstate::INVALID_AUTHORIZATION_SPECIFICATION,
                "no PostgreSQL user name specified in startup packet",
            )));
        };
        let tls = self.tls.as_ref().filter(|_| matches!(handshake.stream, MaybeTls::Tls(_)));
        if self.tls_required && tls.is_none() {
            let error = Error::new(
                sqlstate::INVALID_AUTHORIZATION_SPECIFICATION,
                "this server accepts only connections that use TLS",
            );
            return Err(LoginFailure::Rejected(error.with_hint("Connect with sslmode=require or stricter.")));
        }
        self.check_password(handshake, &user, tls).await?;
        handshake.queue(&Authentication::Ok)?;
        handshake.flush().await?;
        Ok(user)
    }

    async fn check_password(
        &self,
        handshake: &mut Handshake,
        user: &str,
        tls: Option<&Tls>,
    ) -> Result<(), LoginFailure> {
        let certificate_hash = tls.and_then(|tls| tls.certificate_hash.as_deref());
        handshake.queue(&Authentication::SASL(scram::mechanisms(certificate_hash)))?;

        let first = handshake.response().await?.into_sasl_initial_response()?;
        let message = first.data.unwrap_or_default();
        let exchange = Exchange::start(&first.auth_method, &message, certificate_hash, self.verifiers.of(user))
            .map_err(LoginFailure::Rejected)?;
        handshake.queue(&Authentication::SASLContinue(exchange.challenge.clone().into()))?;

        let proof = handshake.response().await?.into_sasl_response()?;
        let Some(signature) = exchange.finish(&proof.data).map_err(LoginFailure::Rejected)? else {
            let message = format!("password authentication failed for user \"{user}\"");
            return Err(LoginFailure::Rejected(Error::new(sqlstate::INVALID_PASSWORD, message)));
        };
        Ok(handshake.queue(&Authentication::SASLFinal(signature.into()))?)
    }
}

/// Removes the protocol options, none of which is known here, and says so if the client asked for too much.
fn negotiate(startup: &mut Startup) -> Option<NegotiateProtocolVersion> {
    let is_option = |name: &String| name.starts_with(PROTOCOL_OPTION_PREFIX);
    let options: Vec<String> = startup.parameters.keys().filter(|name| is_option(name)).cloned().collect();
    startup.parameters.retain(|name, _| !is_option(name));
    let minor = startup.protocol_number_minor.min(NEWEST_MINOR_VERSION);
    (minor < startup.protocol_number_minor || !options.is_empty())
        .then(|| NegotiateProtocolVersion::new(Startup::PROTOCOL_VERSION_3_0 | i32::from(minor), options))
}
