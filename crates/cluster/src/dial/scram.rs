//! The client's side of SCRAM-SHA-256 (RFC 5802), from a password or from the keys that a client has proved. No I/O.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use postgres_protocol::authentication::sasl;
use ring::{digest, hmac};

use super::failed;
use crate::config::Secret;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;

/// What one login to a shard is made with.
#[derive(Clone, PartialEq, Eq)]
pub enum Credential {
    None,
    Password(Secret),
    Keys(ScramKeys),
    /// A password as Postgres stores it for MD5, which is all that such a login needs.
    Md5Hash(Secret),
}

/// What a SCRAM login reveals to a server that has the verifier. It logs in to any server with that same verifier, and
/// does not give the password away.
#[derive(Clone, PartialEq, Eq)]
pub struct ScramKeys {
    pub salt: Vec<u8>,
    pub client_key: Vec<u8>,
    pub server_key: Vec<u8>,
}

pub enum Binding {
    /// The router cannot bind this login, or is told not to.
    Unsupported,
    /// It could, but the server did not offer that. A server that did then knows that the offer was removed.
    NotOffered,
    ToCertificate(Vec<u8>),
}

pub enum Exchange {
    OfPassword(sasl::ScramSha256),
    OfKeys(KeyExchange),
}

pub struct KeyExchange {
    keys: ScramKeys,
    nonce: String,
    /// The header of the first message and the certificate's hash, encoded.
    binding: String,
    message: String,
    /// All that both sides sign.
    transcript: Option<String>,
}

impl Binding {
    pub fn mechanism(&self) -> &'static str {
        if let Self::ToCertificate(_) = self { sasl::SCRAM_SHA_256_PLUS } else { sasl::SCRAM_SHA_256 }
    }
}

impl Exchange {
    /// `None` if there is nothing to log in with.
    pub fn start(credential: &Credential, binding: Binding) -> Option<Self> {
        match credential {
            Credential::None | Credential::Md5Hash(_) => None,
            Credential::Password(password) => {
                let binding = match binding {
                    Binding::Unsupported => sasl::ChannelBinding::unsupported(),
                    Binding::NotOffered => sasl::ChannelBinding::unrequested(),
                    Binding::ToCertificate(hash) => sasl::ChannelBinding::tls_server_end_point(hash),
                };
                Some(Self::OfPassword(sasl::ScramSha256::new(password.expose().as_bytes(), binding)))
            }
            Credential::Keys(keys) => Some(Self::OfKeys(KeyExchange::start(keys.clone(), &binding))),
        }
    }

    /// What to send next.
    pub fn message(&self) -> &[u8] {
        match self {
            Self::OfPassword(exchange) => exchange.message(),
            Self::OfKeys(exchange) => exchange.message.as_bytes(),
        }
    }

    pub fn answer(&mut self, challenge: &[u8]) -> Result<()> {
        match self {
            Self::OfPassword(exchange) => exchange.update(challenge).map_err(failed),
            Self::OfKeys(exchange) => exchange.answer(challenge),
        }
    }

    /// Checks the server's proof that it knows the verifier.
    pub fn finish(&mut self, proof: &[u8]) -> Result<()> {
        match self {
            Self::OfPassword(exchange) => exchange.finish(proof).map_err(failed),
            Self::OfKeys(exchange) => exchange.finish(proof).ok_or_else(|| failed("the server's SCRAM proof is wrong")),
        }
    }
}

impl KeyExchange {
    fn start(keys: ScramKeys, binding: &Binding) -> Self {
        let (header, hash) = match binding {
            Binding::Unsupported => ("n,,", &[][..]),
            Binding::NotOffered => ("y,,", &[][..]),
            Binding::ToCertificate(hash) => ("p=tls-server-end-point,,", &hash[..]),
        };
        let nonce = STANDARD.encode(rand::random::<[u8; 18]>());
        let binding = STANDARD.encode([header.as_bytes(), hash].concat());
        Self { keys, message: format!("{header}n=,r={nonce}"), nonce, binding, transcript: None }
    }

    fn answer(&mut self, challenge: &[u8]) -> Result<()> {
        let malformed = || failed("the server sent a malformed SCRAM message");
        let challenge = str::from_utf8(challenge).ok().filter(|_| self.transcript.is_none()).ok_or_else(malformed)?;
        let mut attributes = challenge.split(',');
        let mut next =
            |name| attributes.next().and_then(|attribute| attribute.strip_prefix(name)).ok_or_else(malformed);
        let (nonce, salt) = (next("r=")?, next("s=")?);
        if !nonce.starts_with(&self.nonce) {
            return Err(malformed());
        }
        if STANDARD.decode(salt).map_err(|_| malformed())? != self.keys.salt {
            let message = "the role's stored password there is not the one that the client logged in with";
            return Err(Error::new(sqlstate::INVALID_PASSWORD, message));
        }
        let unsigned = format!("c={},r={nonce}", self.binding);
        let transcript = format!("n=,r={},{challenge},{unsigned}", self.nonce);
        let stored_key = digest::digest(&digest::SHA256, &self.keys.client_key);
        let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, stored_key.as_ref()), transcript.as_bytes());
        let proof: Vec<u8> =
            self.keys.client_key.iter().zip(signature.as_ref()).map(|(left, right)| left ^ right).collect();
        (self.message, self.transcript) = (format!("{unsigned},p={}", STANDARD.encode(proof)), Some(transcript));
        Ok(())
    }

    fn finish(&self, proof: &[u8]) -> Option<()> {
        let proof = STANDARD.decode(proof.strip_prefix(b"v=")?.split(|&byte| byte == b',').next()?).ok()?;
        let key = hmac::Key::new(hmac::HMAC_SHA256, &self.keys.server_key);
        hmac::verify(&key, self.transcript.as_ref()?.as_bytes(), &proof).ok()
    }
}
