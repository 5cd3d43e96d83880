//! The listening process.

mod accept;
mod drain;
mod lifecycle;

use std::path::Path;

use shardwire_base::error::{Error, Result};
use shardwire_cluster::config::Config;

/// Runs the router until it is told to stop.
pub fn serve(config_path: &Path, config: Config) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(config.server.threads)
        .thread_stack_size(shardwire_sql::STACK_BYTES)
        .enable_all()
        .build();
    runtime
        .map_err(|error| Error::internal(format!("could not start threads: {error}")))?
        .block_on(lifecycle::run(config_path, config))
}
