//! Reads the config file again. Either all of it takes effect or the old one stays, and no client is dropped.

use std::sync::Arc;

use super::{Router, Services};
use shardwire_base::error::{Error, Result};
use shardwire_cluster::config::{Config, ServerConfig};
use shardwire_cluster::database::Database;
use shardwire_cluster::restricted_roles;
use shardwire_session::login::Authenticator;
use shardwire_session::service::Service;

/// What a running process cannot change. `keep_fixed` has the same list.
pub const FIXED: [&str; 7] =
    ["listen", "metrics_listen", "threads", "io_uring", "log_format", "log_level", "plan_cache_bytes"];

/// Returns the settings that differ in the file and have to wait for a restart.
///
/// It runs to its end even if the caller stops waiting.
pub fn reload(router: &Arc<Router>) -> impl Future<Output = Result<Vec<&'static str>>> + use<> {
    let router = Arc::clone(router);
    let task = tokio::spawn(async move {
        let _one_at_a_time = router.reloading.lock().await;
        let outcome = apply(&router).await;
        router.note_reload(outcome.is_ok());
        match &outcome {
            Ok(fixed) if fixed.is_empty() => tracing::info!("reloaded the config"),
            Ok(fixed) => tracing::warn!(?fixed, "reloaded the config, but for settings that need a restart"),
            Err(error) => tracing::error!(error = error.to_string(), "refused the new config; the old one stays"),
        }
        outcome
    });
    async { task.await.map_err(interrupted)? }
}

async fn apply(router: &Router) -> Result<Vec<&'static str>> {
    let (old, path) = (router.config(), router.config_path.clone());
    // Deriving the keys of many users takes long enough to hold up clients.
    let read = tokio::task::spawn_blocking(move || -> Result<_> {
        let config = Config::load(path)?;
        Ok((Authenticator::new(&config)?, config))
    });
    let (authenticator, mut config) = read.await.map_err(interrupted)??;
    let fixed = keep_fixed(&mut config.server, &old.server);

    let mut services = Services::default();
    for database in &config.databases {
        let service = match router.service(&database.name) {
            Some(service) => service,
            None => Service::start(Database::open(database, &config.server).await?, &router.common),
        };
        restricted_roles::check(&config, &database.name, &service.database.topology().shards).await?;
        services.insert(database.name.clone(), service);
    }
    if let Err(error) = reconfigure(router, &config).await {
        if let Err(error) = reconfigure(router, &old).await {
            tracing::error!(error = error.to_string(), "could not put the old config back in every database");
        }
        return Err(error);
    }
    for service in services.values() {
        service.stats.set_slow(config.server.slow_statement);
        let database = service.database.config();
        service.database.topology().shards.iter().for_each(|shard| shard.pools.fit(&database));
    }
    // A removed database is resumed, because the console no longer lists it and nobody could resume it later.
    let removed = router.services().into_iter().filter(|service| !services.contains_key(service.database.name()));
    removed.for_each(|service| service.database.resume());
    router.switch_to(config, authenticator, services);
    Ok(fixed)
}

async fn reconfigure(router: &Router, config: &Config) -> Result<()> {
    for database in &config.databases {
        if let Some(service) = router.service(&database.name) {
            service.database.reconfigure(database, &config.server).await?;
        }
    }
    Ok(())
}

fn keep_fixed(new: &mut ServerConfig, old: &ServerConfig) -> Vec<&'static str> {
    fn keep<T: Copy + PartialEq>(new: &mut T, old: T) -> bool {
        std::mem::replace(new, old) != old
    }
    let differed: [bool; FIXED.len()] = [
        keep(&mut new.listen, old.listen),
        keep(&mut new.metrics_listen, old.metrics_listen),
        keep(&mut new.threads, old.threads),
        keep(&mut new.io_uring, old.io_uring),
        keep(&mut new.log_format, old.log_format),
        keep(&mut new.log_level, old.log_level),
        keep(&mut new.plan_cache_bytes, old.plan_cache_bytes),
    ];
    FIXED.into_iter().zip(differed).filter_map(|(name, differed)| differed.then_some(name)).collect()
}

fn interrupted(error: tokio::task::JoinError) -> Error {
    Error::internal(format!("the reload was interrupted: {error}"))
}
