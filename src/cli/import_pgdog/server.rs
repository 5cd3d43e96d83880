//! PgDog's `[general]` to `[server]`. The router listens where PgDog did, even if that was by default.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::Path;

use toml::{Table, Value};

use super::section::{Notes, Section, invalid};
use shardwire_base::error::Result;

/// PgDog's name, ours, and the least value that means the same in both.
const TIMEOUTS: [(&str, &str, u64); 5] = [
    ("checkout_timeout", "pool_timeout_ms", 1),
    ("connect_timeout", "connect_timeout_ms", 1),
    ("client_login_timeout", "login_timeout_ms", 1),
    ("client_idle_in_transaction_timeout", "idle_in_transaction_timeout_ms", 1),
    ("shutdown_timeout", "drain_timeout_ms", 0),
];

pub fn convert(general: &mut Section, folder: &Path, notes: &mut Notes) -> Result<Table> {
    let mut server = Table::new();
    let mut set = |key: &str, value: Option<Value>| server.extend(value.map(|value| (key.to_owned(), value)));

    let host: IpAddr = match general.text("host")?.as_deref() {
        None => Ipv4Addr::UNSPECIFIED.into(),
        Some("localhost") => Ipv4Addr::LOCALHOST.into(),
        Some(text) => text.parse().map_err(|_| invalid(format!("{general}: `host` must be an IP address")))?,
    };
    let address = |port: u16| Value::from(SocketAddr::new(host, port).to_string());
    set("listen", Some(address(general.number("port")?.unwrap_or(6432))));
    set("metrics_listen", general.number("openmetrics_port")?.map(address));
    // With no workers, PgDog runs on its main thread.
    set("threads", general.number("workers")?.map(|workers: u32| workers.max(1).into()));
    set("tls_cert", general.path("tls_certificate", folder)?.map(Value::from));
    set("tls_key", general.path("tls_private_key", folder)?.map(Value::from));
    set("tls_required", general.flag("tls_client_required")?.then_some(true.into()));
    for (theirs, ours, least) in TIMEOUTS {
        let Some(millis) = general.number::<u64>(theirs)? else { continue };
        match i32::try_from(millis) {
            Ok(fitting) if millis >= least => set(ours, Some(fitting.into())),
            _ => notes.dropped(format!("{general}: {theirs}"), format!("`{ours}` cannot be {millis}")),
        }
    }
    general.accept("pooler_mode", &["transaction"]);
    general.accept("auth_type", &["scram"]);
    general.accept("passthrough_auth", &["disabled"]);
    general.accept("two_phase_commit", &["true"]);
    general.accept("two_phase_commit_auto", &["true"]);
    general.accept("prepared_statements", &["extended", "extended_anonymous", "full"]);
    Ok(server)
}
