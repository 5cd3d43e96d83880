//! Logins as Postgres's own roles. The client's SCRAM proof reveals a key, with which the router then logs in to the
//! shards as that role. For a role with an MD5 password, the stored hash is that key.

use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::verifiers::{ScramVerifier, is_md5_hash};
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_cluster::config::{Login, PassThrough, Password, RoleKeys, Secret};
use shardwire_cluster::database::Database;
use shardwire_cluster::database::roles::Role;
use shardwire_cluster::dial::Credential;

/// A name that a client claims, with what its proof is checked against.
pub(super) struct Candidate {
    pub verifier: ScramVerifier,
    role: Option<Role>,
    as_of: Instant,
}

/// A client that has proved to be a role. The role's keys last at least as long as this does.
#[derive(Clone)]
pub struct RoleLogin {
    /// The database whose shards have the role.
    pub database: String,
    pub login: Login,
    _keys: Arc<Mutex<RoleKeys>>,
}

impl Candidate {
    /// A name that cannot log in gets a verifier too, which no password fits.
    pub async fn look_up(database: &Database, auth_query: &str, name: &str) -> Result<Self> {
        let as_of = Instant::now();
        let role = database.roles.look_up(&database.topology(), auth_query, name).await?;
        let stored = role.as_ref().filter(|role| !role.is_expired).and_then(|role| role.stored_password.as_ref());
        let decoy = ScramVerifier::decoy_from(database.topology().secret.expose(), name);
        let verifier = stored.and_then(|stored| ScramVerifier::parse(stored.expose())).unwrap_or(decoy);
        Ok(Self { verifier, role, as_of })
    }

    /// Set if the client must answer with MD5, because the role has no SCRAM verifier.
    pub fn md5_hash(&self) -> Option<&Secret> {
        let stored = self.role.as_ref().filter(|role| !role.is_expired)?.stored_password.as_ref();
        stored.filter(|stored| is_md5_hash(stored.expose()))
    }

    /// Makes Postgres's remaining checks of a client whose proof was right.
    pub fn admit(self, database: &Database, name: &str, credential: Credential) -> Result<RoleLogin> {
        let Self { role, as_of, .. } = self;
        let Some(role) = role.filter(|role| role.can_log_in) else {
            let message = format!("role \"{name}\" is not permitted to log in");
            return Err(Error::new(sqlstate::INVALID_AUTHORIZATION_SPECIFICATION, message));
        };
        if !role.may_connect {
            let message = format!("permission denied for database \"{}\"", database.name());
            return Err(Error::new(sqlstate::INSUFFICIENT_PRIVILEGE, message));
        }
        let keys = database.roles.share(name, role.oid, RoleKeys { credential, as_of });
        let password = Some(Password::PassThrough(PassThrough(Arc::downgrade(&keys))));
        Ok(RoleLogin {
            database: database.name().to_owned(),
            login: Login { role: name.to_owned(), password },
            _keys: keys,
        })
    }

    /// Why no password can be right. This is for the log, and never for the client.
    pub fn obstacle(&self) -> Option<&'static str> {
        let Some(role) = &self.role else { return Some("there is no such role") };
        match &role.stored_password {
            None => Some("auth_query gave no password for the role"),
            Some(_) if role.is_expired => Some("the role's password has expired"),
            Some(stored) if is_md5_hash(stored.expose()) => None,
            Some(stored) => {
                ScramVerifier::parse(stored.expose()).is_none().then_some("the role's stored password is malformed")
            }
        }
    }
}
