//! Queues frames for a shard. Nothing is written until the connection is flushed or a reply is awaited.

use bytes::BufMut;

use super::{Awaited, BatchState, Connection, CopyState, ReplyAction, Sent, StatementKey};
use shardwire_base::error::Result;
use shardwire_base::wire::backend::Status;
use shardwire_base::wire::frontend::{self, Subject};
use shardwire_base::wire::{Description, Format, Parameters, put_frame};
use shardwire_sql::digest::Digest;

/// The router's own statements use a named portal, since a client's unnamed one may be open beside them.
const OWN_PORTAL: &[u8] = b"shardwire.own";

/// A statement with its values.
#[derive(Clone, Copy, Default)]
pub struct Request<'a> {
    pub sql: &'a str,
    /// Parameter types; missing ones and zeros are inferred.
    pub types: &'a [u32],
    pub parameters: &'a Parameters,
    pub result_formats: &'a [Format],
}

impl<'a> Request<'a> {
    pub fn new(sql: &'a str) -> Self {
        Self { sql, ..Self::default() }
    }
}

/// Which statement a Bind names.
#[derive(Clone, Copy)]
pub enum StatementName {
    Unnamed,
    Shared(StatementKey),
}

impl Connection {
    /// Queues a statement. Its replies are its rows, then `Complete`.
    pub fn send(&mut self, request: &Request<'_>) {
        self.send_own(request, ReplyAction::Keep);
    }

    /// Queues a statement whose replies are dropped, except for an error.
    pub fn run(&mut self, sql: &str) {
        self.send_own(&Request::new(sql), ReplyAction::Swallow);
    }

    /// Queues a `BEGIN`. Statements since the last Sync become part of its block.
    pub fn begin(&mut self, sql: &str) {
        self.run(sql);
        self.status = Status::InBlock;
    }

    fn send_own(&mut self, request: &Request<'_>, action: ReplyAction) {
        self.open_portal(OWN_PORTAL, request);
        self.execute(OWN_PORTAL, 0, request.result_formats, action);
        // Closed later: a Close right behind a COPY would arrive in the middle of it.
        self.own_portal_open = true;
    }

    /// Queues a statement that the router sends often, and that means the same under any schema and settings.
    pub fn send_prepared(&mut self, sql: &'static str, parameters: &Parameters, action: ReplyAction) {
        self.send_repeated(&Request { parameters, ..Request::new(sql) }, 0, action);
    }

    /// Like [`Self::send`], with the statement of [`Self::open_repeated`].
    pub fn send_repeated(&mut self, request: &Request<'_>, context: u128, action: ReplyAction) {
        self.open_repeated(OWN_PORTAL, request, context);
        self.execute(OWN_PORTAL, 0, request.result_formats, action);
        self.own_portal_open = true;
    }

    /// Like [`Self::open_portal`], but the statement stays prepared from its second use on. `context` is a digest of all
    /// else that its meaning depends on.
    pub fn open_repeated(&mut self, portal: &[u8], request: &Request<'_>, context: u128) {
        let (key, uses) = self.prepared.use_own(Digest::of((request.sql, request.types, context)));
        if uses == 0 {
            return self.open_portal(portal, request);
        }
        if uses == 1 {
            self.close(Subject::Statement, &key.name(), ReplyAction::Swallow);
            self.parse(&key.name(), request.sql, request.types, ReplyAction::Swallow);
        }
        self.bind(portal, StatementName::Shared(key), request, ReplyAction::Swallow);
    }

    /// Queues a statement that fails unless each parameter is a valid value of its type.
    pub fn check_values(&mut self, types: &[u32], parameters: &Parameters) {
        self.send_own(&Request { sql: "SELECT", types, parameters, result_formats: &[] }, ReplyAction::Swallow);
    }

    /// Queues a statement into a portal that is not run yet.
    pub fn open_portal(&mut self, portal: &[u8], request: &Request<'_>) {
        self.parse_unnamed(request.sql, request.types, None, ReplyAction::Swallow);
        self.bind(portal, StatementName::Unnamed, request, ReplyAction::Swallow);
    }

    /// Queues a simple query, which also acts as a Sync.
    pub fn query(&mut self, sql: &str, action: ReplyAction) {
        self.unnamed_portal_abandoned = false;
        if self.status != Status::Idle {
            self.close_own_portal();
        }
        frontend::query(&mut self.channel.outbox, sql);
        self.prepared.unnamed = None;
        self.awaited.push_back(Awaited { sent: Sent::Query, action });
        self.batch = BatchState::Synced;
    }

    /// Queues statements whose replies are dropped. Between transactions they are one of their own, so that the client's
    /// statement is still the only one in its transaction.
    pub(super) fn queue_preface(&mut self, statements: &[&str]) {
        let has_only_prefaces = self.awaited.iter().all(|awaited| awaited.sent == Sent::Preface);
        if self.status == Status::Idle && !self.is_unsynced() && has_only_prefaces {
            frontend::query(&mut self.channel.outbox, &statements.join("; "));
            self.prepared.unnamed = None;
            self.awaited.push_back(Awaited { sent: Sent::Preface, action: ReplyAction::Swallow });
        } else {
            statements.iter().for_each(|sql| self.run(sql));
        }
    }

    /// Stops the shard's `idle_in_transaction_session_timeout` until the next Sync. Any message does that.
    pub async fn suspend_idle_timer(&mut self) -> Result<()> {
        if self.status == Status::Idle || self.is_busy() || self.is_unsynced() {
            return Ok(());
        }
        self.channel.outbox.put_slice(frontend::FLUSH);
        self.flush().await
    }

    /// Queues a simple query of one statement. If no transaction is open, its `CommandComplete` means that it has
    /// committed.
    pub fn autocommit(&mut self, sql: &str) {
        let is_alone = self.status == Status::Idle && !self.is_unsynced();
        self.query(sql, ReplyAction::Keep);
        if let Some(query) = self.awaited.back_mut().filter(|_| is_alone) {
            query.sent = Sent::Autocommit;
        }
    }

    /// Has the shard answer what is queued so far before it goes on with the rest.
    pub fn ask_for_replies(&mut self) {
        self.channel.outbox.put_slice(frontend::FLUSH);
        self.batch = BatchState::Flushed;
    }

    pub fn sync(&mut self) {
        self.channel.outbox.put_slice(frontend::SYNC);
        self.awaited.push_back(Awaited { sent: Sent::Sync, action: ReplyAction::Keep });
        self.batch = BatchState::Synced;
    }

    /// `serial` lets [`Self::has_unnamed`] recognise the statement later.
    pub fn parse_unnamed(&mut self, sql: &str, types: &[u32], serial: Option<u64>, action: ReplyAction) {
        self.parse(b"", sql, types, action);
        self.prepared.unnamed = serial;
    }

    pub fn has_unnamed(&self, serial: u64) -> bool {
        self.prepared.unnamed == Some(serial)
    }

    fn parse(&mut self, name: &[u8], sql: &str, types: &[u32], action: ReplyAction) {
        let oids = self.translation.map();
        let types = types.iter().map(|&oid| oids.map_or(oid, |oids| oids.type_to_shard(oid)));
        frontend::parse(&mut self.channel.outbox, name, sql, types);
        self.expect(Sent::Step, action);
    }

    /// Queues a request for what [`Self::description`] reads.
    pub fn ask_description(&mut self, sql: &str, types: &[u32]) {
        self.parse_unnamed(sql, types, None, ReplyAction::Swallow);
        self.describe(Subject::Statement, b"", ReplyAction::Keep);
    }

    /// Queues `request`, with `probe` prepared under `name` just while it runs, so that `request` can refer to it.
    pub fn send_with_probe(&mut self, name: &str, probe: &str, types: &[u32], request: &Request<'_>) {
        // After an error the probe is left behind, until the next one replaces it.
        self.close(Subject::Statement, name.as_bytes(), ReplyAction::Swallow);
        self.parse(name.as_bytes(), probe, types, ReplyAction::Swallow);
        self.send(request);
        self.close(Subject::Statement, name.as_bytes(), ReplyAction::Swallow);
    }

    pub fn has_prepared(&mut self, key: StatementKey) -> bool {
        self.prepared.touch(key)
    }

    /// Prepares a statement for [`StatementName::Shared`], and keeps it only if `accept` approves its description.
    pub async fn prepare(
        &mut self,
        key: StatementKey,
        request: &Request<'_>,
        accept: impl FnOnce(&Description) -> Result<()>,
    ) -> Result<()> {
        while let Some(evicted) = self.prepared.evict() {
            self.close(Subject::Statement, &evicted.name(), ReplyAction::Swallow);
        }
        // An earlier attempt may have failed after its Parse.
        self.close(Subject::Statement, &key.name(), ReplyAction::Swallow);
        self.parse(&key.name(), request.sql, request.types, ReplyAction::Swallow);
        self.describe(Subject::Statement, &key.name(), ReplyAction::Keep);
        let accepted = self.description().await.and_then(|description| accept(&description));
        match accepted {
            Ok(()) => self.prepared.insert(key, request.sql.len()),
            Err(_) => self.close(Subject::Statement, &key.name(), ReplyAction::Swallow),
        }
        accepted
    }

    pub fn bind(&mut self, portal: &[u8], source: StatementName, request: &Request<'_>, action: ReplyAction) {
        self.unnamed_portal_abandoned &= !portal.is_empty();
        self.close_own_portal();
        let name = match source {
            StatementName::Unnamed => None,
            StatementName::Shared(key) => Some(key.name()),
        };
        let name = name.as_ref().map_or(&[][..], |name| name);
        let oids = self.translation.map();
        let translate = |at: usize, value: &mut [u8]| {
            if let Some((oids, &type_oid)) = oids.zip(request.types.get(at)) {
                oids.value_to_shard(type_oid, value);
            }
        };
        frontend::bind(&mut self.channel.outbox, portal, name, request.parameters, request.result_formats, translate);
        self.expect(if name.is_empty() { Sent::Step } else { Sent::SharedBind }, action);
    }

    pub fn describe(&mut self, subject: Subject, name: &[u8], action: ReplyAction) {
        frontend::describe(&mut self.channel.outbox, subject, name);
        self.expect(Sent::Describe, action);
    }

    /// Queues an Execute. `formats` are the portal's result formats, and may be left empty if no column is known to
    /// hold OIDs.
    pub fn execute(&mut self, portal: &[u8], max_rows: u32, formats: &[Format], action: ReplyAction) {
        if formats.contains(&Format::Binary) && self.translation.map().is_some() {
            self.describe(Subject::Portal, portal, ReplyAction::Swallow);
        }
        frontend::execute(&mut self.channel.outbox, portal, max_rows);
        self.expect(Sent::Execute, action);
    }

    pub fn close(&mut self, subject: Subject, name: &[u8], action: ReplyAction) {
        frontend::close(&mut self.channel.outbox, subject, name);
        self.expect(Sent::Close, action);
    }

    /// Has the client's unnamed portal closed before the next statement, unless that replaces it anyway.
    pub fn abandon_unnamed_portal(&mut self) {
        self.unnamed_portal_abandoned = true;
    }

    /// Closes portals that are no longer needed, since an open portal keeps its tables in use and its name taken.
    fn close_own_portal(&mut self) {
        if std::mem::take(&mut self.own_portal_open) {
            self.close(Subject::Portal, OWN_PORTAL, ReplyAction::Swallow);
        }
        if std::mem::take(&mut self.unnamed_portal_abandoned) {
            self.close(Subject::Portal, b"", ReplyAction::Swallow);
        }
    }

    /// Has `reply` relayed after the replies that are still awaited, unless one of them is an error.
    pub fn queue_fake_reply(&mut self, reply: &'static [u8]) {
        self.awaited.push_back(Awaited { sent: Sent::Nothing(reply), action: ReplyAction::Keep });
    }

    /// Queues COPY data, after a [`Reply::CopyIn`](super::Reply::CopyIn).
    pub fn copy_data(&mut self, data: &[u8]) {
        put_frame(&mut self.channel.outbox, b'd', |out| out.put_slice(data));
    }

    pub fn copy_done(&mut self) {
        self.channel.outbox.put_slice(frontend::COPY_DONE);
        self.leave_copy();
    }

    pub fn copy_fail(&mut self, reason: &str) {
        frontend::copy_fail(&mut self.channel.outbox, reason);
        self.leave_copy();
    }

    fn leave_copy(&mut self) {
        self.copy = CopyState::Off;
        if self.is_unsynced() {
            self.batch = BatchState::Unflushed;
        }
    }

    fn expect(&mut self, sent: Sent, action: ReplyAction) {
        self.awaited.push_back(Awaited { sent, action });
        self.batch = BatchState::Unflushed;
    }
}
