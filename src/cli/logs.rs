//! Where logs go: standard error, so that a command's result can be piped.

use std::io::{IsTerminal, stderr};

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use shardwire_cluster::config::{LogFormat, ServerConfig};

/// Libraries log statements and their parameters at lower levels, and those may hold secrets.
fn filter(level: Level) -> Targets {
    Targets::new().with_default(Level::ERROR).with_target(env!("CARGO_CRATE_NAME"), level)
}

pub fn for_router(server: &ServerConfig) {
    let logs = tracing_subscriber::registry().with(filter(server.log_level));
    let lines = tracing_subscriber::fmt::layer().with_writer(stderr).with_target(false);
    match server.log_format {
        LogFormat::Text => logs.with(lines.with_ansi(stderr().is_terminal())).init(),
        LogFormat::Json => logs.with(lines.json().flatten_event(true)).init(),
    }
}

pub fn for_command() {
    let lines = tracing_subscriber::fmt::layer().with_writer(stderr).with_target(false).without_time();
    tracing_subscriber::registry().with(filter(Level::WARN)).with(lines.with_ansi(stderr().is_terminal())).init();
}
