//! The command line. A command that fails says why on standard error, and exits with a status other than zero.

mod advise;
mod check;
mod demo;
mod explain;
mod figures;
mod import_pgdog;
mod locate;
mod logs;
mod rebalance;
mod reshard;
mod restore_point;
mod status;
mod suggest;
mod target;
mod verify;

use std::panic::resume_unwind;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use self::target::ConfigFile;
use shardwire_base::error::{Error, Result};
use shardwire_sql::STACK_BYTES;

/// Prints a line of a command's result. A reader that has gone away, as `head` does, is no reason to panic.
macro_rules! say {
    ($($argument:tt)*) => {{
        use std::io::Write as _;
        writeln!(std::io::stdout(), $($argument)*).ok();
    }};
}
pub(crate) use say;

#[derive(Parser)]
#[command(name = "shardwire", version, about)]
enum CliCommand {
    /// Run the router
    Serve(ConfigFile),
    /// Start scratch Postgres shards and a router, with the workflow example loaded
    Demo(demo::DemoArgs),
    /// Check the config and the shards, changing nothing
    Check(check::CheckArgs),
    /// Show a statement's plan, and why it takes those shards
    Explain(explain::ExplainArgs),
    /// Show the partition and the shard of a key
    Locate(locate::LocateArgs),
    /// Prove that every row is on its key's shard, and that schemas and reference tables agree
    Verify(verify::VerifyArgs),
    /// Show each shard's health, partitions, size and skew
    Status(status::StatusArgs),
    /// Report what sharding would do to an unsharded database's workload, changing nothing
    Advise(advise::AdviseArgs),
    /// Convert PgDog's pgdog.toml and users.toml, and list what cannot be carried over
    ImportPgdog(import_pgdog::ImportPgdogArgs),
    /// Add a shard, drain one, or even out their sizes, by moving only the partitions that must move
    Rebalance(rebalance::RebalanceArgs),
    /// Move one key to another shard, or to a new one
    Move(rebalance::MoveArgs),
    /// Move all shards, or one, to new databases while the application runs
    Reshard(reshard::ReshardArgs),
    /// Make a named point in every shard's WAL, to which all of them can be restored
    RestorePoint(restore_point::RestorePointArgs),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

/// Runs the `shardwire` command with the process's arguments.
pub fn main() -> ExitCode {
    let command = CliCommand::parse();
    // Commands plan statements too, and the main thread's stack is only as large as `ulimit -s` says.
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(|| command.run());
    let outcome =
        thread.map_err(no_threads).and_then(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)));
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

impl CliCommand {
    fn run(self) -> Result<()> {
        match self {
            Self::Serve(file) => {
                let config = file.load()?;
                logs::for_router(&config.server);
                crate::server::serve(&file.config, config)
            }
            Self::Demo(args) => to_end(demo::run(args)),
            Self::Check(args) => to_end(check::run(args)),
            Self::Explain(args) => to_end(explain::run(args)),
            Self::Locate(args) => to_end(locate::run(args)),
            Self::Verify(args) => to_end(verify::run(args)),
            Self::Status(args) => to_end(status::run(args)),
            Self::Advise(args) => to_end(advise::run(args)),
            Self::ImportPgdog(args) => to_end(import_pgdog::run(args)),
            Self::Rebalance(args) => to_end(rebalance::rebalance(args)),
            Self::Move(args) => to_end(rebalance::move_key(args)),
            Self::Reshard(args) => to_end(reshard::run(args)),
            Self::RestorePoint(args) => to_end(restore_point::run(args)),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "shardwire", &mut script);
                say!("{}", String::from_utf8_lossy(&script).trim_end());
                Ok(())
            }
        }
    }
}

fn to_end(command: impl Future<Output = Result<()>>) -> Result<()> {
    logs::for_command();
    shardwire_cluster::control::identify_as_command();
    let runtime = tokio::runtime::Builder::new_multi_thread().thread_stack_size(STACK_BYTES).enable_all().build();
    runtime.map_err(no_threads)?.block_on(command)
}

fn no_threads(error: std::io::Error) -> Error {
    Error::internal(format!("cannot start threads: {error}"))
}
