//! Reads what a login as one of Postgres's own roles is checked against. Nothing is cached, so every login on every
//! router sees the latest `ALTER ROLE`. The keys that clients prove are kept in memory, while their role has clients.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;

use crate::config::{RoleKeys, Secret};
use crate::shard::Shard;
use crate::topology::Topology;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_sql::quote;

/// It has the form of PgBouncer's `auth_query`: one row with the name and the stored password, or none.
pub const DEFAULT_AUTH_QUERY: &str = "SELECT rolname, rolpassword FROM pg_authid WHERE rolname = $1";
const ATTRIBUTES: &str = "SELECT oid, rolcanlogin, coalesce(rolvaliduntil < now(), false),
    has_database_privilege(oid, current_database(), 'CONNECT') FROM pg_roles WHERE rolname = $1";

/// Anybody can start a login, so look-ups must leave most control connections to recovery and commits.
const LOOK_UPS_AT_ONCE: usize = 3;
const LOOK_UP_LIMIT: Duration = Duration::from_secs(3);
/// A role's keys and pools outlast its last client by one or two of these, for clients that connect for each request.
const LINGER: Duration = Duration::from_secs(10);

type RoleId = (String, u32);

/// The roles of one database that have clients on this router.
pub struct Roles {
    look_ups: Semaphore,
    /// By name and OID, so that a role which takes over another's name never gets that one's connections.
    keys: Mutex<HashMap<RoleId, Weak<Mutex<RoleKeys>>>>,
}

pub struct Role {
    pub oid: u32,
    pub stored_password: Option<Secret>,
    pub can_log_in: bool,
    pub is_expired: bool,
    pub may_connect: bool,
}

impl Default for Roles {
    fn default() -> Self {
        Self { look_ups: Semaphore::new(LOOK_UPS_AT_ONCE), keys: Mutex::default() }
    }
}

impl Roles {
    /// Asks the first shard that answers, which is the home shard unless that is down.
    pub async fn look_up(&self, topology: &Topology, auth_query: &str, name: &str) -> Result<Option<Role>> {
        let _turn = self.look_ups.acquire().await;
        let (doubtful, answering): (Vec<_>, Vec<_>) =
            topology.shards.iter().partition(|shard| shard.is_probe_overdue());
        for shard in answering.into_iter().chain(doubtful) {
            match timeout(LOOK_UP_LIMIT, look_up(shard, auth_query, name)).await {
                Ok(Ok(role)) => return Ok(role),
                Ok(Err(error)) => tracing::warn!(%error, "cannot look up a role"),
                Err(_) => tracing::warn!("cannot look up a role: {shard} does not answer"),
            }
        }
        Err(Error::new(sqlstate::CANNOT_CONNECT_NOW, "cannot check passwords now; the router's log says why"))
    }

    /// All of a role's clients use the newest keys, so those who logged in before a change of password can go on.
    pub fn share(&self, name: &str, oid: u32, proved: RoleKeys) -> Arc<Mutex<RoleKeys>> {
        let (mut all, id) = (self.keys.lock(), (name.to_owned(), oid));
        if let Some(shared) = all.get(&id).and_then(Weak::upgrade) {
            if shared.lock().as_of < proved.as_of {
                *shared.lock() = proved;
            }
            return shared;
        }
        let shared = Arc::new(Mutex::new(proved));
        all.retain(|_, keys| keys.strong_count() > 0);
        all.insert(id, Arc::downgrade(&shared));
        tokio::spawn(linger(Arc::clone(&shared)));
        shared
    }
}

async fn linger(keys: Arc<Mutex<RoleKeys>>) {
    while Arc::strong_count(&keys) > 1 || keys.lock().as_of.elapsed() < LINGER {
        sleep(LINGER).await;
    }
}

async fn look_up(shard: &Shard, auth_query: &str, name: &str) -> Result<Option<Role>> {
    let control = shard.control().await?;
    let ask = async |sql: &str| {
        let statement = control.prepare_typed_cached(sql, &[Type::TEXT]).await?;
        control.query_opt(&statement, &[&name]).await
    };
    let (password, attributes) = tokio::join!(ask(auth_query), ask(ATTRIBUTES));
    let password = password.and_then(|row| row.map(|row| row.try_get::<_, Option<String>>(1)).transpose());
    let password = password.map_err(|error| shard.tag_error(unusable_query(error)))?;
    let Some(row) = attributes.map_err(|error| shard.tag_error(error))? else { return Ok(None) };
    Ok(Some(Role {
        oid: row.try_get(0)?,
        stored_password: password.flatten().map(Secret::new),
        can_log_in: row.try_get(1)?,
        is_expired: row.try_get(2)?,
        may_connect: row.try_get(3)?,
    }))
}

/// Postgres's message is left out of a data exception, where it may quote a stored password.
fn unusable_query(error: tokio_postgres::Error) -> Error {
    let cause = match error.code().map(SqlState::code) {
        Some(code) if code.starts_with("22") => format!("SQLSTATE {code}"),
        _ => Error::from(error).message().into_owned(),
    };
    Error::new(sqlstate::CONFIG_FILE_ERROR, format!("auth_query failed: {cause}")).with_hint(
        "Only a superuser can read pg_authid. For another role, set auth_query to call a SECURITY DEFINER function \
         that returns the name and the password as text.",
    )
}

/// Says which roles with a password cannot use it through the router, and why.
pub async fn find_unusable(topology: &Topology, auth_query: &str) -> Result<Vec<String>> {
    let mut stored: BTreeMap<String, Vec<Option<Secret>>> = BTreeMap::new();
    let list = "SELECT rolname::text FROM pg_roles WHERE rolcanlogin AND has_database_privilege(oid, current_database(), 'CONNECT')";
    for row in topology.home()?.control().await?.query_typed(list, &[]).await? {
        let name: String = row.try_get(0)?;
        for shard in &topology.shards {
            let password = look_up(shard, auth_query, &name).await?.and_then(|role| role.stored_password);
            stored.entry(name.clone()).or_default().push(password);
        }
    }
    let finding = |(name, passwords): (String, Vec<Option<Secret>>)| {
        let at_home = passwords.first()?.as_ref()?;
        let differing: BTreeSet<_> =
            (0..passwords.len()).filter(|&at| passwords[at].as_ref() != Some(at_home)).collect();
        let fault = format!("is stored differently on shards {differing:?}");
        (!differing.is_empty())
            .then(|| format!("the password of role {name:?} {fault}; set it again through the router"))
    };
    Ok(stored.into_iter().filter_map(finding).collect())
}

/// Whether the router's own role could finish a transaction that this session's role prepared. After a crash no router
/// has that role's keys, so recovery has to reach it by `SET ROLE`.
pub(crate) fn recovery_check(own_role: &str) -> String {
    format!(
        "SELECT pg_catalog.pg_has_role({}::pg_catalog.name, SESSION_USER, CASE WHEN \
         pg_catalog.current_setting('server_version_num')::pg_catalog.int4 OPERATOR(pg_catalog.>=) 160000 \
         THEN 'SET' ELSE 'MEMBER' END)",
        quote::literal(own_role)
    )
}

pub(crate) fn unrecoverable(role: &str, own_role: &str) -> Error {
    let message = format!(
        "the router's role could not finish this role's commits after a crash; run GRANT {} TO {}",
        quote::name(role),
        quote::name(own_role)
    );
    Error::new(sqlstate::INVALID_AUTHORIZATION_SPECIFICATION, message)
}
