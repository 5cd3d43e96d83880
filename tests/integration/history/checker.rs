//! Finds what no single Postgres could have shown, in the manner of Jepsen's Elle.
//!
//! A key's final list is the order of its writes. From that follow Adya's dependencies between transactions: one
//! overwrote another, read from it, or missed its write. At every level there must be an order of commits in which each
//! snapshot is a prefix. `SERIALIZABLE` also needs an order in which the transactions could have run one at a time.

use std::collections::{BTreeSet, HashMap};

use super::graph::{Edge, cycles};
use super::record::{Element, History, Key, Level, Outcome, Step};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// A committed append is missing, or only some of a transaction's are stored.
    LostWrite,
    /// An element is stored twice, or its transaction failed, or nobody appended it.
    PhantomWrite,
    /// A read is not a prefix of the final list. It may have seen an append that was rolled back.
    DirtyRead,
    /// A read saw one of a transaction's appends to a key, and not its later ones.
    IntermediateRead,
    /// A transaction did not see its own append.
    MissedOwnWrite,
    /// A transaction saw part of another and missed the rest, or overwrote what it had not seen.
    FracturedRead,
    /// No order of commits explains the snapshots and row locks.
    NoCommitOrder,
    /// Write skew, and the like.
    NotSerializable,
}

#[derive(Debug)]
pub struct Anomaly {
    pub kind: Kind,
    pub explanation: String,
}

/// Another transaction that one of a transaction's steps saw or missed.
struct Witness {
    step: usize,
    other: usize,
    key: Key,
}

struct Checker<'a> {
    history: &'a History,
    writers: HashMap<Element, usize>,
    /// Where each element stands in its key's final list.
    positions: HashMap<(Key, Element), usize>,
    anomalies: Vec<Anomaly>,
    commit_order: Vec<Edge>,
    serial_order: Vec<Edge>,
}

pub fn check(history: &History) -> Vec<Anomaly> {
    let mut checker = Checker::new(history);
    let committed = checker.committed();
    let mut last_writers = HashMap::new();
    for id in committed {
        let transaction = &history.transactions[id];
        checker.add_dependencies(id, last_writers.get(&transaction.client).copied());
        if transaction.outcome == Outcome::Committed && transaction.appends().next().is_some() {
            last_writers.insert(transaction.client, id);
        }
    }
    let Checker { mut anomalies, commit_order, serial_order, .. } = checker;
    let (loops, commit_order): (Vec<_>, Vec<_>) = commit_order.into_iter().partition(|edge| edge.from == edge.to);
    anomalies.extend(loops.iter().map(|edge| explain(Kind::FracturedRead, &[edge])));
    let count = history.transactions.len();
    anomalies.extend(cycles(count, &commit_order).iter().map(|cycle| explain(Kind::NoCommitOrder, cycle)));
    if history.level == Level::Serializable {
        anomalies.extend(cycles(count, &serial_order).iter().map(|cycle| explain(Kind::NotSerializable, cycle)));
    }
    anomalies
}

fn explain(kind: Kind, cycle: &[&Edge]) -> Anomaly {
    let steps: Vec<_> = cycle.iter().map(|edge| format!("T{} < T{}: {}", edge.from, edge.to, edge.reason)).collect();
    Anomaly { kind, explanation: steps.join("; ") }
}

impl<'a> Checker<'a> {
    fn new(history: &'a History) -> Self {
        let appends = history.transactions.iter().enumerate();
        let writers = appends.flat_map(|(id, it)| it.appends().map(move |(_, element)| (element, id))).collect();
        let (positions, anomalies, commit_order, serial_order) = Default::default();
        let mut checker = Self { history, writers, positions, anomalies, commit_order, serial_order };
        for (key, (_, list)) in history.keys.iter().enumerate() {
            for (at, &element) in list.iter().enumerate() {
                let writer = checker.writers.get(&element).map(|&id| &history.transactions[id]);
                let is_due = writer.is_some_and(|it| it.appends().any(|append| append == (key, element)));
                if checker.positions.insert((key, element), at).is_some() || !is_due {
                    checker.report(Kind::PhantomWrite, format!("key {key} holds {element} once too often"));
                }
            }
        }
        checker
    }

    fn report(&mut self, kind: Kind, explanation: String) {
        self.anomalies.push(Anomaly { kind, explanation });
    }

    /// The transactions that took effect. One whose outcome is unknown did if its appends are stored.
    fn committed(&mut self) -> Vec<usize> {
        let mut committed = Vec::new();
        for (id, transaction) in self.history.transactions.iter().enumerate() {
            let all = transaction.appends().count();
            let stored = transaction.appends().filter(|append| self.positions.contains_key(append)).count();
            match transaction.outcome {
                Outcome::Failed | Outcome::Unknown if stored == 0 => {}
                Outcome::Failed => self.report(Kind::PhantomWrite, format!("T{id} failed, and its appends are stored")),
                _ if stored == all => committed.push(id),
                _ => self.report(Kind::LostWrite, format!("{stored} of the {all} appends of T{id} are stored")),
            }
        }
        committed
    }

    /// The transaction that appended a key's element at this position.
    fn writer(&self, key: Key, at: usize) -> Option<usize> {
        self.writers.get(self.history.keys[key].1.get(at)?).copied()
    }

    /// `previous` is the client's last transaction that committed a write.
    fn add_dependencies(&mut self, id: usize, previous: Option<usize>) {
        let (mut seen, mut missed, mut own) = (Vec::new(), Vec::new(), HashMap::new());
        for (step, action) in self.history.transactions[id].steps.iter().enumerate() {
            let (lengths, locks) = match action {
                Step::Append { keys, element } => {
                    own.extend(keys.iter().map(|&key| (key, *element)));
                    (keys.iter().map(|&key| (key, self.positions[&(key, *element)])).collect(), true)
                }
                Step::Read { lists, locks } => {
                    let valid = lists.iter().filter(|(key, list)| self.check_read(id, *key, list, own.get(key)));
                    (valid.map(|(key, list)| (*key, list.len())).collect::<Vec<_>>(), *locks)
                }
            };
            for (key, length) in lengths {
                let witness =
                    |at| self.writer(key, at).filter(|&other| other != id).map(|other| Witness { step, other, key });
                let (last, next) = (length.checked_sub(1).and_then(witness), witness(length));
                if let Some(Witness { other, .. }) = last {
                    self.order(other, id, true, format!("T{id} read or overwrote its key {key}"));
                }
                if let Some(Witness { other, .. }) = next {
                    let verb = if locks { "locked" } else { "read" };
                    self.order(id, other, locks, format!("T{id} {verb} key {key} before T{other} wrote it"));
                }
                seen.extend(last);
                missed.extend(next.filter(|_| !locks));
            }
        }
        for missed in &missed {
            self.add_snapshot(id, &seen, missed, previous);
        }
    }

    fn order(&mut self, from: usize, to: usize, orders_commits: bool, reason: String) {
        let edge = Edge { from, to, reason };
        self.commit_order.extend(orders_commits.then(|| edge.clone()));
        self.serial_order.push(edge);
    }

    /// Returns whether the list is one that the key has had.
    fn check_read(&mut self, id: usize, key: Key, list: &[Element], own: Option<&Element>) -> bool {
        if !self.history.keys[key].1.starts_with(list) {
            self.report(Kind::DirtyRead, format!("T{id} read {list:?} from key {key}"));
            return false;
        }
        let last = list.len().checked_sub(1).and_then(|at| self.writer(key, at));
        if own.is_some_and(|own| list.last() != Some(own)) {
            self.report(Kind::MissedOwnWrite, format!("T{id} read {list:?} from key {key}"));
        } else if last.is_some_and(|last| last != id && self.writer(key, list.len()) == Some(last)) {
            self.report(Kind::IntermediateRead, format!("T{id} read {list:?} from key {key}"));
        }
        true
    }

    /// What a snapshot holds was committed before what it lacks.
    fn add_snapshot(&mut self, id: usize, seen: &[Witness], missed: &Witness, previous: Option<usize>) {
        let Witness { other: to, key, .. } = *missed;
        let is_per_statement = self.history.level == Level::ReadCommitted;
        for seen in seen.iter().filter(|seen| !is_per_statement || seen.step <= missed.step) {
            // The one forced difference: shards take their snapshots a moment apart, and a commit on a single shard
            // does not wait for that.
            let is_same_snapshot = !is_per_statement || seen.step == missed.step;
            if is_same_snapshot && self.only_shard(seen.other).zip(self.only_shard(to)).is_some_and(|(a, b)| a != b) {
                continue;
            }
            let reason = format!(
                "T{id} saw the first on key {} in step {}, and missed the second on key {key} in step {}",
                seen.key, seen.step, missed.step
            );
            self.commit_order.push(Edge { from: seen.other, to, reason });
        }
        if let Some(from) = previous {
            let reason =
                format!("T{id} began after its client committed the first, and missed the second on key {key}");
            self.commit_order.push(Edge { from, to, reason });
        }
    }

    /// The shard that a transaction wrote, if it wrote only one.
    fn only_shard(&self, id: usize) -> Option<usize> {
        let shards: BTreeSet<_> =
            self.history.transactions[id].appends().map(|(key, _)| self.history.keys[key].0).collect();
        shards.first().copied().filter(|_| shards.len() == 1)
    }
}
