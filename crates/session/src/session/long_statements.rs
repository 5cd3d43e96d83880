//! A statement takes some hundred bytes for each token until it has run, so the long ones of all clients take turns.

use std::sync::Arc;

use tokio::time::timeout;

use super::Session;
use crate::service::LONG_STATEMENT_TOKENS_AT_ONCE;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_sql::lexer::Lexed;

/// A shorter statement never waits. A text has at most as many tokens as bytes.
pub(super) const LONG_TOKENS: usize = 50_000;

impl Session {
    /// The tokens are dropped before the wait, and read again after it.
    pub(super) async fn wait_for_turn_of(&mut self, sql: &str) -> Result<()> {
        let tokens = Lexed::new(sql).map_or(0, |lexed| lexed.statements().map(|one| one.tokens.len()).sum());
        if tokens < LONG_TOKENS { Ok(()) } else { self.wait_for_turn(tokens).await }
    }

    /// The turn lasts until the client is next told that the router is ready, or is waited for.
    pub(super) async fn wait_for_turn(&mut self, tokens: usize) -> Result<()> {
        let tokens = tokens.min(LONG_STATEMENT_TOKENS_AT_ONCE);
        if self.turn.as_ref().is_some_and(|turn| turn.num_permits() >= tokens) {
            return Ok(());
        }
        self.turn = None;
        let (room, limit) =
            (Arc::clone(&self.service.common.long_statements), self.txn.database().server().pool_timeout);
        let wait = self.txn.cancel_handle().unless_cancelled(timeout(limit, room.acquire_many_owned(tokens as u32)));
        let Ok(Ok(turn)) = self.socket.unless_gone(wait).await? else {
            let message = format!("other clients' very long statements ran for over {} ms", limit.as_millis());
            return Err(Error::new(sqlstate::OUT_OF_MEMORY, message)
                .with_hint("Try again, or send long lists as array parameters."));
        };
        self.turn = Some(turn);
        Ok(())
    }
}
