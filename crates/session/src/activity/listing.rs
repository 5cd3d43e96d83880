//! Joins the routers' clients with the shards' processes. A client stands for all the connections that it holds, and the
//! routers' other connections are left out.

use std::time::{SystemTime, UNIX_EPOCH};

use foldhash::{HashMap, HashSet};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::routers::RouterId;
use super::{BackendId, ClientReport, Report};
use crate::client_handle::FIRST_PID;
use shardwire_base::placement::ShardId;

/// Servers may give the same ID to different processes, so this is added once for each position of the shard.
const PIDS_PER_SHARD: i32 = 10_000_000;
/// What any role may see of a process.
const PUBLIC_COLUMNS: [&str; 8] =
    ["datid", "datname", "pid", "usesysid", "usename", "application_name", "backend_xid", "backend_xmin"];

pub(crate) type Row = Map<String, Value>;

pub(crate) struct Listing {
    pub reports: Vec<Report>,
    /// The shards' rows of `pg_stat_activity`, each with its `blockers`.
    pub backends: Vec<(BackendId, Row)>,
}

/// What the client may do with the processes of one role, as `shardwire.rights_over` gives it.
#[derive(Deserialize)]
pub(crate) struct Rights {
    oid: Option<u32>,
    sees: bool,
    pub signal: String,
}

#[derive(Clone, Copy)]
pub(crate) enum Process {
    Client(RouterId),
    Backend(ShardId, i32),
}

/// The ID under which a shard's process is listed.
fn listed_pid((shard, pid): BackendId) -> Option<i32> {
    i32::from(shard).checked_mul(PIDS_PER_SHARD)?.checked_add(pid).filter(|&pid| pid < FIRST_PID)
}

fn text<'a>(row: &'a Row, column: &str) -> &'a str {
    row.get(column).and_then(Value::as_str).unwrap_or_default()
}

/// As a Julian day and a time, which Postgres reads under any `DateStyle`.
fn timestamp(time: SystemTime) -> String {
    const EPOCH_DAY: u64 = 2_440_588;
    let since = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    let (day, second) = (EPOCH_DAY + since.as_secs() / 86_400, since.as_secs() % 86_400);
    format!("J{day} {:02}:{:02}:{:02}.{:06}+00", second / 3600, second / 60 % 60, second % 60, since.subsec_micros())
}

impl Listing {
    fn clients(&self) -> impl Iterator<Item = (RouterId, &ClientReport)> {
        self.reports.iter().flat_map(|report| report.clients.iter().map(|client| (report.router, client)))
    }

    /// The processes that are not a router's connections.
    fn others(&self) -> impl Iterator<Item = &(BackendId, Row)> {
        let pooled = self.reports.iter().flat_map(|report| &report.pooled);
        let own: HashSet<_> = pooled.chain(self.clients().flat_map(|(_, client)| &client.backends)).collect();
        let is_control = |row: &Row| text(row, "application_name").starts_with("shardwire ");
        self.backends.iter().filter(move |(id, row)| !own.contains(id) && !is_control(row))
    }

    fn holders(&self) -> HashMap<BackendId, i32> {
        self.clients().flat_map(|(_, client)| client.backends.iter().map(|&id| (id, client.pid))).collect()
    }

    /// Each process that can be signalled, with its ID and its role.
    pub fn processes(&self) -> impl Iterator<Item = (i32, Process, &str)> {
        let clients =
            self.clients().map(|(router, client)| (client.pid, Process::Client(router), client.role.as_str()));
        let in_database = self.others().filter(|(_, row)| !text(row, "datname").is_empty());
        clients.chain(in_database.filter_map(|&(id, ref row)| {
            Some((listed_pid(id)?, Process::Backend(ShardId(id.0), id.1), text(row, "usename")))
        }))
    }

    /// By the ID of each process on the home shard that a client holds, that client's.
    pub fn holders_at_home(&self, own: i32) -> Value {
        let at_home = self.holders().into_iter().filter(|&((shard, _), _)| ShardId(shard) == ShardId::HOME);
        at_home.map(|((_, pid), client)| (pid.to_string(), client)).chain([("own".to_owned(), own)]).collect()
    }

    /// By the ID of each process that waits for a lock, those that it waits for.
    pub fn blockers(&self) -> Value {
        let (holders, mut all) = (self.holders(), HashMap::<i32, Vec<i32>>::default());
        let pid_of = |id: BackendId| holders.get(&id).copied().or_else(|| listed_pid(id));
        for &(id, ref row) in &self.backends {
            let blockers = row.get("blockers").and_then(Value::as_array).into_iter().flatten();
            // A prepared transaction has no process, and is listed as 0.
            let listed = |pid: i32| if pid == 0 { Some(0) } else { pid_of((id.0, pid)) };
            for blocker in blockers.filter_map(|pid| listed(i32::try_from(pid.as_i64()?).ok()?)) {
                pid_of(id).into_iter().for_each(|waiter| all.entry(waiter).or_default().push(blocker));
            }
        }
        all.into_iter().map(|(waiter, blockers)| (waiter.to_string(), blockers)).collect()
    }

    /// The rows of `pg_stat_activity`, as the client with the ID `own` may see them.
    pub fn rows(&self, database: &str, own: i32, rights: &HashMap<String, Rights>) -> Value {
        let by_id: HashMap<_, _> = self.backends.iter().map(|(id, row)| (*id, row)).collect();
        let datid = self.backends.iter().find_map(|(_, row)| row.get("datid").filter(|oid| !oid.is_null()));
        let clients = self.clients().map(|(_, client)| {
            // The connection that asked the shard was busy with that question.
            let held = client.backends.iter().filter(|_| client.pid != own).filter_map(|id| by_id.get(id).copied());
            let mut row = client.row(held);
            row.extend([("datid".into(), json!(datid)), ("datname".into(), json!(client.database))]);
            if client.pid != own && !rights.get(&client.role).is_some_and(|rights| rights.sees) {
                row.retain(|column, _| PUBLIC_COLUMNS.contains(&column.as_str()));
                row.insert("query".into(), json!("<insufficient privilege>"));
            }
            row
        });
        // Each shard has already hidden what the role may not see of these.
        let others = self.others().map(|&((shard, pid), ref found)| {
            let leader = found.get("leader_pid").and_then(Value::as_i64).and_then(|pid| i32::try_from(pid).ok());
            let leader = leader.and_then(|pid| self.holders().get(&(shard, pid)).copied().or(listed_pid((shard, pid))));
            let mut row = found.clone();
            row.extend([("pid".into(), json!(listed_pid((shard, pid)))), ("leader_pid".into(), json!(leader))]);
            if !text(found, "datname").is_empty() {
                row.extend([("datid".into(), json!(datid)), ("datname".into(), json!(database))]);
            }
            row
        });
        let with_role_oid = |mut row: Row| {
            if let Some(oid) = rights.get(text(&row, "usename")).and_then(|rights| rights.oid) {
                row.insert("usesysid".into(), json!(oid));
            }
            Value::Object(row)
        };
        clients.chain(others).map(with_role_oid).collect()
    }
}

impl ClientReport {
    /// What it waits for is taken from the busiest of the connections that it holds.
    fn row<'a>(&self, held: impl Iterator<Item = &'a Row> + Clone) -> Row {
        let busiest =
            held.clone().max_by_key(|row| (text(row, "wait_event_type") == "Lock", text(row, "state") == "active"));
        let wait = |column: &str, idle: &str| match busiest.filter(|row| text(row, "state") == "active") {
            _ if self.state != "active" => json!(idle),
            row => json!(row.and_then(|row| row.get(column))),
        };
        let any = |column: &str| held.clone().find_map(|row| row.get(column).filter(|value| !value.is_null()));
        let row = json!({
            "pid": self.pid,
            "usename": self.role,
            "application_name": self.application,
            "client_addr": self.address.ip(),
            "client_port": self.address.port(),
            "backend_start": timestamp(self.connected),
            "xact_start": self.transaction_started.map(timestamp),
            "query_start": self.query_started.map(timestamp),
            "state_change": timestamp(self.state_changed),
            "wait_event_type": wait("wait_event_type", "Client"),
            "wait_event": wait("wait_event", "ClientRead"),
            "state": self.state,
            "backend_xid": any("backend_xid"),
            "backend_xmin": any("backend_xmin"),
            "query": self.query,
            "backend_type": "client backend",
        });
        if let Value::Object(row) = row { row } else { Row::new() }
    }
}
