//! Repairs what an abandoned cutover left half done on the shards that stay in service.

use crate::load_catalog;
use crate::store::AdvisoryLock;
use crate::topology::Topology;
use shardwire_base::error::Result;

/// Configures the sequences for this topology again, if a cutover had begun to change them for the next one. Every
/// router does this before it admits transactions, so nobody calls `nextval` meanwhile.
pub async fn repair_sequences(topology: &Topology) -> Result<()> {
    let is_needed = "SELECT FROM shardwire.reshard WHERE sequences_unsettled";
    if topology.home()?.control().await?.query_typed_opt(is_needed, &[]).await?.is_none() {
        return Ok(());
    }
    let home = topology.home()?.session().await?;
    home.batch_execute(&format!("SELECT pg_advisory_lock({})", AdvisoryLock::Setup)).await?;
    if home.query_typed_opt(is_needed, &[]).await?.is_some() {
        let catalog = load_catalog::load(topology, None).await?;
        load_catalog::carry_sequences(topology, topology, &catalog).await?;
        let done = "UPDATE shardwire.reshard SET sequences_unsettled = false;
                    INSERT INTO shardwire.schema_changes DEFAULT VALUES";
        home.batch_execute(done).await?;
    }
    Ok(())
}
