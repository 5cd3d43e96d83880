//! `pg_cancel_backend` and `pg_terminate_backend`. Their stand-ins only note each call in a setting on the shard, and the
//! router sends the signals after the statement. A client could write that setting itself, so the router goes by its own
//! list of the processes that the client may signal.

use std::time::Duration;

use foldhash::HashMap;
use serde_json::{Map, Value, json};
use tokio::time::{Instant, sleep};

use super::Session;
use crate::activity::Signal;
use crate::activity::listing::{Listing, Process, Rights};
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;

const TAKE_NOTES: &str = "SELECT notes, pg_catalog.set_config('shardwire.signals', '', true) \
    FROM pg_catalog.current_setting('shardwire.signals', true) notes WHERE notes <> ''";
const POLL: Duration = Duration::from_millis(20);

/// By their IDs, the processes that the client may signal.
pub(super) type SignalTargets = HashMap<i32, Process>;

impl Session {
    /// Returns what the stand-ins answer for each process ID.
    pub(super) fn expect_signals(&mut self, listing: &Listing, rights: &HashMap<String, Rights>) -> Value {
        let (own, mut targets, mut answers) = (self.socket.client_handle().pid, SignalTargets::default(), Map::new());
        for (pid, process, role) in listing.processes() {
            let answer = match rights.get(role).map_or("denied", |rights| rights.signal.as_str()) {
                _ if answers.contains_key(&pid.to_string()) => "ambiguous",
                "allowed" if pid == own => "own",
                right => right,
            };
            _ = if matches!(answer, "allowed" | "own") { targets.insert(pid, process) } else { targets.remove(&pid) };
            answers.insert(pid.to_string(), json!(answer));
        }
        // The notes last only as long as the transaction.
        self.txn.begin_implicit();
        self.batch.signal_targets = Some(Box::new(targets));
        answers.into()
    }

    /// Sends the signals that have been noted since the last call.
    pub(super) async fn send_signals(&mut self) -> Result<()> {
        let mut notes = String::new();
        for shard in self.txn.held().iter() {
            notes.extend(self.ask_shard(shard, TAKE_NOTES).await?);
        }
        let mut ends_itself = false;
        for note in notes.split_terminator(',') {
            let Some((signal, pid, timeout)) = read_note(note) else { continue };
            let Some(&process) = self.batch.signal_targets.as_ref().and_then(|all| all.get(&pid)) else { continue };
            if pid == self.socket.client_handle().pid {
                ends_itself |= signal == Signal::Terminate;
            } else {
                self.send_signal(process, pid, signal, timeout).await?;
            }
        }
        if ends_itself {
            let message = "terminating connection due to administrator command";
            return Err(Error::new(sqlstate::ADMIN_SHUTDOWN, message).with_severity("FATAL"));
        }
        Ok(())
    }

    /// With a timeout, it also waits for the process to end.
    async fn send_signal(&mut self, process: Process, pid: i32, signal: Signal, timeout: Duration) -> Result<()> {
        let router = match process {
            Process::Client(router) => router,
            Process::Backend(shard, pid) => {
                let call = match signal {
                    Signal::Cancel => format!("pg_cancel_backend({pid})"),
                    Signal::Terminate => format!("pg_terminate_backend({pid}, {})", timeout.as_millis()),
                };
                return self.ask_shard(shard, &format!("SELECT pg_catalog.{call}")).await.map(drop);
            }
        };
        let (activity, database, started) = (&self.service.activity, self.txn.database(), Instant::now());
        let sending = async {
            while activity.signal(database, router, signal, pid).await? && !timeout.is_zero() {
                if started.elapsed() >= timeout {
                    return Ok(false);
                }
                sleep(POLL).await;
            }
            Ok::<_, Error>(true)
        };
        if !self.socket.unless_gone(self.txn.cancel_handle().unless_cancelled(sending)).await?? {
            let message =
                format!("backend with PID {pid} did not terminate within {} milliseconds", timeout.as_millis());
            self.socket.warn(Error::new(sqlstate::WARNING, message), self.txn.settings());
        }
        Ok(())
    }
}

fn read_note(note: &str) -> Option<(Signal, i32, Duration)> {
    let mut words = note.split(' ');
    let signal = if words.next()? == "cancel" { Signal::Cancel } else { Signal::Terminate };
    Some((signal, words.next()?.parse().ok()?, Duration::from_millis(words.next()?.parse().ok()?)))
}
