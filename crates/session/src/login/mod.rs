//! From a new socket to a known user: TLS, the startup message, and a password or a client certificate.
//!
//! A wrong password and an unknown user look the same. Nothing here has a time limit: the caller sets one.

mod handshake;
pub(crate) mod new_password;
mod roles;
mod scram;
mod verifiers;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::BytesMut;
use pgwire::messages::startup::{Authentication, NegotiateProtocolVersion, Startup};
use pgwire::tokio::server::MaybeTls;
use ring::digest::{SHA256, digest};
use tokio::net::TcpStream;

use self::handshake::{Handshake, LoginFailure, Opening};
use self::roles::Candidate;
pub use self::roles::RoleLogin;
use self::scram::Exchange;
use self::verifiers::{ScramVerifier, Verifiers};
use super::service::Service;
use super::tls::{self, Tls};
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_cluster::config::{ClientCert, Config, Secret};
use shardwire_cluster::dial::{Credential, ScramKeys, md5_response};

const NEWEST_MINOR_VERSION: u16 = 2;
const PROTOCOL_OPTION_PREFIX: &str = "_pq_.";

/// The users and the certificate of one config. Building it derives every user's keys, so logins are cheap.
pub struct Authenticator {
    verifiers: Verifiers,
    tls: Option<Tls>,
    config: Config,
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
    /// Set if the user is one of Postgres's own roles, and not in the config.
    pub role: Option<RoleLogin>,
    /// The startup message's other parameters, `options` among them.
    pub parameters: Vec<(String, String)>,
    pub address: SocketAddr,
}

struct Identified {
    user: String,
    database: String,
    role: Option<RoleLogin>,
}

impl Authenticator {
    pub fn new(config: &Config) -> Result<Self> {
        let server = &config.server;
        let files = server.tls_cert.as_deref().zip(server.tls_key.as_deref());
        let passwords =
            config.users.iter().filter_map(|user| Some((user.name.as_str(), user.password.as_ref()?.expose())));
        Ok(Self {
            verifiers: Verifiers::new(passwords)?,
            tls: files.map(|(cert, key)| Tls::load(cert, key, server)).transpose()?,
            config: config.clone(),
        })
    }

    /// `service` finds a database by its name.
    pub async fn greet(
        &self,
        socket: TcpStream,
        service: impl Fn(&str) -> Option<Arc<Service>>,
    ) -> io::Result<StartupOutcome> {
        let address = socket.peer_addr()?;
        let mut handshake = Handshake::negotiate(socket, self.tls.as_ref().map(|tls| &tls.acceptor)).await?;

        let admitted = match handshake.opening().await {
            // Older drivers cancel without TLS even when their connection has it.
            Ok(Opening::Cancel(request)) => {
                return Ok(StartupOutcome::Cancel { pid: request.pid, secret: request.secret_key.to_bytes().to_vec() });
            }
            Ok(Opening::Startup(mut startup)) => {
                self.admit(&mut handshake, &mut startup, service).await.map(|client| (client, startup.parameters))
            }
            Err(stop) => Err(stop),
        };
        match admitted {
            Ok((Identified { user, database, role }, parameters)) => {
                Ok(StartupOutcome::Client(Box::new(AuthenticatedClient {
                    stream: handshake.stream,
                    unread: handshake.unread,
                    database,
                    user,
                    role,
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

    /// Takes the names of the user and the database out of the startup message, along with the protocol's own options.
    async fn admit(
        &self,
        handshake: &mut Handshake,
        startup: &mut Startup,
        service: impl Fn(&str) -> Option<Arc<Service>>,
    ) -> Result<Identified, LoginFailure> {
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
        if self.config.server.tls_required && tls.is_none() {
            let error = Error::new(
                sqlstate::INVALID_AUTHORIZATION_SPECIFICATION,
                "this server accepts only connections that use TLS",
            );
            return Err(LoginFailure::Rejected(error.with_hint("Connect with sslmode=require or stricter.")));
        }
        let database = startup.parameters.remove("database").filter(|name| !name.is_empty());
        let database = database.unwrap_or_else(|| user.clone());
        let is_certified = self.check_certificate(&handshake.stream, &user).map_err(LoginFailure::Rejected)?;
        let role = match (self.config.user(&user), self.source_of_roles(&database)) {
            (Some(listed), _) if listed.password.is_none() && is_certified => None,
            (None, Some((source, auth_query))) => {
                let starting = || Error::new(sqlstate::CANNOT_CONNECT_NOW, "the database is starting up");
                let service = service(source).ok_or_else(starting).map_err(LoginFailure::Rejected)?;
                Some(check_role(handshake, &user, tls, &service, auth_query).await?)
            }
            _ => check_password(handshake, &user, tls, self.verifiers.of(&user)).await.map(|_| None)?,
        };
        handshake.queue(&Authentication::Ok)?;
        handshake.flush().await?;
        Ok(Identified { user, database, role })
    }

    /// The name and the `auth_query` of the database whose roles may log in. For a name that is not in the config, that
    /// is the first one with such roles, which can then be told that the name does not exist.
    fn source_of_roles(&self, asked: &str) -> Option<(&str, &str)> {
        let candidates = self.config.database(asked).map_or(&self.config.databases[..], std::slice::from_ref);
        candidates.iter().find_map(|database| Some((database.name.as_str(), database.auth_query.as_deref()?)))
    }

    /// Returns whether the client showed a certificate in this user's name. TLS has checked its signature already.
    fn check_certificate(&self, stream: &MaybeTls, user: &str) -> Result<bool> {
        let certificate = match stream {
            MaybeTls::Tls(stream) => stream.get_ref().1.peer_certificates().and_then(<[_]>::first),
            _ => None,
        };
        let is_users =
            certificate.and_then(|certificate| tls::common_name(certificate)).is_some_and(|name| name == user);
        let message = match self.config.server.tls_client_cert {
            Some(ClientCert::VerifyFull | ClientCert::VerifyCa) if certificate.is_none() => {
                "connection requires a valid client certificate".to_owned()
            }
            Some(ClientCert::VerifyFull) if !is_users => {
                format!("certificate authentication failed for user \"{user}\"")
            }
            _ => return Ok(is_users),
        };
        Err(Error::new(sqlstate::INVALID_AUTHORIZATION_SPECIFICATION, message))
    }
}

async fn check_role(
    handshake: &mut Handshake,
    user: &str,
    tls: Option<&Tls>,
    service: &Service,
    auth_query: &str,
) -> Result<RoleLogin, LoginFailure> {
    let candidate = Candidate::look_up(&service.database, auth_query, user).await.map_err(LoginFailure::Rejected)?;
    let proved = match candidate.md5_hash() {
        Some(hash) => check_md5(handshake, user, hash).await,
        None => check_password(handshake, user, tls, candidate.verifier.clone()).await,
    };
    if let (Err(LoginFailure::Rejected(_)), Some(obstacle)) = (&proved, candidate.obstacle()) {
        tracing::warn!(?user, "{obstacle}");
    }
    candidate.admit(&service.database, user, proved?).map_err(LoginFailure::Rejected)
}

fn wrong_password(user: &str) -> LoginFailure {
    let message = format!("password authentication failed for user \"{user}\"");
    LoginFailure::Rejected(Error::new(sqlstate::INVALID_PASSWORD, message))
}

async fn check_md5(handshake: &mut Handshake, user: &str, hash: &Secret) -> Result<Credential, LoginFailure> {
    let salt: [u8; 4] = rand::random();
    handshake.queue(&Authentication::MD5Password(salt.to_vec()))?;
    let given = handshake.response().await?.into_password()?.password;
    // Digests are compared, so that the time taken tells nothing of the expected answer.
    let [given, expected] = [given, md5_response(hash.expose(), salt)].map(|text| digest(&SHA256, text.as_bytes()));
    if given.as_ref() == expected.as_ref() { Ok(Credential::Md5Hash(hash.clone())) } else { Err(wrong_password(user)) }
}

/// Returns the keys that the client's proof reveals.
async fn check_password(
    handshake: &mut Handshake,
    user: &str,
    tls: Option<&Tls>,
    verifier: ScramVerifier,
) -> Result<Credential, LoginFailure> {
    let (salt, server_key) = (verifier.salt.clone(), verifier.server_key.to_vec());
    let certificate_hash = tls.and_then(|tls| tls.certificate_hash.as_deref());
    handshake.queue(&Authentication::SASL(scram::mechanisms(certificate_hash)))?;

    let first = handshake.response().await?.into_sasl_initial_response()?;
    let message = first.data.unwrap_or_default();
    let exchange =
        Exchange::start(&first.auth_method, &message, certificate_hash, verifier).map_err(LoginFailure::Rejected)?;
    handshake.queue(&Authentication::SASLContinue(exchange.challenge.clone().into()))?;

    let proof = handshake.response().await?.into_sasl_response()?;
    let proved = exchange.finish(&proof.data).map_err(LoginFailure::Rejected)?.ok_or_else(|| wrong_password(user))?;
    handshake.queue(&Authentication::SASLFinal(proved.signature.into()))?;
    Ok(Credential::Keys(ScramKeys { salt, client_key: proved.client_key, server_key }))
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
