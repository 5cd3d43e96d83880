//! The server's side of SCRAM-SHA-256 (RFC 5802), with the `tls-server-end-point` channel binding. No I/O.
//!
//! pgwire has one too, but it cannot be told which hash of the certificate a login is bound to.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::{digest, hmac};

use super::verifiers::ScramVerifier;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;

const PLAIN: &str = "SCRAM-SHA-256";
const BOUND: &str = "SCRAM-SHA-256-PLUS";

/// The mechanisms to offer, given the hash of the certificate that a login can be bound to.
pub fn mechanisms(certificate_hash: Option<&[u8]>) -> Vec<String> {
    certificate_hash.map(|_| BOUND).into_iter().chain([PLAIN]).map(String::from).collect()
}

/// An exchange that awaits the client's proof.
pub struct Exchange {
    pub challenge: String,
    verifier: ScramVerifier,
    /// The client's first message, without its header.
    greeting: String,
    /// What the client's last message must hold before its proof: the channel binding and the nonce.
    expected: String,
}

pub struct Proved {
    /// The server's own proof.
    pub signature: String,
    pub client_key: Vec<u8>,
}

impl Exchange {
    pub fn start(
        mechanism: &str,
        message: &[u8],
        certificate_hash: Option<&[u8]>,
        verifier: ScramVerifier,
    ) -> Result<Self> {
        let message = str::from_utf8(message).map_err(|_| malformed())?;
        let (flag, greeting) = message.split_once(",,").ok_or_else(malformed)?;
        let bound_to = match (mechanism, flag, certificate_hash) {
            (BOUND, "p=tls-server-end-point", Some(hash)) => hash,
            (PLAIN, "n", _) | (PLAIN, "y", None) => &[],
            // The client supports channel binding and thinks that the server does not, so an attacker removed the
            // offer.
            (PLAIN, "y", Some(_)) => {
                return Err(Error::new(
                    sqlstate::INVALID_AUTHORIZATION_SPECIFICATION,
                    "SCRAM channel binding negotiation error",
                ));
            }
            _ => return Err(Error::protocol("client selected an invalid SASL authentication mechanism")),
        };
        // As in Postgres, the user is the one in the startup message, whatever name is given here.
        let mut attributes = greeting.strip_prefix("n=").ok_or_else(malformed)?.split(',');
        let nonce = attributes.nth(1).and_then(|attribute| attribute.strip_prefix("r=")).ok_or_else(malformed)?;
        if !nonce.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(malformed());
        }
        let nonce = format!("{nonce}{}", STANDARD.encode(rand::random::<[u8; 18]>()));
        Ok(Self {
            challenge: format!("r={nonce},s={},i={}", STANDARD.encode(&verifier.salt), verifier.iterations),
            expected: format!("c={},r={nonce}", STANDARD.encode([flag.as_bytes(), b",,", bound_to].concat())),
            greeting: greeting.to_owned(),
            verifier,
        })
    }

    /// `None` if the password is wrong.
    pub fn finish(self, message: &[u8]) -> Result<Option<Proved>> {
        let message = str::from_utf8(message).map_err(|_| malformed())?;
        let (signed, proof) = message.rsplit_once(",p=").ok_or_else(malformed)?;
        if !signed.strip_prefix(&self.expected).is_some_and(|rest| rest.is_empty() || rest.starts_with(',')) {
            return Err(Error::new(
                sqlstate::INVALID_AUTHORIZATION_SPECIFICATION,
                "SCRAM channel binding check failed, or the nonce does not match",
            ));
        }
        let proof = STANDARD.decode(proof).ok().filter(|proof| proof.len() == digest::SHA256_OUTPUT_LEN);
        let transcript = format!("{},{},{signed}", self.greeting, self.challenge);
        let key = |bytes: &[u8]| hmac::Key::new(hmac::HMAC_SHA256, bytes);
        let signature = hmac::sign(&key(&self.verifier.stored_key), transcript.as_bytes());
        let client_key: Vec<u8> =
            proof.ok_or_else(malformed)?.iter().zip(signature.as_ref()).map(|(left, right)| left ^ right).collect();
        // Equal keys give equal signatures, and `verify` compares those in constant time.
        let claimed = digest::digest(&digest::SHA256, &client_key);
        let is_proved = hmac::verify(&key(claimed.as_ref()), transcript.as_bytes(), signature.as_ref()).is_ok();
        let own_proof = hmac::sign(&key(&self.verifier.server_key), transcript.as_bytes());
        Ok(is_proved.then(|| Proved { signature: format!("v={}", STANDARD.encode(own_proof)), client_key }))
    }
}

fn malformed() -> Error {
    Error::protocol("malformed SCRAM message")
}
