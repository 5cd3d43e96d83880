//! What a SCRAM proof is checked against. Every name has a verifier, so a login never tells whether a user exists.

use std::collections::HashMap;
use std::sync::LazyLock;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use pgwire::api::auth::sasl::scram::{SCRAM_ITERATIONS, gen_salted_password};
use ring::{digest, hmac};

use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;

const STORED_PREFIX: &str = "SCRAM-SHA-256$";
const SALT_BYTES: usize = 16;
type ScramKey = [u8; digest::SHA256_OUTPUT_LEN];

/// The seed of the salts made here while no user has a stored verifier. It survives reloads.
static SALT_SEED: LazyLock<hmac::Key> =
    LazyLock::new(|| hmac::Key::new(hmac::HMAC_SHA256, &rand::random::<ScramKey>()));

pub struct Verifiers {
    by_user: HashMap<String, ScramVerifier>,
    /// The iteration count of the verifiers made here. It copies that of the stored ones, so that the two look alike.
    iterations: usize,
    /// The seed of the salts made here. Stored verifiers have the same salt on every router and after every restart. So
    /// if there are any, the seed comes from one, and a name's salt does not show whether it is a user's.
    seed: hmac::Key,
}

#[derive(Clone)]
pub struct ScramVerifier {
    pub salt: Vec<u8>,
    pub iterations: usize,
    pub stored_key: ScramKey,
    pub server_key: ScramKey,
}

impl Verifiers {
    /// Takes each user's name and password, in plain or as Postgres stores it.
    pub fn new<'a>(users: impl Iterator<Item = (&'a str, &'a str)> + Clone) -> Result<Self> {
        let first_stored = users.clone().find_map(|(_, password)| ScramVerifier::parse(password));
        let (iterations, seed) = match first_stored {
            Some(stored) => (stored.iterations, hmac::Key::new(hmac::HMAC_SHA256, &stored.server_key)),
            None => (SCRAM_ITERATIONS, SALT_SEED.clone()),
        };
        let by_user =
            users.map(|(name, password)| Ok((name.to_owned(), ScramVerifier::new(name, password, &seed, iterations)?)));
        Ok(Self { by_user: by_user.collect::<Result<_>>()?, iterations, seed })
    }

    pub fn of(&self, user: &str) -> ScramVerifier {
        // The decoy is made for known users too, so that both cases take the same time.
        let decoy = ScramVerifier::decoy(user, &self.seed, self.iterations);
        self.by_user.get(user).unwrap_or(&decoy).clone()
    }
}

impl ScramVerifier {
    /// No password hashes to its keys.
    fn decoy(user: &str, seed: &hmac::Key, iterations: usize) -> Self {
        Self { salt: salt_of(user, seed), iterations, stored_key: [0; _], server_key: [0; _] }
    }

    /// A decoy that is the same on every router with this secret, as a role's real verifier is.
    pub fn decoy_from(secret: &str, user: &str) -> Self {
        Self::decoy(user, &hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()), SCRAM_ITERATIONS)
    }

    pub fn stored_form(&self) -> String {
        let [salt, stored_key, server_key] =
            [&self.salt[..], &self.stored_key, &self.server_key].map(|bytes| STANDARD.encode(bytes));
        format!("{STORED_PREFIX}{}:{salt}${stored_key}:{server_key}", self.iterations)
    }

    fn new(user: &str, password: &str, seed: &hmac::Key, iterations: usize) -> Result<Self> {
        let unusable = |what: &str| {
            Error::new(sqlstate::CONFIG_FILE_ERROR, format!("the password of user {user:?} is {what}"))
                .with_hint("Give the password itself, or the whole SCRAM-SHA-256 value of pg_authid.rolpassword.")
        };
        if password.starts_with(STORED_PREFIX) {
            return Self::parse(password).ok_or_else(|| unusable("not a well-formed SCRAM verifier"));
        }
        if is_md5_hash(password) {
            return Err(unusable("an MD5 hash, which cannot check a SCRAM login"));
        }
        Self::derive(password, salt_of(user, seed), iterations)
            .ok_or_else(|| Error::internal("a SCRAM key has a wrong size"))
    }

    pub fn derive(password: &str, salt: Vec<u8>, iterations: usize) -> Option<Self> {
        let salted = hmac::Key::new(hmac::HMAC_SHA256, &gen_salted_password(password, &salt, iterations));
        let stored_key = digest::digest(&digest::SHA256, hmac::sign(&salted, b"Client Key").as_ref());
        let server_key = hmac::sign(&salted, b"Server Key");
        Some(Self {
            salt,
            iterations,
            stored_key: stored_key.as_ref().try_into().ok()?,
            server_key: server_key.as_ref().try_into().ok()?,
        })
    }

    /// Reads `SCRAM-SHA-256$iterations:salt$stored key:server key`.
    pub fn parse(stored: &str) -> Option<Self> {
        let (parameters, keys) = stored.strip_prefix(STORED_PREFIX)?.split_once('$')?;
        let (iterations, salt) = parameters.split_once(':')?;
        let (stored_key, server_key) = keys.split_once(':')?;
        let key = |text| ScramKey::try_from(STANDARD.decode(text).ok()?).ok();
        Some(Self {
            salt: STANDARD.decode(salt).ok()?,
            iterations: iterations.parse::<std::num::NonZeroU32>().ok()?.get() as usize,
            stored_key: key(stored_key)?,
            server_key: key(server_key)?,
        })
    }
}

pub fn is_md5_hash(password: &str) -> bool {
    password.strip_prefix("md5").is_some_and(|hash| hash.len() == 32 && hex::decode(hash).is_ok())
}

fn salt_of(user: &str, seed: &hmac::Key) -> Vec<u8> {
    hmac::sign(seed, user.as_bytes()).as_ref().iter().copied().take(SALT_BYTES).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn challenge(verifiers: &Verifiers, user: &str) -> (Vec<u8>, usize) {
        let ScramVerifier { salt, iterations, .. } = verifiers.of(user);
        (salt, iterations)
    }

    #[test]
    fn a_name_gets_the_same_challenge_whether_or_not_it_is_a_user() {
        let with = Verifiers::new([("ada", "secret")].into_iter()).unwrap();
        let without = Verifiers::new([("bob", "secret")].into_iter()).unwrap();
        assert_eq!(challenge(&with, "ada"), challenge(&without, "ada"));
        assert_ne!(challenge(&with, "ada"), challenge(&with, "bob"));
    }

    #[test]
    fn unknown_names_take_the_iteration_count_of_stored_verifiers() {
        let key = STANDARD.encode([7; 32]);
        let stored = format!("SCRAM-SHA-256$5000:c2FsdA==${key}:{key}");
        let verifiers = Verifiers::new([("ada", &*stored)].into_iter()).unwrap();
        assert_eq!(challenge(&verifiers, "ada"), (b"salt".to_vec(), 5000));
        assert_eq!(challenge(&verifiers, "nobody").1, 5000);
    }

    #[test]
    fn a_hash_that_cannot_check_a_login_is_refused_without_being_shown() {
        for password in ["SCRAM-SHA-256$4096:c2FsdA==$c2hvcnQ=:c2hvcnQ=", "md50123456789abcdef0123456789abcdef"] {
            let error = Verifiers::new([("ada", password)].into_iter()).err().unwrap().to_string();
            assert!(error.contains("\"ada\"") && !error.contains(password), "{error}");
        }
    }
}
