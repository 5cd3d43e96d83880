//! `ALTER DATABASE` and `ALTER ROLE ... IN DATABASE` settings, which a schema dump leaves out.

use super::ReshardPlan;
use shardwire_base::error::{Error, Result};
use shardwire_cluster::shard::Shard;
use shardwire_sql::quote;

const LIST: &str = "SELECT nullif(setrole, 0)::regrole::text, split_part(setting, '=', 1),
        substr(setting, strpos(setting, '=') + 1)
    FROM pg_db_role_setting JOIN pg_database d ON d.oid = setdatabase, unnest(setconfig) setting
    WHERE datname = current_database()";

#[derive(PartialEq)]
struct StoredSetting {
    role: Option<String>,
    name: String,
    value: String,
}

pub async fn copy(plan: &ReshardPlan, target: &Shard) -> Result<()> {
    set_missing(plan, target, "COMMIT").await
}

/// Checks that the settings can be copied, in transactions that are rolled back.
pub async fn try_out(plan: &ReshardPlan, target: &Shard) -> Result<()> {
    set_missing(plan, target, "ROLLBACK").await
}

async fn set_missing(plan: &ReshardPlan, target: &Shard, ending: &str) -> Result<()> {
    let (present, session) = (list(target).await?, target.session().await?);
    for setting in list(plan.first_source()?).await?.iter().filter(|setting| !present.contains(setting)) {
        let sql = format!("BEGIN; {}; {ending}", setting.statement(&target.url().database));
        session.batch_execute(&sql).await.map_err(|error| {
            let whose = setting.role.as_ref().map_or("The old database".into(), |role| format!("The role {role}"));
            let hint =
                format!("{whose} has its own {}. Have a superuser set it in the new database too.", setting.name);
            Error::from(error).with_hint(hint)
        })?;
    }
    Ok(())
}

async fn list(shard: &Shard) -> Result<Vec<StoredSetting>> {
    let rows = shard.control().await?.query_typed(LIST, &[]).await?;
    rows.iter()
        .map(|row| Ok(StoredSetting { role: row.try_get(0)?, name: row.try_get(1)?, value: row.try_get(2)? }))
        .collect()
}

impl StoredSetting {
    fn statement(&self, database: &str) -> String {
        let Self { role, name, value } = self;
        let whose = role.as_ref().map(|role| format!("ROLE {role} IN ")).unwrap_or_default();
        let statement = format!("ALTER {whose}DATABASE {} SET {}", quote::name(database), quote::name(name));
        // Lists such as `search_path` are stored in the form that SET reads; any other value is one string.
        if name == "search_path" || name == "temp_tablespaces" || name.ends_with("_preload_libraries") {
            let (name, value) = (quote::literal(name), quote::literal(value));
            return format!("SELECT pg_catalog.set_config({name}, {value}, true); {statement} FROM CURRENT");
        }
        format!("{statement} = {}", quote::literal(value))
    }
}
