//! The values that a client has last drawn from sequences, for `currval` and `lastval`.
//!
//! Postgres keeps them in the connection that called `nextval`, and a client uses many. So the client holds a [`Draws`]
//! for each such connection, in order. When a statement asks for a value, they are merged here, and the statement is
//! given the result as an argument.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::participant::Participant;
use shardwire_base::error::Error;
use shardwire_base::sqlstate;
use shardwire_catalog::{ANY_SEQUENCE, Catalog, Effects, Oid};
use shardwire_cluster::connection::{Drawn, Draws, SequenceOwner};
use shardwire_cluster::target::Target;

pub struct SequenceValues {
    /// Tells this client's draws from those of others.
    client: u64,
    /// The draws whose values are not merged yet, oldest first.
    pending: Vec<PendingDraws>,
    /// The draws of the last statement that drew, if it used a single connection.
    latest: Option<PendingDraws>,
    values: BTreeMap<Oid, Value>,
    /// The sequence of `lastval`, and the statement that drew from it.
    last: Option<(u64, Oid)>,
    /// How many statements have drawn values.
    serial: u64,
    statement: SequenceUse,
}

#[derive(Clone)]
pub(crate) struct PendingDraws {
    pub draws: Arc<Draws>,
    pub target: Target,
    /// The last statement that drew there.
    serial: u64,
}

#[derive(Clone, Copy)]
struct Value {
    serial: u64,
    /// `None` if it was lost with its connection.
    value: Option<i64>,
}

/// What the running statement may do with sequences.
#[derive(Default)]
struct SequenceUse {
    /// Empty if it draws no value.
    draws_from: Vec<Oid>,
    reads_currval: bool,
    /// A function or a trigger reads it, and so sees only the values of its own connection.
    reads_in_code: bool,
    /// That connection has all the values that the client has drawn.
    sees_all: bool,
    is_relayed: bool,
    /// Some sequence has a `CACHE`, whose reserved values a discard would waste.
    keeps_caches: bool,
}

impl SequenceValues {
    pub fn new() -> Self {
        Self {
            client: rand::random(),
            pending: Vec::new(),
            latest: None,
            values: BTreeMap::new(),
            last: None,
            serial: 0,
            statement: SequenceUse::default(),
        }
    }

    /// The mark of the connection that the client would best get from the pool.
    #[inline]
    pub fn wanted(&self) -> Option<u64> {
        self.latest.as_ref().map(|latest| latest.draws.mark)
    }

    /// Where the client last drew a value.
    pub fn latest_target(&self) -> Option<Target> {
        self.latest.as_ref().map(|latest| latest.target)
    }

    /// Notes what the statement that is about to join its shards may do with sequences.
    #[inline]
    pub fn expect(&mut self, effects: &Effects, reads_in_text: bool, is_relayed: bool, catalog: &Catalog) {
        let statement = &mut self.statement;
        (statement.reads_currval, statement.is_relayed) = (effects.reads_currval, is_relayed);
        (statement.reads_in_code, statement.sees_all) = (effects.reads_currval && !reads_in_text, false);
        if effects.advances_sequence {
            self.serial += 1;
            statement.keeps_caches = catalog.has_cached_sequences() && !effects.reads_currval;
            let is_sequence = |oid: &Oid| catalog.relation_by_oid(*oid).is_some_and(|found| found.sequence.is_some());
            if effects.sequences.is_empty() || effects.sequences.contains(&ANY_SEQUENCE) {
                statement.draws_from.extend(catalog.relations().map(|found| found.oid).filter(is_sequence));
            } else {
                statement.draws_from.extend(effects.sequences.iter().copied().filter(is_sequence));
            }
        }
    }

    #[inline]
    pub fn end_statement(&mut self) {
        self.statement.draws_from.clear();
        (self.statement.reads_currval, self.statement.reads_in_code) = (false, false);
    }

    /// Whether the running statement needs [`Self::prepare`].
    #[inline]
    pub fn are_in_use(&self) -> bool {
        self.statement.reads_currval || !self.statement.draws_from.is_empty()
    }

    /// Has a connection that comes from the pool give the client that last drew there its values.
    #[inline]
    pub fn take_over(&self, participant: &mut Participant) {
        if participant.draws().is_some_and(|draws| draws.client != self.client) {
            // If a discard is due anyway, one query does both.
            let discards = !self.statement.draws_from.is_empty() && !self.statement.keeps_caches;
            if discards { participant.discard_sequences() } else { participant.close_draws() }
        }
    }

    /// Readies a connection for the running statement. This adds no round trip.
    pub fn prepare(&mut self, participant: &mut Participant, catalog: &Arc<Catalog>) {
        let SequenceUse { draws_from, reads_currval, is_relayed, keeps_caches, .. } = &self.statement;
        // On any other connection, older values than the client has elsewhere could pass for new ones.
        let is_latest = self.latest.as_ref().is_some_and(|PendingDraws { draws, .. }| {
            participant.sequence_owner == SequenceOwner::Marked(draws.mark) && (draws.is_exclusive || !reads_currval)
        });
        if draws_from.is_empty() {
            self.statement.sees_all = is_latest && self.values.is_empty() && self.pending.len() == 1;
            if !is_latest {
                participant.discard_sequences();
            }
            return;
        }
        let is_here =
            |pending: &&mut PendingDraws| participant.draws().is_some_and(|it| Arc::ptr_eq(it, &pending.draws));
        if let Some(pending) = self.pending.iter_mut().find(is_here) {
            if pending.serial == self.serial {
                return;
            }
            if is_latest && *is_relayed && pending.draws.extend(draws_from, catalog) {
                pending.serial = self.serial;
                return;
            }
        }
        let draws = participant.open_draws(self.client, draws_from.clone(), catalog, *keeps_caches);
        let opened = PendingDraws { draws, target: participant.target(), serial: self.serial };
        self.latest = self.pending.iter().all(|other| other.serial < self.serial).then(|| opened.clone());
        self.merge_closed(catalog);
        self.pending.push(opened);
    }

    /// Merges the draws that connections have handed over, and returns the others.
    pub(crate) fn merge_closed(&mut self, catalog: &Catalog) -> &[PendingDraws] {
        let mut at = 0;
        while let Some(pending) = self.pending.get(at).cloned() {
            match pending.draws.outcome() {
                Some(drawn) => {
                    self.merge(&pending, drawn, catalog);
                    self.pending.remove(at);
                }
                None => at += 1,
            }
        }
        &self.pending
    }

    /// The latest statement's value wins. If that drew on several connections, the furthest does.
    pub(crate) fn merge(&mut self, pending: &PendingDraws, drawn: &Drawn, catalog: &Catalog) {
        let serial = pending.serial;
        for &(sequence, value) in &drawn.values {
            let options = catalog.relation_by_oid(sequence).and_then(|found| found.sequence);
            let direction = i128::from(options.map_or(1, |options| options.increment.signum()));
            let rank =
                |it: &Value| (it.serial, it.value.is_none(), it.value.map(|value| direction * i128::from(value)));
            let new = Value { serial, value };
            let known = self.values.entry(sequence).or_insert(new);
            *known = std::cmp::max_by_key(*known, new, rank);
        }
        if let Some(sequence) = drawn.last.filter(|_| self.last.is_none_or(|(latest, _)| latest <= serial)) {
            self.last = Some((serial, sequence));
        }
    }

    /// Stops following draws that have been merged. The latest are kept, since the client may go on drawing there.
    pub(crate) fn forget_older_draws(&mut self) {
        let latest = self.pending.iter().map(|pending| pending.serial).max();
        self.pending.retain(|pending| Some(pending.serial) == latest);
    }

    /// The values by schema and name, as JSON.
    pub(crate) fn currvals(&self, catalog: &Catalog) -> String {
        let mut schemas: BTreeMap<&str, BTreeMap<&str, i64>> = BTreeMap::new();
        for (&oid, Value { value, .. }) in &self.values {
            if let Some((sequence, value)) = catalog.relation_by_oid(oid).zip(*value) {
                schemas.entry(&sequence.schema).or_default().insert(&sequence.name, value);
            }
        }
        serde_json::to_string(&schemas).unwrap_or_default()
    }

    /// The value, and the schema and the name of its sequence, as a JSON array.
    pub(crate) fn lastval(&self, catalog: &Catalog) -> Option<String> {
        let (_, oid) = self.last?;
        let (sequence, value) = catalog.relation_by_oid(oid).zip(self.values.get(&oid)?.value)?;
        serde_json::to_string(&(value, &sequence.schema, &sequence.name)).ok()
    }

    /// Replaces Postgres's "currval is not yet defined in this session", where that may hold only for the connection.
    pub fn explain(&self, error: Error) -> Error {
        let is_undefined = error.code() == sqlstate::OBJECT_NOT_IN_PREREQUISITE_STATE
            && ["currval", "lastval"].iter().any(|function| error.message().contains(function));
        if !is_undefined {
            error
        } else if self.statement.reads_in_code && !self.statement.sees_all && self.pending.len() + self.values.len() > 0
        {
            Error::refused(
                "currval or lastval in a function cannot reach the connection that called nextval",
                "Call it in the statement itself and pass the value, or call nextval in the same transaction and under \
                 the same shard key.",
            )
        } else if self.values.values().any(|known| known.value.is_none()) {
            Error::refused(
                "the value for currval or lastval may have been lost with a shard connection",
                "Read the value with RETURNING, or in the transaction that called nextval.",
            )
        } else {
            // The router's stand-in for the function is no part of the client's statement.
            error.without_field(b'W')
        }
    }
}
