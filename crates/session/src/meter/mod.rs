//! Measures one client's requests. A request is a simple query, or a batch of the extended protocol up to its Sync.
//!
//! A relayed request costs two clock reads, a few relaxed additions and a copy of its text under the client's own lock.
//! No other value that a client sent leaves here, except sampled shard keys for the admin console.

mod frequent;
pub mod hot_keys;
pub mod stats;

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::stats::Stats;
use crate::client_handle::ClientHandle;
use crate::socket::Socket;
use shardwire_base::counters::micros;
use shardwire_base::error::Error;
use shardwire_base::placement::{ShardId, ShardMap, ShardSet};
use shardwire_base::sqlstate;
use shardwire_base::wire::backend::Status;
use shardwire_planner::{self as planner, Arguments, Destination, Plan, Route};
use shardwire_sql::lexer::{Lexed, Statement};
use shardwire_sql::redact;
use shardwire_txn::participant::Participant;

/// How a request was run. One with several statements counts as the last of these that applies to any.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum RequestKind {
    /// `BEGIN`, `SET`, a Parse, or an error before any shard was picked.
    #[default]
    Other,
    Commit,
    Relay,
    Merge,
    Gather,
    Write,
    Copy,
    Ddl,
    Explain,
}

impl RequestKind {
    const ALL: [Self; 9] = [
        Self::Other,
        Self::Commit,
        Self::Relay,
        Self::Merge,
        Self::Gather,
        Self::Write,
        Self::Copy,
        Self::Ddl,
        Self::Explain,
    ];

    pub fn name(self) -> &'static str {
        ["other", "commit", "relay", "merge", "gather", "write", "copy", "ddl", "explain"][self as usize]
    }

    fn of(plan: &Plan) -> Self {
        match plan.kind() {
            planner::Kind::Merge => Self::Merge,
            planner::Kind::Gather => Self::Gather,
            planner::Kind::Write => Self::Write,
            planner::Kind::Copy => Self::Copy,
            planner::Kind::Ddl => Self::Ddl,
            planner::Kind::Explain => Self::Explain,
        }
    }
}

/// The shards that a request used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ShardsUsed {
    #[default]
    None,
    One(ShardId),
    Several,
}

impl fmt::Display for ShardsUsed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => f.write_str("none"),
            Self::One(shard) => shard.fmt(f),
            Self::Several => f.write_str("several"),
        }
    }
}

pub struct Meter {
    client: Arc<ClientHandle>,
    stats: Arc<Stats>,
    request: MeteredRequest,
    transaction_started: Option<Instant>,
    /// The bytes from and to the client that have been counted.
    traffic: (u64, u64),
    statements_until_sample: u8,
    /// The start of the request's statements, kept only while the slow-statement log is on.
    text: String,
}

#[derive(Default)]
struct MeteredRequest {
    started: Option<Instant>,
    kind: RequestKind,
    reach: ShardsUsed,
    statements: u64,
    /// Whether the statement at hand had to be planned.
    planned: bool,
}

impl Meter {
    pub fn new(stats: Arc<Stats>, client: Arc<ClientHandle>) -> Self {
        Self {
            client,
            stats,
            request: MeteredRequest::default(),
            transaction_started: None,
            traffic: (0, 0),
            // The first sample comes at a random point, or clients that send only a few statements would never be
            // counted.
            statements_until_sample: rand::random_range(0..hot_keys::SAMPLE),
            text: String::new(),
        }
    }

    #[inline]
    pub fn start_request(&mut self) {
        self.request.started = Some(Instant::now());
    }

    #[inline]
    pub fn statement(&mut self, statement: &Statement<'_>) {
        self.request.statements += 1;
        self.client.progress.lock().start(statement.text, self.request.started, self.transaction_started);
        if self.stats.slow_micros().is_some() && self.text.len() < redact::LONGEST_TEXT {
            self.text.extend([redact::head(statement, redact::LONGEST_TEXT - self.text.len()), ";"]);
        }
    }

    /// Notes that the statement missed the plan cache.
    pub fn planning(&mut self) {
        self.request.planned = true;
    }

    #[inline]
    pub fn routed(&mut self, route: &Route, arguments: &Arguments<'_>, destination: Destination, map: &ShardMap) {
        if destination == Destination::Distributed {
            return;
        }
        self.count_lookup();
        self.statements_until_sample = self.statements_until_sample.checked_sub(1).unwrap_or_else(|| {
            self.stats.hot_keys.sample(route, arguments, map);
            // A fixed gap could fall in step with a client's loop, and always see the same statement.
            rand::random_range(0..2 * hot_keys::SAMPLE - 1)
        });
    }

    #[inline]
    fn count_lookup(&mut self) {
        let counters = &self.stats.counters;
        if std::mem::take(&mut self.request.planned) { &counters.plan_misses } else { &counters.plan_hits }.add(1);
    }

    #[inline]
    pub fn relayed(&mut self, shard: ShardId) {
        self.request.ran(RequestKind::Relay, ShardsUsed::One(shard));
    }

    pub fn distributed(&mut self, plan: &Plan, arguments: &Arguments<'_>, shards: &ShardSet) {
        let kind = RequestKind::of(plan);
        self.count_lookup();
        self.request.ran(kind, shards.only().map_or(ShardsUsed::Several, ShardsUsed::One));
        if shards.len() > 1 && !matches!(kind, RequestKind::Ddl | RequestKind::Explain) {
            let text = redact::without_values(arguments.statement);
            if let Some(fan_out) = self.stats.fan_outs.lock().see(text.as_str()) {
                fan_out.calls += 1;
                fan_out.shards += shards.len() as u64;
            }
        }
    }

    #[inline]
    pub fn committing(&mut self, participants: &[Participant]) {
        // A lone Parse also ends in a commit, of nothing.
        if self.request.statements > 0 {
            participants
                .iter()
                .for_each(|participant| self.request.ran(RequestKind::Commit, ShardsUsed::One(participant.shard())));
        }
    }

    pub fn failed(&mut self, error: &Error) {
        let counters = &self.stats.counters;
        counters.errors.add(1);
        match &*error.code() {
            _ if error.is_refusal() => counters.refusals.add(1),
            sqlstate::TRANSACTION_RESOLUTION_UNKNOWN => counters.unknown_commits.add(1),
            _ => {}
        }
    }

    #[inline]
    pub fn end_request(&mut self, status: Status, socket: &Socket) {
        let request = std::mem::take(&mut self.request);
        let Some(started) = request.started else { return };
        let (now, counters) = (Instant::now(), &self.stats.counters);
        self.stats.record(request.kind, request.reach, now - started);
        counters.statements.add(request.statements);

        let before = std::mem::replace(&mut self.traffic, socket.traffic());
        counters.received_bytes.add(self.traffic.0 - before.0);
        counters.sent_bytes.add(self.traffic.1.saturating_sub(before.1));

        if request.statements > 0 {
            self.transaction_started.get_or_insert(started);
        }
        if let Some(since) = self.transaction_started.take_if(|_| status == Status::Idle) {
            counters.transactions.add(1);
            counters.transaction_micros.add(micros(now - since));
        }
        if status == Status::Failed {
            self.client.progress.lock().has_failed = true;
        }
        if self.stats.slow_micros().is_some_and(|slow| micros(now - started) >= slow) {
            self.log_slow(&request, now - started, socket);
        }
        self.text.clear();
    }

    #[cold]
    fn log_slow(&self, request: &MeteredRequest, duration: Duration, socket: &Socket) {
        self.stats.counters.slow_requests.add(1);
        let lexed = Lexed::new(&self.text);
        let statements = lexed.iter().flat_map(Lexed::statements);
        let statements: Vec<_> = statements.map(|statement| redact::without_values(&statement)).collect();
        let client = socket.client_handle();
        tracing::warn!(
            duration_ms = micros(duration) as f64 / 1000.0,
            database = client.identity.database,
            user = client.identity.user,
            application = client.identity.application,
            client = client.pid,
            kind = request.kind.name(),
            shard = %request.reach,
            statement = statements.join("; "),
            "slow statement"
        );
    }
}

impl MeteredRequest {
    #[inline]
    fn ran(&mut self, kind: RequestKind, reach: ShardsUsed) {
        self.kind = self.kind.max(kind);
        self.reach = if self.reach == ShardsUsed::None || self.reach == reach { reach } else { ShardsUsed::Several };
    }
}
