//! How long a router and a shard wait for each other, so that one which hangs does not hold up the rest.

use std::time::Duration;

use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;

/// How long a shard lets a silent router keep others waiting before it ends that router's connection.
pub const SILENCE_LIMIT: Duration = Duration::from_secs(10);

/// How long the router waits for one step of its own work on a shard.
const STEP_LIMIT: Duration = Duration::from_secs(3);

pub async fn in_time<T>(step: impl Future<Output = Result<T>>) -> Result<T> {
    let late = |_| Err(Error::new(sqlstate::CONNECTION_FAILURE, "a shard did not answer in time"));
    tokio::time::timeout(STEP_LIMIT, step).await.unwrap_or_else(late)
}
