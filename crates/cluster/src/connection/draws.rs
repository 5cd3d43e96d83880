//! What clients have drawn from sequences on a connection, which Postgres keeps there for `currval` and `lastval`.
//!
//! The values stay on the connection for as long as no other client uses it. They are then read ahead of that client's
//! statement, in the same write, and left in a [`Draws`] that the first client also holds.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::{Connection, Reply, ReplyAction, Request};
use shardwire_base::error::Result;
use shardwire_base::wire::backend;
use shardwire_catalog::{Catalog, Oid};
use shardwire_sql::quote;

const DISCARD: &str = "DISCARD SEQUENCES";

/// Whose values `currval` and `lastval` would give on a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SequenceOwner {
    Nobody,
    /// The last were drawn under the [`Draws`] with this mark, and the router knows any earlier ones.
    Marked(u64),
    Unknown,
}

/// One client's uninterrupted use of sequences on one connection.
pub struct Draws {
    pub mark: u64,
    pub client: u64,
    /// The connection held no earlier values, so Postgres's own `currval` is safe there.
    pub is_exclusive: bool,
    catalog: Arc<Catalog>,
    sequences: Mutex<Vec<Oid>>,
    outcome: OnceLock<Drawn>,
}

#[derive(Clone, Default)]
pub struct Drawn {
    /// The last value of each sequence that was used. `None` is a value that is lost.
    pub values: Vec<(Oid, Option<i64>)>,
    /// The sequence of `lastval`, unless only `setval` was called.
    pub last: Option<Oid>,
}

/// A connection's side of a [`Draws`]. If it is dropped before the values were read, they are lost.
struct OpenDraws(Arc<Draws>);

#[derive(Default)]
pub(super) struct SequenceState {
    open: Option<OpenDraws>,
    /// Those whose values have been asked for, each with whether the values are discarded afterwards.
    closing: Vec<(OpenDraws, bool)>,
    /// The values that earlier clients left. One that is still the same has not been drawn since.
    earlier: Vec<(Oid, i64)>,
    is_discarding: bool,
}

impl Draws {
    /// `None` while the values are still on the connection.
    pub fn outcome(&self) -> Option<&Drawn> {
        self.outcome.get()
    }

    /// What stands for the values if they cannot be read.
    pub fn lost(&self) -> Drawn {
        let sequences = self.sequences.lock();
        Drawn { values: sequences.iter().map(|&sequence| (sequence, None)).collect(), last: sequences.last().copied() }
    }

    /// Adds sequences that the client may draw from. Returns false if `catalog` may name them differently.
    pub fn extend(&self, sequences: &[Oid], catalog: &Catalog) -> bool {
        let mut known = self.sequences.lock();
        for sequence in sequences {
            if !known.contains(sequence) {
                if catalog.generation != self.catalog.generation {
                    return false;
                }
                known.push(*sequence);
            }
        }
        true
    }

    fn query(&self) -> String {
        let name =
            |&oid: &Oid| quote::literal(&self.catalog.relation_by_oid(oid).map(|it| it.sql()).unwrap_or_default());
        let names: Vec<_> = self.sequences.lock().iter().map(name).collect();
        format!("SELECT 'draws {}', shardwire.drawn(ARRAY[{}]::pg_catalog.text[])", self.mark, names.join(", "))
    }

    /// Reads the result of `shardwire.drawn`.
    fn read(&self, text: &str, earlier: &[(Oid, i64)]) -> Drawn {
        let used = self.sequences.lock().clone().into_iter().zip(text.split(' ')).filter(|(_, word)| *word != "-");
        let mut values: Vec<_> = used.map(|(sequence, word)| (sequence, word.parse().ok())).collect();
        values.retain(|&(sequence, value)| !value.is_some_and(|value| earlier.contains(&(sequence, value))));
        let lastval = text.rsplit(' ').next().filter(|word| *word != "-").map(|word| word.parse().ok());
        let last = values.iter().find(|(_, value)| Some(*value) == lastval).map(|&(sequence, _)| sequence);
        Drawn { values, last }
    }
}

impl OpenDraws {
    /// Whether the client has neither left nor read the values already.
    fn is_wanted(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

impl Drop for OpenDraws {
    fn drop(&mut self) {
        self.0.outcome.get_or_init(|| self.0.lost());
    }
}

impl Connection {
    /// The client's use of sequences that is going on here, if any.
    #[inline]
    pub fn draws(&self) -> Option<&Arc<Draws>> {
        self.sequences.open.as_ref().map(|open| &open.0)
    }

    /// Whether a client waits for values that have been asked for.
    pub fn is_closing_draws(&self) -> bool {
        !self.sequences.closing.is_empty()
    }

    /// Starts a client's use of these sequences. With `keeps_caches`, earlier values are not discarded if they are known,
    /// since that would waste the values that a sequence with `CACHE` has reserved.
    pub fn open_draws(
        &mut self,
        client: u64,
        sequences: Vec<Oid>,
        catalog: &Arc<Catalog>,
        keeps_caches: bool,
    ) -> Arc<Draws> {
        if keeps_caches && self.sequence_owner != SequenceOwner::Unknown {
            self.close_draws();
        } else {
            self.discard_sequences();
        }
        let draws = Arc::new(Draws {
            mark: rand::random(),
            client,
            is_exclusive: self.sequence_owner == SequenceOwner::Nobody,
            catalog: Arc::clone(catalog),
            sequences: Mutex::new(sequences),
            outcome: OnceLock::new(),
        });
        self.sequence_owner = SequenceOwner::Marked(draws.mark);
        self.sequences.open = Some(OpenDraws(Arc::clone(&draws)));
        draws
    }

    /// Queues the query that hands a client its values.
    pub fn close_draws(&mut self) {
        let Some(open) = self.sequences.open.take() else { return };
        if open.is_wanted() || open.0.catalog.has_cached_sequences() {
            self.queue_preface(&[&open.0.query()]);
            self.sequences.closing.push((open, false));
        } else {
            self.sequence_owner = SequenceOwner::Unknown;
        }
    }

    /// Like [`Self::close_draws`], and then has the connection forget the values.
    pub fn discard_sequences(&mut self) {
        match self.sequences.open.take().filter(OpenDraws::is_wanted) {
            Some(open) => {
                self.queue_preface(&[&open.0.query(), DISCARD]);
                self.sequences.closing.push((open, true));
            }
            None if self.sequence_owner == SequenceOwner::Nobody => return,
            None => self.queue_preface(&[DISCARD]),
        }
        if let Some((_, discards)) = self.sequences.closing.last_mut() {
            *discards = true;
        } else {
            self.sequences.earlier.clear();
        }
        (self.sequence_owner, self.sequences.is_discarding) = (SequenceOwner::Nobody, true);
    }

    /// Reads the values of the open draws, and leaves them open.
    pub async fn read_draws(&mut self) -> Result<Drawn> {
        let Some(draws) = self.draws().cloned() else { return Ok(Drawn::default()) };
        if self.is_idle() {
            self.query(&draws.query(), ReplyAction::Keep);
        } else {
            self.send(&Request::new(&draws.query()));
        }
        let text = Reply::text_rows(&self.replies().await?)?.pop().and_then(|mut row| row.pop()?);
        Ok(text.map_or_else(|| draws.lost(), |text| draws.read(&text, &self.sequences.earlier)))
    }

    /// Whether [`SequenceState::follow`] must see the frames that arrive.
    #[inline]
    pub(super) fn follows_sequences(&self) -> bool {
        self.sequences.is_discarding || !self.sequences.closing.is_empty()
    }
}

impl SequenceState {
    /// Looks at a frame for the replies to the queries above. Returns false if one of those may have failed.
    pub(super) fn follow(&mut self, frame: &[u8], action: ReplyAction) -> bool {
        match frame {
            [b'D', ..] if action == ReplyAction::Swallow => self.take_values(frame),
            [b'C', ..] if frame.ends_with(b"DISCARD SEQUENCES\0") => self.is_discarding = false,
            [b'E', ..] => {
                (self.closing, self.is_discarding) = (Vec::new(), false);
                self.open = None;
                return false;
            }
            _ => {}
        }
        true
    }

    fn take_values(&mut self, frame: &[u8]) {
        let row = backend::row_text(frame).unwrap_or_default();
        let [Some(label), Some(text)] = &row[..] else { return };
        let mark = label.strip_prefix("draws ").and_then(|mark| mark.parse().ok());
        let Some(at) = self.closing.iter().position(|(open, _)| Some(open.0.mark) == mark) else { return };
        let (open, discards) = self.closing.remove(at);
        let drawn = &open.0.outcome.get_or_init(|| open.0.read(text, &self.earlier)).values;
        self.earlier.retain(|(sequence, _)| !discards && drawn.iter().all(|(changed, _)| changed != sequence));
        self.earlier
            .extend(drawn.iter().filter(|_| !discards).filter_map(|&(sequence, value)| Some((sequence, value?))));
    }
}
