//! `statement_timeout`, `idle_in_transaction_session_timeout` and `idle_session_timeout`, measured for the client as a
//! whole. A shard knows neither of the waits before it gets a statement, nor of the work on other shards.

use std::task::Context;
use std::time::Duration;

use super::{Phase, Session};
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;

/// If a statement is relayed within this time, the shard's own timer is exact enough.
const NEGLIGIBLE: Duration = Duration::from_millis(10);

impl Session {
    /// Starts timing a statement. One that is queued behind others in a pipeline has not begun yet.
    #[inline]
    pub(super) fn start_statement_timer(&mut self) {
        let limit = self.txn.settings().timeouts.statement;
        if limit.is_some() && !self.is_owed_replies() {
            self.socket.statement_timer.start(limit);
        }
    }

    /// If the timer went off, this waits for its cancel to arrive, so that it cannot hit a later statement.
    #[inline]
    pub(super) async fn stop_statement_timer(&mut self) {
        // A procedure's `COMMIT` does not end its `CALL`.
        if !self.routines.state.is_running() && self.socket.statement_timer.stop() {
            Box::pin(self.txn.forget_cancel()).await;
        }
    }

    /// Leaves a relayed statement to its shard's timer, unless it has already used some of its time.
    #[inline]
    pub(super) async fn hand_over_statement_timer(&mut self) {
        if self.socket.statement_timer.elapsed().is_some_and(|elapsed| elapsed < NEGLIGIBLE) {
            self.stop_statement_timer().await;
        }
    }

    /// Keeps the shards that a statement does not use from taking the client for idle.
    #[inline]
    pub(super) async fn suspend_idle_timers(&mut self) -> Result<()> {
        if self.txn.settings().timeouts.idle_in_transaction.is_some() {
            for participant in self.txn.participants_mut() {
                Box::pin(participant.suspend_idle_timer()).await?;
            }
        }
        Ok(())
    }

    #[inline]
    pub(super) fn start_idle_timer(&mut self) {
        let timeouts = &self.txn.settings().timeouts;
        if self.batch.phase == Phase::Ready {
            self.idle_timer.start(if self.is_idle() { timeouts.idle_session } else { timeouts.idle_in_transaction });
        }
    }

    #[inline]
    pub(super) fn check_idle_timer(&mut self, cx: &mut Context<'_>) -> Result<()> {
        if !self.idle_timer.poll_expired(cx) {
            return Ok(());
        }
        let (code, kind) = match self.is_idle() {
            true => (sqlstate::IDLE_SESSION_TIMEOUT, "idle-session"),
            false => (sqlstate::IDLE_IN_TRANSACTION_SESSION_TIMEOUT, "idle-in-transaction"),
        };
        Err(Error::new(code, format!("terminating connection due to {kind} timeout")).with_severity("FATAL"))
    }
}
