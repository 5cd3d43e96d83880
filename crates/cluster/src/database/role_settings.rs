//! Follows `ALTER ROLE .. SET` and `ALTER DATABASE .. SET`, whoever ran them. Only new connections get such a default,
//! so the pooled ones that lack it are closed.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::sleep;

use crate::shard::Shard;
use shardwire_base::error::Result;

const INTERVAL: Duration = Duration::from_secs(1);
/// A text for each role, which changes with its defaults in this database. NULL stands for all roles.
const DEFAULTS: &str =
    "SELECT pg_get_userbyid(nullif(setrole, 0))::text, string_agg(xmin::text, ' ' ORDER BY setdatabase)
    FROM pg_db_role_setting WHERE setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
    GROUP BY setrole";

type Defaults = BTreeMap<Option<String>, String>;

pub(super) async fn run(shard: &Shard) -> ! {
    let mut known = read(shard).await.unwrap_or_default();
    loop {
        sleep(INTERVAL).await;
        shard.pools.close_abandoned();
        let Ok(now) = read(shard).await else { continue };
        let has_changed = |role: &Option<String>| known.get(role) != now.get(role);
        if known != now {
            let own_role = shard.url().login.role;
            shard
                .pools
                .discard_where(|role| has_changed(&None) || has_changed(&Some(role.unwrap_or(&own_role).into())));
        }
        known = now;
    }
}

async fn read(shard: &Shard) -> Result<Defaults> {
    let control = shard.control().await?;
    let rows = control.query(&control.prepare_cached(DEFAULTS).await?, &[]).await?;
    rows.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?))).collect()
}
