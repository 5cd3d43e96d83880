//! Refuses users who would get more rights than the shard role of the same name.
//!
//! A user without `shard_user` acts as the role in the shards' URLs. If a role with fewer rights has that user's name,
//! the config almost surely means that role, and going on would bypass its grants and row security.

use std::sync::Arc;

use futures_util::future::join_all;

use crate::config::Config;
use crate::shard::Shard;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_sql::quote;

/// Gives a row for each of these names that is a role with fewer rights than the session's own.
pub fn query(names: &[&str]) -> String {
    let names = names.iter().map(|name| quote::literal(name)).collect::<Vec<_>>().join(", ");
    format!(
        "SELECT named.rolname::pg_catalog.text FROM pg_catalog.pg_roles named, pg_catalog.pg_roles own \
         WHERE own.rolname = SESSION_USER AND named.rolname IN ({names}) AND NOT named.rolsuper \
           AND (own.rolsuper OR (own.rolbypassrls AND NOT named.rolbypassrls) \
                OR NOT pg_catalog.pg_has_role(named.oid, own.oid, 'USAGE'))"
    )
}

pub fn refusal(user: &str) -> Error {
    let message = format!(
        "user {user:?} has no shard_user, so it would get the rights of the role in the shard URLs \
         instead of those of role {user:?}, and bypass that role's grants and row security"
    );
    let hint = format!(
        "Add shard_user = {user:?} and that role's shard_password to the [[users]] entry. \
         To keep the wider rights, name the URLs' role as its shard_user."
    );
    Error::new(sqlstate::CONFIG_FILE_ERROR, message).with_hint(hint)
}

/// An error for each of the database's users who would get too many rights. Shards that do not answer are skipped,
/// since each login checks again.
pub async fn find(config: &Config, database: &str, shards: &[Arc<Shard>]) -> Vec<Error> {
    let users = config.users.iter().filter(|user| user.shard_login.is_none() && user.may_use(database));
    let ask = async |shard: &Shard| -> Result<Vec<String>> {
        let names = users.clone().map(|user| user.name.as_str());
        let names: Vec<_> = names.filter(|name| *name != shard.url().login.role).collect();
        if names.is_empty() {
            return Ok(Vec::new());
        }
        let rows = shard.control().await?.query_typed(&query(&names), &[]).await?;
        rows.iter().map(|row| Ok(row.try_get(0)?)).collect()
    };
    let mut asking = Vec::new();
    for shard in shards {
        asking.push(tokio::time::timeout(config.server.connect_timeout, ask(shard)));
    }
    let mut found: Vec<String> = join_all(asking).await.into_iter().flatten().flatten().flatten().collect();
    found.sort_unstable();
    found.dedup();
    found.iter().map(|user| refusal(user)).collect()
}

/// Fails with the first error that [`find`] returns.
pub async fn check(config: &Config, database: &str, shards: &[Arc<Shard>]) -> Result<()> {
    find(config, database, shards).await.into_iter().next().map_or(Ok(()), Err)
}
