//! A *hold* stops transactions on every router, through two advisory locks on the home shard.
//!
//! A router shares `AdvisoryLock::Running` while it admits transactions. When it sees `AdvisoryLock::Hold` taken, it
//! stops admitting them, waits for the open ones to end, and releases `Running`. The holder takes both locks. Locks end
//! with their sessions, and idle sessions time out, so neither a dead holder nor a dead router keeps the others
//! waiting.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tokio_postgres::error::SqlState;

use crate::admission::HoldExemption;
use crate::control::ControlSession;
use crate::shard::Shard;
use crate::store::{AdvisoryLock, CHANNEL};
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;

/// The session of a router or a holder times out, and loses its locks, after being idle for this long.
pub const SILENCE_LIMIT: Duration = Duration::from_secs(5);
/// How long one attempt at a hold keeps clients waiting while open transactions end.
const PATIENCE: Duration = Duration::from_millis(500);
const GIVE_UP_AFTER: Duration = Duration::from_secs(15);

/// While this lives, no router has a transaction open. Routers read the map and the catalog again when it ends.
pub struct Hold {
    session: Arc<ControlSession>,
    pub(crate) exemption: Option<HoldExemption>,
}

impl Hold {
    /// Takes the hold. `None` if some transaction stayed open for longer than `patience`; the routers then resume.
    pub async fn take(session: ControlSession, patience: Duration) -> Result<Option<Self>> {
        session.expire_after(SILENCE_LIMIT).await?;
        let ask = format!(
            "SET lock_timeout = {}; SELECT pg_advisory_lock({}); NOTIFY {CHANNEL}",
            patience.as_millis().max(1),
            AdvisoryLock::Hold
        );
        for sql in [ask, format!("SELECT pg_advisory_lock({}); SET lock_timeout = 0", AdvisoryLock::Running)] {
            match session.batch_execute(&sql).await {
                Err(error) if error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE) => return Ok(None),
                outcome => outcome?,
            }
        }
        Ok(Some(Self { session: session.kept_alive(), exemption: None }))
    }

    /// Has the routers hold new transactions back until the session is dropped, and waits for no open one.
    pub async fn pause(home: &Shard) -> Result<ControlSession> {
        let session = home.session().await?;
        session.expire_after(SILENCE_LIMIT).await?;
        let ask = format!("SET lock_timeout = 100; SELECT pg_advisory_lock({}); NOTIFY {CHANNEL}", AdvisoryLock::Hold);
        session.batch_execute(&ask).await?;
        Ok(session)
    }

    /// Retries until `GIVE_UP_AFTER`, and lets clients run between attempts.
    pub async fn take_patiently(home: &Shard) -> Result<Self> {
        let deadline = Instant::now() + GIVE_UP_AFTER;
        while Instant::now() < deadline {
            if let Some(hold) = Self::take(home.session().await?, PATIENCE).await? {
                return Ok(hold);
            }
            sleep(PATIENCE).await;
        }
        let message = "this changes how a table is routed, and other transactions stayed open for too long";
        Err(Error::new(sqlstate::LOCK_NOT_AVAILABLE, message).with_hint("End the long transactions, and try again."))
    }

    /// The session that holds the locks. If a statement succeeds on it, the hold was still in force.
    pub fn session(&self) -> &ControlSession {
        &self.session
    }
}
