//! `shardwire demo`: scratch shards, a router, the DBOS preset and the workflow example. Nothing is left behind, however it ends.

mod scratch;

use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;
use std::{fs, io};

use tokio::net::TcpStream;
use tokio::process::{Child, Command};
use tokio::signal::unix::{SignalKind, signal};

use self::scratch::{Cleanup, ScratchServer};
use super::say;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;

/// Leaves room for more routers and databases on the same servers.
const SERVER_SETTINGS: [&str; 1] = ["max_connections = 300"];
const EXAMPLE: [&str; 2] =
    [include_str!("../../examples/workflow/schema.sql"), include_str!("../../examples/workflow/sample.sql")];

const STATEMENTS_TO_TRY: &str = "  \
  -- One key, so one shard.
  SELECT workflow_id, name, state FROM flow.status WHERE shard_key = 'tenant-3' LIMIT 5;
  -- Every shard, merged in order.
  SELECT shard_key, workflow_id, created_at FROM flow.status ORDER BY created_at DESC LIMIT 5;
  -- Joined and counted on the shards, then added up.
  SELECT name, count(*) FROM flow.status JOIN flow.steps USING (shard_key, workflow_id) GROUP BY name;
  -- The router's plan.
  EXPLAIN SELECT state, count(*) FROM flow.status GROUP BY state;";

#[derive(clap::Args)]
pub struct DemoArgs {
    /// How many Postgres servers to start
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..=32))]
    shards: u8,
    /// The router's port on 127.0.0.1
    #[arg(long, default_value_t = 6432, value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
}

pub async fn run(args: DemoArgs) -> Result<()> {
    let mut interrupt = signal(SignalKind::interrupt()).map_err(failed)?;
    let mut terminate = signal(SignalKind::terminate()).map_err(failed)?;
    tokio::select! {
        biased;
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
        result = serve(&args) => return result,
    }
    say!("\nStopped, and deleted the scratch servers.");
    Ok(())
}

/// Returns only if something fails. Dropping it stops and deletes everything.
async fn serve(args: &DemoArgs) -> Result<()> {
    let address = (Ipv4Addr::LOCALHOST, args.port);
    TcpListener::bind(address).map_err(|error| {
        failed(format!("cannot listen on port {}: {error}", args.port)).with_hint("Choose another with --port.")
    })?;
    let (template, mut shards) = (ScratchServer::template().map_err(failed)?, Vec::new());
    for shard in 0..args.shards {
        let server = template.copy(&SERVER_SETTINGS).map_err(failed)?;
        server.start().map_err(failed)?;
        say!("Shard {shard}: {}", server.url("postgres"));
        shards.push(server);
    }
    let config = shards[0].folder().join("shardwire.toml");
    fs::write(&config, config_text(args.port, &shards)).map_err(failed)?;
    let (mut router, _cleanup) = start_router(&config).map_err(failed)?;
    let url = format!("postgres://postgres:demo@127.0.0.1:{}/demo", args.port);
    let welcome = async {
        while TcpStream::connect(address).await.is_err() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        load_example(&url).await?;
        say!("Config:  {}\n\nThe router is ready:\n\n  psql {url}\n", config.display());
        say!("{STATEMENTS_TO_TRY}\n\nThat URL is also a system database for DBOS, sharded by workflow ID:\n");
        say!("  pip install dbos && python examples/dbos/orders.py {}", url.replacen("postgres", "postgresql", 1));
        let program = std::env::current_exe().map_err(failed)?;
        say!("  {} status --config {}", program.display(), config.display());
        say!("\nCtrl-C stops it and deletes the data.");
        std::future::pending().await
    };
    tokio::select! {
        status = router.wait() => Err(failed(format!("the router stopped ({})", status.map_err(failed)?))),
        result = welcome => result,
    }
}

fn config_text(port: u16, shards: &[ScratchServer]) -> String {
    let urls: Vec<_> = shards.iter().map(|server| server.url("postgres")).collect();
    format!(
        r#"[server]
listen = "127.0.0.1:{port}"
log_level = "warn"

[[users]]
name = "postgres"
password = "demo"
admin = true

[[databases]]
name = "demo"
shards = {urls:?}
preset = "dbos"

[[sharded_tables]]
database = "demo"
column = "shard_key"
"#
    )
}

fn start_router(config: &Path) -> io::Result<(Child, Cleanup)> {
    let mut command = Command::new(std::env::current_exe()?);
    // In a process group of its own, it does not see the Ctrl-C that is meant for the demo.
    let router = command.args(["serve", "--config"]).arg(config).stdin(Stdio::null()).process_group(0).spawn()?;
    let cleanup = Cleanup::kill(router.id().ok_or(io::ErrorKind::NotFound)?)?;
    Ok((router, cleanup))
}

async fn load_example(url: &str) -> Result<()> {
    let (client, connection) = tokio_postgres::connect(url, tokio_postgres::NoTls).await?;
    tokio::spawn(connection);
    for script in EXAMPLE {
        client.batch_execute(script).await?;
    }
    Ok(())
}

fn failed(cause: impl ToString) -> Error {
    Error::new(sqlstate::SYSTEM_ERROR, cause.to_string())
}
