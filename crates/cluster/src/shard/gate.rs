//! A gate holds up a statement that has started, and so has its snapshot, until the router lets it go on.
//!
//! It is an advisory lock, which the statement waits for in `shardwire.pass_gate`. One session holds all of a shard's
//! gates, since a gate may stay closed for as long as another shard waits for a row.

use std::sync::Arc;

use tokio::sync::Mutex;

use super::Shard;
use crate::control::ControlSession;
use shardwire_base::error::Result;

#[derive(Default)]
pub(super) struct GateSession(Mutex<Option<Arc<ControlSession>>>);

/// Opens when it is dropped.
pub struct Gate {
    session: Arc<ControlSession>,
    /// The statement that opens it.
    unlock: String,
}

impl Shard {
    pub async fn close_gate(&self, key: i64) -> Result<Gate> {
        self.hold_lock(&format!("({key})")).await
    }

    /// Closes a gate that others may close too. It opens when the last of them is done.
    pub async fn close_shared_gate(&self, key: i64) -> Result<Gate> {
        self.hold_lock(&format!("_shared({key})")).await
    }

    async fn hold_lock(&self, call: &str) -> Result<Gate> {
        let session = {
            let mut kept = self.gates.0.lock().await;
            match kept.as_ref().filter(|session| !session.is_closed()) {
                Some(session) => Arc::clone(session),
                None => Arc::clone(kept.insert(Arc::new(self.session().await?))),
            }
        };
        let gate = Gate { session, unlock: format!("SELECT pg_advisory_unlock{call}") };
        let closed = gate.session.batch_execute(&format!("SELECT pg_advisory_lock{call}")).await;
        closed.map(|()| gate).map_err(|error| self.tag_error(error))
    }
}

impl Drop for Gate {
    fn drop(&mut self) {
        let (session, sql) = (Arc::clone(&self.session), std::mem::take(&mut self.unlock));
        // If this fails, the session is gone and its locks with it.
        tokio::spawn(async move { session.batch_execute(&sql).await });
    }
}
