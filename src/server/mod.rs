//! The listening process.

mod accept;
mod router;
mod sweep;

use std::path::Path;

use self::router::Router;
use crate::config::Config;
use crate::error::{Error, Result};

/// Runs the router until it is told to stop.
pub fn serve(_config_path: &Path, config: Config) -> Result<()> {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(config.server.threads).enable_all().build();
    runtime.map_err(|error| Error::internal(format!("could not start threads: {error}")))?.block_on(async {
        let router = Router::start(config).await?;
        let listener = accept::listen(router.config().server.listen)?;
        tokio::spawn(sweep::run(router.clone()));
        accept::run(listener, router).await;
        Ok(())
    })
}
