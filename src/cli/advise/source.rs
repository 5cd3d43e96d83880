//! The unsharded database, seen as the candidate config would see it. The connection is read-only.

use std::path::Path;
use std::sync::Arc;

use tokio_postgres::types::Type;

use super::AdviseArgs;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardMap;
use shardwire_base::sqlstate;
use shardwire_catalog::Catalog;
use shardwire_cluster::config::{DatabaseConfig, ServerConfig, ShardUrl};
use shardwire_cluster::control::ControlSession;
use shardwire_cluster::load_catalog;
use shardwire_cluster::setup;
use shardwire_cluster::shard::Shard;
use shardwire_engine::planner_thread::Planning;
use shardwire_planner::Context;
use shardwire_sql::lexer::Statement;

/// Row security would hide rows from the count in silence, and a lock would hang it.
const SETTINGS: &str = "SET default_transaction_read_only = on; SET row_security = off; SET lock_timeout = '10s';
    RESET search_path; RESET DateStyle";

/// Ends the queries that this command runs, so that a later run can leave them out of the workload. Postgres 18 does not
/// record a comment at the start.
pub const MARKER: &str = " /* shardwire_advise */";

pub struct SourceDatabase {
    pub session: ControlSession,
    pub catalog: Arc<Catalog>,
    pub map: ShardMap,
    search_path: Vec<String>,
}

impl SourceDatabase {
    pub async fn open(args: &AdviseArgs, candidate: &DatabaseConfig, server: &ServerConfig) -> Result<Self> {
        let url = match &args.source {
            Some(text) => ShardUrl::parse(text, Path::new(""))
                .map_err(|problem| Error::new(sqlstate::CONFIG_FILE_ERROR, problem))?,
            None => candidate.shards.first().cloned().ok_or_else(|| Error::internal("a database has no shards"))?,
        };
        let count = args.shards.map_or(candidate.shards.len(), usize::from);
        let mut placed = candidate.colos.iter().flat_map(|colo| colo.shards.iter().flatten());
        if let Some(shard) = placed.find(|shard| shard.index() >= count) {
            return Err(Error::new(
                sqlstate::CONFIG_FILE_ERROR,
                format!("a colo lies on shard {shard}, so --shards cannot be {count}"),
            ));
        }
        let mut topology =
            setup::preview(&DatabaseConfig { shards: vec![url.clone(); count], ..candidate.clone() }, server)?;
        topology.shards = Shard::unclaimed(&[url], server)?;
        let mut catalog = load_catalog::load(&topology, None).await?;
        catalog.assume_keys_enforced(&topology.rules);

        let session = topology.home()?.session().await?;
        session.batch_execute(SETTINGS).await?;
        if let Some(path) = &args.search_path {
            let sql = &format!("SELECT pg_catalog.set_config('search_path', $1, false){MARKER}");
            session.query_typed(sql, &[(path, Type::TEXT)]).await?;
        }
        let sql = format!("SELECT pg_catalog.current_schemas(false)::pg_catalog.text[]{MARKER}");
        let row = session.query_typed_one(&sql, &[]).await?;
        Ok(Self { search_path: row.try_get(0)?, session, catalog: Arc::new(catalog), map: topology.map })
    }

    pub fn planning(&self, statement: &Statement, types: Vec<u32>) -> Planning {
        Planning::start(statement, Arc::clone(&self.catalog), self.map.clone(), self.search_path.clone(), types)
    }

    pub fn context(&self) -> Context<'_> {
        Context { catalog: &self.catalog, map: &self.map, search_path: &self.search_path, parameter_types: &[] }
    }
}
