//! The pool of connections for the router's own queries.

use std::sync::Weak;

use deadpool_postgres::{Connect, Manager, ManagerConfig, Pool};
use futures_util::future::BoxFuture;
use tokio::task::JoinHandle;
use tokio_postgres::Client;

use super::Shard;

const POOL_SIZE: usize = 12;

pub(super) fn new(shard: Weak<Shard>) -> Pool {
    let manager = Manager::from_connect(tokio_postgres::Config::new(), Connector(shard), ManagerConfig::default());
    Pool::builder(manager).max_size(POOL_SIZE).build().expect("only timeouts can make a pool invalid")
}

struct Connector(Weak<Shard>);

impl Connect for Connector {
    fn connect(
        &self,
        _: &tokio_postgres::Config,
    ) -> BoxFuture<'_, Result<(Client, JoinHandle<()>), tokio_postgres::Error>> {
        Box::pin(async {
            // This error type cannot carry a cause of ours, so the shard keeps it for `Shard::control` to report.
            let shard = self.0.upgrade().ok_or_else(tokio_postgres::Error::__private_api_timeout)?;
            let session = shard.session().await.map_err(|_| tokio_postgres::Error::__private_api_timeout())?;
            Ok(session.into_parts())
        })
    }
}
