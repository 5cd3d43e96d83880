//! The `shardwire` program: its commands, the listening server, the admin console and metrics.
//!
//! The work on statements is in the crates under `crates/`. `docs/architecture.md` follows a statement through them.

mod admin;
mod cli;
mod ports;
mod router;
mod server;

pub use cli::main;
