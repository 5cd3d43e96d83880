//! Who waits for whom, over all shards. The choice of victims depends on the graph alone, so routers agree on it.

use std::collections::{HashMap, HashSet};
use std::fmt;

use shardwire_base::placement::ShardId;
use shardwire_cluster::pool::Backend;

/// A transaction over several shards is identified by the backend of its first connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Wait {
    pub waiter: Backend,
    pub blocker: Backend,
    pub shard: ShardId,
    /// When the wait began, in microseconds by that shard's clock. It tells two waits apart, and orders them.
    pub since: i64,
}

#[derive(Default)]
pub struct WaitGraph {
    pub waits: HashSet<Wait>,
    /// Transactions that hold several shards. Only these are sure to belong to a router, so only these are victims.
    pub spanning: HashSet<Backend>,
}

pub struct Victim {
    pub transaction: Backend,
    cycle: Vec<Wait>,
}

type WaitsByWaiter = HashMap<Backend, Vec<Wait>>;

impl WaitGraph {
    pub fn common_with(&self, other: &Self) -> Self {
        Self { waits: &self.waits & &other.waits, spanning: &self.spanning & &other.spanning }
    }

    /// Adds transactions to the graph in the order in which they began to wait; one that closes a cycle is a victim. A
    /// later waiter thus never changes whether an earlier one is a victim, whenever a router reads the graph.
    pub fn victims(&self) -> Vec<Victim> {
        let mut all = WaitsByWaiter::new();
        for wait in &self.waits {
            all.entry(wait.waiter).or_default().push(*wait);
        }
        let (mut candidates, rest): (Vec<_>, Vec<_>) =
            all.into_iter().partition(|(waiter, _)| self.spanning.contains(waiter));
        candidates.sort_by_key(|(waiter, waits)| (waits.iter().map(|wait| wait.since).max(), *waiter));

        let mut added = WaitsByWaiter::from_iter(rest);
        let mut victims = Vec::new();
        for (transaction, waits) in candidates {
            let shards: HashSet<ShardId> = waits.iter().map(|wait| wait.shard).collect();
            added.insert(transaction, waits);
            let Some(cycle) = cycle_through(transaction, &added, None) else { continue };
            // Postgres breaks a cycle within one shard by itself, and may choose another member.
            if shards.into_iter().all(|shard| cycle_through(transaction, &added, Some(shard)).is_none()) {
                victims.push(Victim { transaction, cycle });
            }
            added.remove(&transaction);
        }
        victims
    }
}

fn cycle_through(start: Backend, waits: &WaitsByWaiter, only_on: Option<ShardId>) -> Option<Vec<Wait>> {
    let mut reached_by: HashMap<Backend, Wait> = HashMap::new();
    let mut frontier = vec![start];
    while !reached_by.contains_key(&start) {
        for wait in waits.get(&frontier.pop()?).into_iter().flatten() {
            if only_on.is_none_or(|shard| shard == wait.shard) && !reached_by.contains_key(&wait.blocker) {
                reached_by.insert(wait.blocker, *wait);
                frontier.push(wait.blocker);
            }
        }
    }
    let earlier = |wait: &Wait| reached_by.get(&wait.waiter).copied().filter(|_| wait.waiter != start);
    let mut cycle: Vec<Wait> = std::iter::successors(reached_by.get(&start).copied(), earlier).collect();
    cycle.reverse();
    Some(cycle)
}

impl fmt::Display for Victim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = |Wait { waiter, blocker, shard, .. }: &Wait| {
            format!("The transaction of {waiter} waits on shard {shard} for that of {blocker}.")
        };
        f.write_str(&self.cycle.iter().map(line).collect::<Vec<_>>().join("\n"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn backend(pid: i32) -> Backend {
        Backend { shard: ShardId::HOME, pid }
    }

    /// Each wait is (waiter, blocker, shard), in the order in which they began.
    fn graph(waits: &[(i32, i32, u16)], spanning: &[i32]) -> WaitGraph {
        let wait = |(&(waiter, blocker, shard), since)| Wait {
            waiter: backend(waiter),
            blocker: backend(blocker),
            shard: ShardId(shard),
            since,
        };
        WaitGraph {
            waits: waits.iter().zip(0..).map(wait).collect(),
            spanning: spanning.iter().copied().map(backend).collect(),
        }
    }

    fn victims(graph: &WaitGraph) -> Vec<i32> {
        graph.victims().iter().map(|victim| victim.transaction.pid).collect()
    }

    #[test]
    fn the_wait_that_closed_the_cycle_is_cancelled_and_bystanders_are_not() {
        let graph = graph(&[(2, 3, 0), (3, 1, 1), (1, 2, 2), (4, 1, 1)], &[1, 2, 3, 4]);
        assert_eq!(victims(&graph), [1]);
        let cycle: Vec<_> = graph.victims()[0].cycle.iter().map(|wait| wait.waiter.pid).collect();
        assert_eq!(cycle, [1, 2, 3]);
    }

    #[test]
    fn a_chain_has_no_victim() {
        assert_eq!(victims(&graph(&[(1, 2, 0), (2, 3, 1)], &[1, 2, 3])), [0; 0]);
    }

    #[test]
    fn a_cycle_within_one_shard_is_left_to_postgres() {
        assert_eq!(victims(&graph(&[(1, 2, 1), (2, 1, 1)], &[1, 2])), [0; 0]);
    }

    #[test]
    fn a_member_that_no_router_may_own_is_spared() {
        assert_eq!(victims(&graph(&[(1, 2, 0), (2, 3, 1), (3, 1, 1)], &[1, 2])), [2]);
    }

    #[test]
    fn one_victim_serves_two_cycles_and_separate_cycles_get_one_each() {
        assert_eq!(victims(&graph(&[(1, 2, 0), (2, 1, 1), (2, 3, 2), (3, 2, 0)], &[1, 2, 3])), [2]);
        assert_eq!(victims(&graph(&[(1, 2, 0), (2, 1, 1), (3, 4, 0), (4, 3, 1)], &[1, 2, 3, 4])), [2, 4]);
    }

    #[test]
    fn a_wait_that_ended_and_began_again_confirms_nothing() {
        let first = graph(&[(1, 2, 0), (2, 1, 1)], &[1, 2]);
        let second = graph(&[(1, 2, 0), (9, 8, 0), (2, 1, 1)], &[1, 2]);
        assert_eq!(victims(&first.common_with(&second)), [0; 0]);
    }
}
