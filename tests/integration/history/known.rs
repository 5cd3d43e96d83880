//! The checker itself, on small histories whose anomalies are known.

use super::checker::Kind::{self, *};
use super::checker::check;
use super::record::Level::{self, *};
use super::record::{Element, History, Key, Outcome, Step, Transaction};

/// Keys 0 and 2 lie on one shard, and key 1 on another.
fn anomalies(level: Level, lists: &[&[Element]], transactions: &[Transaction]) -> Vec<Kind> {
    let keys = lists.iter().enumerate().map(|(key, list)| (key % 2, list.to_vec())).collect();
    let mut kinds: Vec<_> =
        check(&History { level, transactions: transactions.to_vec(), keys }).iter().map(|it| it.kind).collect();
    kinds.dedup();
    kinds
}

fn by(client: usize, steps: &[Step]) -> Transaction {
    Transaction { client, steps: steps.to_vec(), outcome: Outcome::Committed }
}

fn append(keys: &[Key], element: Element) -> Step {
    Step::Append { keys: keys.to_vec(), element }
}

fn read(lists: &[(Key, &[Element])]) -> Step {
    Step::Read { lists: lists.iter().map(|(key, list)| (*key, list.to_vec())).collect(), locks: false }
}

fn lock(key: Key, list: &[Element]) -> Step {
    Step::Read { lists: vec![(key, list.to_vec())], locks: true }
}

#[test]
fn a_serial_history_has_no_anomaly() {
    let history = [
        by(0, &[append(&[0, 1], 1), read(&[(0, &[1])])]),
        by(1, &[lock(0, &[1]), append(&[1], 2), append(&[1], 3)]),
        by(0, &[read(&[(0, &[1]), (1, &[1, 2, 3])])]),
    ];
    for level in Level::ALL {
        assert_eq!(anomalies(level, &[&[1], &[1, 2, 3]], &history), []);
    }
}

#[test]
fn what_is_stored_must_agree_with_what_clients_were_told() {
    let told = |outcome, lists: &[&[Element]]| {
        anomalies(ReadCommitted, lists, &[Transaction { outcome, ..by(0, &[append(&[0, 1], 1)]) }])
    };
    assert_eq!(told(Outcome::Committed, &[&[], &[]]), [LostWrite]);
    assert_eq!(told(Outcome::Committed, &[&[1, 1], &[1]]), [PhantomWrite]);
    assert_eq!(told(Outcome::Failed, &[&[1], &[1]]), [PhantomWrite]);
    assert_eq!(told(Outcome::Unknown, &[&[1], &[]]), [LostWrite]);
    assert_eq!(told(Outcome::Unknown, &[&[1], &[1]]), []);
    assert_eq!(told(Outcome::Unknown, &[&[], &[]]), []);
}

#[test]
fn reads_of_uncommitted_and_own_writes_are_checked() {
    let failed = Transaction { outcome: Outcome::Failed, ..by(0, &[append(&[0], 1)]) };
    assert_eq!(anomalies(ReadCommitted, &[&[]], &[failed, by(1, &[read(&[(0, &[1])])])]), [DirtyRead]);
    let history = [by(0, &[append(&[0], 1), append(&[0], 2)]), by(1, &[read(&[(0, &[1])])])];
    assert_eq!(anomalies(ReadCommitted, &[&[1, 2]], &history), [IntermediateRead, FracturedRead]);
    assert_eq!(anomalies(ReadCommitted, &[&[1]], &[by(0, &[append(&[0], 1), read(&[(0, &[])])])]), [MissedOwnWrite]);
    let history = [by(0, &[append(&[0], 1)]), by(0, &[read(&[(0, &[])])])];
    assert_eq!(anomalies(ReadCommitted, &[&[1]], &history), [FracturedRead]);
}

#[test]
fn writes_and_reads_in_a_circle_are_forbidden_at_every_level() {
    let history = [by(0, &[append(&[0, 1], 1)]), by(1, &[append(&[0, 1], 2)])];
    assert_eq!(anomalies(ReadCommitted, &[&[1, 2], &[2, 1]], &history), [NoCommitOrder]);
    let history = [by(0, &[append(&[0], 1), read(&[(1, &[2])])]), by(1, &[append(&[1], 2), read(&[(0, &[1])])])];
    assert_eq!(anomalies(ReadCommitted, &[&[1], &[2]], &history), [NoCommitOrder]);
}

#[test]
fn read_committed_may_see_more_in_a_later_statement_and_never_less() {
    let with = |level, steps: &[Step]| anomalies(level, &[&[1], &[1]], &[by(0, &[append(&[0, 1], 1)]), by(1, steps)]);
    assert_eq!(with(ReadCommitted, &[read(&[(0, &[1]), (1, &[])])]), [FracturedRead]);
    assert_eq!(with(ReadCommitted, &[lock(0, &[1]), read(&[(1, &[])])]), [FracturedRead]);
    assert_eq!(with(ReadCommitted, &[read(&[(1, &[])]), read(&[(0, &[1])])]), []);
    assert_eq!(with(RepeatableRead, &[read(&[(1, &[])]), read(&[(0, &[1])])]), [FracturedRead]);
}

#[test]
fn a_lost_update_needs_read_committed_and_no_row_lock() {
    let after =
        |level, first| anomalies(level, &[&[1, 2]], &[by(0, &[append(&[0], 1)]), by(1, &[first, append(&[0], 2)])]);
    assert_eq!(after(ReadCommitted, read(&[(0, &[])])), []);
    assert_eq!(after(ReadCommitted, lock(0, &[])), [NoCommitOrder]);
    assert_eq!(after(RepeatableRead, read(&[(0, &[])])), [FracturedRead]);
}

#[test]
fn only_serializable_forbids_write_skew() {
    let history = [by(0, &[read(&[(1, &[])]), append(&[0], 1)]), by(1, &[read(&[(0, &[])]), append(&[1], 2)])];
    assert_eq!(anomalies(RepeatableRead, &[&[1], &[2]], &history), []);
    assert_eq!(anomalies(Serializable, &[&[1], &[2]], &history), [NotSerializable]);
}

#[test]
fn a_long_fork_is_forced_only_between_single_shard_commits_on_different_shards() {
    let fork = |level, second: &[Key]| {
        let key = second[0];
        let readers = [by(2, &[read(&[(0, &[1]), (key, &[])])]), by(3, &[read(&[(0, &[]), (key, &[2])])])];
        let lists = [1, 2].map(|key| if second.contains(&key) { &[2][..] } else { &[] });
        let history = [[by(0, &[append(&[0], 1)]), by(1, &[append(second, 2)])], readers].concat();
        anomalies(level, &[&[1], lists[0], lists[1]], &history)
    };
    assert_eq!(fork(RepeatableRead, &[1]), []);
    assert_eq!(fork(RepeatableRead, &[2]), [NoCommitOrder]);
    assert_eq!(fork(RepeatableRead, &[1, 2]), [NoCommitOrder]);
    assert_eq!(fork(Serializable, &[1]), [NotSerializable]);
}
