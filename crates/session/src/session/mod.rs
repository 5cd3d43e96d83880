//! One client's protocol state machine.
//!
//! Replies reach the client in the order of its requests because at most one shard, `relaying`, owes it any: before
//! the session turns to another shard or answers by itself, it drains that one. The router writes every
//! `ReadyForQuery`, and every error goes through `fail`.

mod commands;
mod cursors;
mod distributed;
mod extended;
mod finishing;
mod hints;
mod long_statements;
mod relay;
mod routing;
mod session_effects;
mod simple;
mod sql_prepare;

use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::{BufMut, Bytes};
use futures_util::FutureExt;
use tokio::sync::OwnedSemaphorePermit;

pub use self::hints::Hint;
use self::long_statements::LONG_TOKENS;
use super::client_handle::Activity;
use super::portal::Portals;
use super::prepared::Statements;
use super::service::Service;
use super::socket::Socket;
use crate::meter::Meter;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::wire::backend;
use shardwire_base::wire::frontend::Message;
use shardwire_cluster::listen::Subscriber;
use shardwire_cluster::workers::WorkerId;
use shardwire_txn::settings::Settings;
use shardwire_txn::transaction::{Block, Transaction};

pub struct Session {
    socket: Socket,
    service: Arc<Service>,
    txn: Transaction,
    purpose: Purpose,
    /// What `pg_database` lists.
    databases: Vec<String>,
    statements: Statements,
    portals: Portals,
    phase: Phase,
    /// The unnamed statement's Parse is unanswered: it goes to the shard that the coming Bind picks.
    parse_owed: bool,
    /// The shard that the last relayed frames went to.
    relaying: Option<ShardId>,
    /// The settings that the client has been told of.
    told: Arc<Settings>,
    subscriber: Option<Subscriber>,
    meter: Meter,
    hints: hints::Hints,
    /// Held while a long statement is at work.
    turn: Option<OwnedSemaphorePermit>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Application,
    /// The stand-in for the `postgres` database, where only the system catalogs can be read.
    Maintenance,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// The last thing sent was `ReadyForQuery`.
    Ready,
    InBatch,
    /// After an error in the extended protocol, everything up to a Sync is ignored.
    Skipping,
}

impl Session {
    pub fn new(
        socket: Socket,
        service: Arc<Service>,
        txn: Transaction,
        purpose: Purpose,
        databases: Vec<String>,
    ) -> Self {
        Self {
            socket,
            meter: Meter::new(Arc::clone(&service.stats)),
            service,
            told: Arc::clone(txn.settings()),
            txn,
            purpose,
            databases,
            statements: Statements::default(),
            portals: Portals::default(),
            phase: Phase::Ready,
            parse_owed: false,
            relaying: None,
            subscriber: None,
            hints: hints::Hints::default(),
            turn: None,
        }
    }

    /// Serves the client until it leaves, then rolls back what it left open.
    pub async fn run(mut self: Box<Self>) {
        self.welcome();
        let workers = Arc::clone(&self.service.common.workers);
        let mut stay = Some((self.worker_id(), self));
        while let Some((worker_id, session)) = stay {
            stay = workers.runtime(worker_id).spawn(session.stay()).await.ok().flatten();
        }
    }

    /// Serves the client on this thread, and returns it if it should go on elsewhere.
    async fn stay(mut self: Box<Self>) -> Option<(WorkerId, Box<Self>)> {
        self.socket.migrate();
        match self.serve().await {
            Ok(Some(worker_id)) => return Some((worker_id, self)),
            outcome => Box::pin(self.part(outcome.map(drop))).await,
        }
        None
    }

    #[inline]
    fn worker_id(&self) -> WorkerId {
        if self.statements.has_very_long() {
            return WorkerId::Shared;
        }
        self.service.common.workers.worker_of(self.socket.client_handle().pid as u32)
    }

    fn welcome(&mut self) {
        let (pid, secret) = (self.socket.client_handle().pid, self.socket.client_handle().secret);
        let out = self.socket.out();
        self.told.reported().for_each(|(name, value)| backend::parameter_status(out, name, value));
        backend::key_data(out, pid, &secret);
        backend::ready(out, self.txn.status());
    }

    async fn part(&mut self, outcome: Result<()>) {
        _ = self.txn.roll_back().await;
        if let Err(error) = outcome {
            tracing::debug!(client = self.socket.client_handle().pid, %error, "closing a client");
            backend::error(self.socket.out(), &error);
        }
        self.socket.part().await;
    }

    /// Ends when the client says goodbye, with a fatal error, or with the seat to move to.
    async fn serve(&mut self) -> Result<Option<WorkerId>> {
        loop {
            if self.socket.has_long_statement() && WorkerId::current() != WorkerId::Shared {
                return Ok(Some(WorkerId::Shared));
            }
            let Some(frame) = self.socket.buffered_frame()? else {
                if self.is_idle() && self.worker_id() != WorkerId::current() && !self.socket.has_long_statement() {
                    return Ok(Some(self.worker_id()));
                }
                self.wait_for_client().await?;
                continue;
            };
            match (frame[0], self.phase) {
                (b'X', _) => return Ok(None),
                (b'Q' | b'F', Phase::InBatch) => {
                    // An error in the batch before it has the message skipped.
                    if let Err(error) = Box::pin(self.answer_batch()).await {
                        Box::pin(self.fail(error)).await?;
                        self.phase = Phase::Skipping;
                        continue;
                    }
                }
                (b'S', _) | (_, Phase::Ready | Phase::InBatch) => {}
                (_, Phase::Skipping) => continue,
            }
            let handled = AssertUnwindSafe(self.handle(&frame)).catch_unwind().await;
            if let Err(error) = handled.unwrap_or_else(|_| Err(self.recover_from_panic())) {
                Box::pin(self.fail(error)).await?;
                match frame[0] {
                    b'Q' | b'S' | b'F' => self.announce_ready()?,
                    _ => self.phase = Phase::Skipping,
                }
            }
            if self.socket.out().len() >= super::socket::FULL_BYTES {
                self.socket.flush().await?;
            }
        }
    }

    #[inline]
    async fn handle(&mut self, frame: &Bytes) -> Result<()> {
        let message = Message::decode(frame)?;
        if self.phase == Phase::Ready && !matches!(message, Message::StrayCopy | Message::Flush) {
            // A cancel that came while the client was idle was meant for a statement that has ended.
            self.txn.cancel_handle().take_reason();
            self.phase = Phase::InBatch;
            self.meter.start_request();
        }
        if self.parse_owed && !message.binds_unnamed_statement() {
            Box::pin(self.answer_parse()).await?;
        }
        if frame.len() >= LONG_TOKENS
            && let Message::Query(sql) | Message::Parse { sql, .. } = &message
        {
            Box::pin(self.wait_for_turn_of(sql)).await?;
        }
        match message {
            Message::Query(text) => self.query(text).await,
            Message::Parse { name, sql, types } => self.parse(name, sql, types).await,
            Message::Bind(bind) => self.bind(bind).await,
            Message::Describe(subject, name) => self.describe(subject, name).await,
            Message::Execute { portal, max_rows } => self.execute(portal, max_rows).await,
            Message::Close(subject, name) => Box::pin(self.close(subject, name)).await,
            Message::Sync => self.sync().await,
            Message::Flush => self.drain().await,
            Message::StrayCopy => Ok(()),
            Message::FunctionCall => {
                Err(Error::refused("fast-path function calls are not supported", "Call the function with SELECT."))
            }
        }
    }

    /// Forgets whatever was in progress, and returns the statement's error. The panic's own message is in the log.
    #[cold]
    fn recover_from_panic(&mut self) -> Error {
        (self.relaying, self.parse_owed) = (None, false);
        self.txn.abandon().err().unwrap_or_else(|| {
            Error::internal("the router had an internal error, which its log describes")
                .with_detail("The transaction was rolled back, unless its commit had begun.")
        })
    }

    async fn answer_batch(&mut self) -> Result<()> {
        if self.parse_owed { self.answer_parse().await } else { self.drain().await }
    }

    /// Sends everything that the client may be waiting for, then waits for more from it.
    async fn wait_for_client(&mut self) -> Result<()> {
        if self.is_owed_replies() {
            if let Err(error) = Box::pin(self.drain()).await {
                Box::pin(self.fail(error)).await?;
                self.phase = Phase::Skipping;
            }
            // More frames may have been read meanwhile.
            return Ok(());
        }
        self.turn = None;
        self.socket.flush().await?;
        self.socket.rest();
        let activity = if self.is_idle() { Activity::Idle } else { Activity::IdleInTransaction };
        self.socket.client_handle().set_activity(activity);
        poll_fn(|cx| {
            if self.subscriber.is_some() && self.is_idle() {
                self.poll_notifications(cx)?;
            }
            let read = self.socket.poll_read(cx);
            if read.is_pending() && activity == Activity::Idle {
                self.socket.check_welcome(cx)?;
            }
            read
        })
        .await?;
        self.socket.client_handle().set_activity(Activity::Active);
        Ok(())
    }

    fn is_idle(&self) -> bool {
        self.phase == Phase::Ready && self.txn.block() == Block::None
    }

    /// Passes on notifications for as long as the client takes them.
    fn poll_notifications(&mut self, cx: &mut Context<'_>) -> Result<()> {
        while self.socket.poll_flush(cx)?.is_ready() {
            self.socket.client_handle().set_activity(Activity::Idle);
            if !self.queue_notifications(cx)? {
                break;
            }
        }
        Ok(())
    }

    /// Returns whether there were any.
    fn queue_notifications(&mut self, cx: &mut Context<'_>) -> Result<bool> {
        let Some(subscriber) = &mut self.subscriber else { return Ok(false) };
        let out = self.socket.out();
        let before = out.len();
        while out.len() < super::socket::FULL_BYTES
            && let Poll::Ready(frame) = subscriber.poll_next(cx)
        {
            out.put_slice(&frame.map_err(|error| error.with_severity("FATAL"))?);
        }
        Ok(out.len() > before)
    }

    fn warn(&mut self, warning: Error) {
        if !self.txn.setting("client_min_messages").is_some_and(|level| level.eq_ignore_ascii_case("error")) {
            backend::notice(self.socket.out(), &warning.with_severity("WARNING"));
        }
    }
}
