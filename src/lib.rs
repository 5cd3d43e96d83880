//! A sharding router that speaks the Postgres wire protocol.
//!
//! The product is the `shardwire` binary; `docs/architecture.md` follows a statement through these modules.

mod admin;
#[cfg(feature = "benchmarks")]
pub mod benchmarks;
mod catalog;
mod cli;
mod client;
mod config;
mod error;
mod exec;
#[cfg(fuzzing)]
pub mod fuzzing;
mod meter;
mod placement;
mod plan;
mod reshard;
mod server;
mod shard;
mod sql;
mod txn;
mod wire;
mod workers;

pub use cli::main;
