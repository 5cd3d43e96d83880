//! Runs the router's catalog queries on a client's connection, but not under the client's planner settings.
//!
//! After `SET enable_nestloop = off`, for example, their estimated cost is so high that Postgres spends seconds on JIT.

use super::{Answer, Connection, Request};
use shardwire_base::error::Result;
use shardwire_base::wire::Parameter;

/// Changes each setting that differs until the transaction ends, and returns the old values as JSON.
const ENTER: &str = "SELECT pg_catalog.json_object_agg(name, old) FROM (
      SELECT name, wanted, pg_catalog.current_setting(name) AS old
      FROM (VALUES ('jit', 'off'), ('enable_nestloop', 'on'), ('enable_hashjoin', 'on'), ('enable_mergejoin', 'on'),
                   ('enable_seqscan', 'on'), ('enable_indexscan', 'on'), ('enable_bitmapscan', 'on'),
                   ('enable_sort', 'on'), ('enable_hashagg', 'on'), ('enable_material', 'on'),
                   ('join_collapse_limit', '8'), ('from_collapse_limit', '8'), ('geqo_threshold', '12'),
                   ('max_parallel_workers_per_gather', '0')) AS settings (name, wanted)
      OFFSET 0
    ) AS saved WHERE CASE WHEN old <> wanted THEN pg_catalog.set_config(name, wanted, true) IS NOT NULL END";
const LEAVE: &str = "SELECT pg_catalog.set_config(key, value, true) FROM pg_catalog.json_each_text($1)";

impl Connection {
    /// Runs `request` under fixed planner settings, and restores the client's. After an error, the rollback restores
    /// them.
    pub async fn read_catalog(&mut self, request: &Request<'_>) -> Result<Answer> {
        self.send(&Request::new(ENTER));
        self.send(request);
        let (saved, answer) = (self.answer().await?, self.answer().await?);
        if let Some(saved) = saved.value() {
            self.send(&Request { parameters: &[Parameter::text(saved)], ..Request::new(LEAVE) });
            self.answer().await?;
        }
        Ok(answer)
    }
}
