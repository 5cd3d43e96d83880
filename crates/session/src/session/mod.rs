//! One client's protocol state machine.
//!
//! Replies reach the client in the order of its requests because at most one shard, `relaying`, owes it any: before
//! the session turns to another shard or answers by itself, it drains that one. The router writes every
//! `ReadyForQuery`, and every error goes through `fail`.

mod bind;
mod commands;
mod cursors;
mod describe;
mod dispatch;
mod encoding;
mod execute;
mod finishing;
mod listings;
mod lone_read;
mod look_up;
mod parse;
mod policies;
mod relay;
mod rewriting;
mod routines;
mod signals;
mod simple;
mod snapshots;
mod sql_prepare;
mod standbys;
mod system_views;
mod timeouts;
mod triggers;

use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::FutureExt;

use self::look_up::BoundLookUp;
use self::relay::PortalSource;
use self::signals::SignalTargets;
pub use self::system_views::ListedDatabase;
use super::client_handle::Activity;
use super::hints::Hints;
use super::listener::Listener;
use super::long_statements::{LONG_TOKENS, Turn};
use super::portal::{Portals, RunContext};
use super::prepared::Statements;
use super::service::Service;
use super::socket::Socket;
use super::timer::Timer;
use crate::meter::Meter;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::wire::backend;
use shardwire_base::wire::frontend::Message;
use shardwire_cluster::workers::WorkerId;
use shardwire_sql::lexer::Lexed;
use shardwire_txn::block::BlockState;
use shardwire_txn::settings::Settings;
use shardwire_txn::transaction::Transaction;

pub struct Session {
    socket: Socket,
    service: Arc<Service>,
    txn: Transaction,
    databases: DatabaseChoice,
    statements: Statements,
    portals: Portals,
    batch: Batch,
    hints: Hints,
    listener: Listener,
    routines: routines::Routines,
    applying_policies: Option<policies::ApplyingPolicies>,
    /// The settings as last reported to the client in `ParameterStatus` messages.
    reported_settings: Arc<Settings>,
    idle_timer: Timer,
    meter: Meter,
}

/// Where the session is in the messages between one `ReadyForQuery` and the next.
#[derive(Default)]
struct Batch {
    phase: Phase,
    /// The unnamed statement's Parse is unanswered: it goes to the shard that the coming Bind picks.
    parse_owed: bool,
    /// The message at hand is a simple query.
    is_simple_query: bool,
    /// An Execute has ended the statement that was being timed, though its shard may still be running it.
    has_executed: bool,
    /// A statement has been executed since the last Sync.
    is_pipeline: bool,
    /// The shard that the last relayed frames went to.
    relaying: Option<ShardId>,
    /// Set until the unnamed portal runs, if it is a look-up by unique values.
    look_up: Option<Box<BoundLookUp>>,
    /// The same for a write that may change keys across shards.
    checked_write: Option<Box<PortalSource>>,
    /// Set for the rest of a transaction that has called `pg_cancel_backend` or `pg_terminate_backend`.
    signal_targets: Option<Box<SignalTargets>>,
    /// The permits for a very long statement, held until the next `ReadyForQuery` or wait for the client.
    turn: Turn,
}

/// The kind of database that the client connected to, and the names of all databases.
pub struct DatabaseChoice {
    pub purpose: Purpose,
    /// What `pg_database` lists.
    pub listed: Vec<ListedDatabase>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Application,
    /// The stand-in for the `postgres` database, where only the system catalogs can be read.
    Maintenance,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    /// The last thing sent was `ReadyForQuery`.
    #[default]
    Ready,
    InBatch,
    /// After an error in the extended protocol, everything up to a Sync is ignored.
    Skipping,
}

impl Session {
    pub fn new(socket: Socket, service: Arc<Service>, txn: Transaction, databases: DatabaseChoice) -> Self {
        Self {
            meter: Meter::new(Arc::clone(&service.stats), Arc::clone(socket.client_handle())),
            socket,
            service,
            applying_policies: None,
            reported_settings: Arc::clone(txn.settings()),
            txn,
            databases,
            statements: Statements::default(),
            portals: Portals::default(),
            batch: Batch::default(),
            hints: Hints::default(),
            listener: Listener::default(),
            routines: Default::default(),
            idle_timer: Timer::default(),
        }
    }

    /// Serves the client until it leaves, then rolls back what it left open.
    pub async fn run(mut self: Box<Self>) {
        self.finish_startup();
        let workers = Arc::clone(&self.service.common.workers);
        let mut next = Some((self.worker_id(), self));
        while let Some((worker_id, session)) = next {
            next = workers.runtime(worker_id).spawn(session.run_on_worker()).await.ok().flatten();
        }
    }

    /// Serves the client on this worker thread. Returns the session if it should move to another worker.
    async fn run_on_worker(mut self: Box<Self>) -> Option<(WorkerId, Box<Self>)> {
        self.socket.migrate();
        match self.serve().await {
            Ok(Some(worker_id)) => return Some((worker_id, self)),
            outcome => Box::pin(self.disconnect(outcome.map(drop))).await,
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

    fn finish_startup(&mut self) {
        self.follow_encoding();
        let (pid, secret) = (self.socket.client_handle().pid, self.socket.client_handle().secret);
        let out = self.socket.out();
        self.reported_settings.reported().for_each(|(name, value)| backend::parameter_status(out, name, value));
        backend::key_data(out, pid, &secret);
        backend::ready(out, self.txn.status());
    }

    async fn disconnect(&mut self, outcome: Result<()>) {
        _ = self.txn.roll_back().await;
        if let Err(error) = outcome {
            tracing::debug!(client = self.socket.client_handle().pid, %error, "closing a client");
            backend::error(self.socket.out(), &error);
        }
        self.socket.close().await;
    }

    /// Handles messages until the client sends Terminate, an error is fatal, or the session should move to the worker
    /// that is returned.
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
            match (frame[0], self.batch.phase) {
                (b'X', _) => return Ok(None),
                (b'Q' | b'F', Phase::InBatch) => {
                    // As in Postgres, this message is skipped if an earlier one in the batch failed.
                    if let Err(error) = Box::pin(self.answer_batch()).await {
                        Box::pin(self.fail(error)).await?;
                        self.batch.phase = Phase::Skipping;
                        continue;
                    }
                }
                (b'S', _) | (_, Phase::Ready | Phase::InBatch) => {}
                (_, Phase::Skipping) => continue,
            }
            let handled = match self.socket.converts() {
                false => {
                    // Pinned first, or each wrapper would copy the whole future.
                    let handling = pin!(self.handle(&frame));
                    AssertUnwindSafe(handling).catch_unwind().await
                }
                true => AssertUnwindSafe(self.handle_converted(&frame).boxed()).catch_unwind().await,
            };
            if let Err(error) = handled.unwrap_or_else(|_| Err(self.recover_from_panic())) {
                Box::pin(self.fail(error)).await?;
                match frame[0] {
                    b'Q' | b'S' | b'F' => self.announce_ready()?,
                    _ => self.batch.phase = Phase::Skipping,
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
        if self.batch.phase == Phase::Ready && !matches!(message, Message::StrayCopy | Message::Flush) {
            // A cancel that came while the client was idle was meant for a statement that has ended.
            self.txn.cancel_handle().take_reason();
            self.batch.phase = Phase::InBatch;
            self.meter.start_request();
        }
        if let Message::Parse { .. } | Message::Bind(_) | Message::Describe(..) | Message::Execute { .. } = message {
            if std::mem::replace(&mut self.batch.has_executed, matches!(message, Message::Execute { .. })) {
                self.stop_statement_timer().await;
            }
            self.start_statement_timer();
        }
        if self.batch.parse_owed && !message.binds_unnamed_statement() {
            Box::pin(self.answer_parse()).await?;
        }
        if frame.len() >= LONG_TOKENS
            && let Message::Query(sql) | Message::Parse { sql, .. } = &message
        {
            // The tokens are dropped before the wait to free their memory, and the text is lexed again after it.
            let tokens = Lexed::new(sql).map_or(0, |lexed| lexed.statements().map(|one| one.tokens.len()).sum());
            Box::pin(self.wait_for_turn(tokens)).await?;
        }
        self.batch.is_simple_query = matches!(message, Message::Query(_));
        if self.txn.may_use_standbys() && !self.socket.converts() && self.try_standbys(&message).boxed().await? {
            return Ok(());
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
        (self.batch.relaying, self.batch.parse_owed, self.routines) = (None, false, Default::default());
        self.socket.abandon_captures();
        self.txn.abandon().err().unwrap_or_else(|| {
            Error::internal("the router had an internal error, which its log describes")
                .with_detail("The transaction was rolled back, unless its commit had begun.")
        })
    }

    async fn answer_batch(&mut self) -> Result<()> {
        if self.batch.parse_owed { self.answer_parse().await } else { self.drain().await }
    }

    /// Sends everything that the client may be waiting for, then waits for more from it.
    async fn wait_for_client(&mut self) -> Result<()> {
        if self.is_owed_replies() {
            if let Err(error) = Box::pin(self.drain()).await {
                Box::pin(self.fail(error)).await?;
                self.batch.phase = Phase::Skipping;
            }
            // More frames may have been read meanwhile.
            return Ok(());
        }
        self.batch.turn = None;
        self.stop_statement_timer().await;
        self.socket.flush().await?;
        self.start_idle_timer();
        self.socket.shrink_buffers();
        let activity = if self.is_idle() { Activity::Idle } else { Activity::IdleInTransaction };
        self.socket.client_handle().set_activity(activity);
        let mut hold = if activity == Activity::IdleInTransaction { self.txn.watch_for_holds()? } else { None };
        let is_awaited = poll_fn(|cx| {
            if hold.as_mut().is_some_and(|hold| hold.poll_unpin(cx).is_ready()) {
                return Poll::Ready(Ok(true));
            }
            if self.listener.is_active() && self.is_idle() {
                self.poll_notifications(cx)?;
            }
            let read = self.socket.poll_read(cx);
            if read.is_pending() && activity == Activity::Idle {
                self.socket.check_idle_termination(cx)?;
            }
            if read.is_pending() {
                self.check_idle_timer(cx)?;
            }
            read.map_ok(|()| false)
        })
        .await?;
        if is_awaited {
            return Box::pin(self.txn.let_holds_pass()).await;
        }
        self.idle_timer.stop();
        self.socket.client_handle().set_activity(Activity::Active);
        Ok(())
    }

    fn is_idle(&self) -> bool {
        self.batch.phase == Phase::Ready && self.txn.block() == BlockState::None
    }

    /// Passes on notifications for as long as the client takes them.
    fn poll_notifications(&mut self, cx: &mut Context<'_>) -> Result<()> {
        while self.socket.poll_flush(cx)?.is_ready() {
            self.socket.client_handle().set_activity(Activity::Idle);
            if !self.listener.queue_notifications(cx, &mut self.socket)? {
                break;
            }
        }
        Ok(())
    }

    async fn wait_for_turn(&mut self, tokens: usize) -> Result<()> {
        let wait = self.service.common.long_statements.wait_for(&mut self.batch.turn, tokens, &mut self.txn);
        self.socket.unless_gone(wait).await
    }

    fn run_context(&mut self) -> RunContext<'_> {
        RunContext::new(&mut self.txn, &mut self.socket)
    }
}
