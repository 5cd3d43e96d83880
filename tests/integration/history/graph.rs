//! Constraints of the form "this transaction comes before that one", and the cycles that make them impossible.

#[derive(Clone, Debug)]
pub struct Edge {
    pub from: usize,
    pub to: usize,
    pub reason: String,
}

/// Cycles with no transaction in common. There are none only if the graph has no cycle at all.
pub fn cycles(transactions: usize, edges: &[Edge]) -> Vec<Vec<&Edge>> {
    let (mut incoming, mut outgoing) = (vec![Vec::new(); transactions], vec![Vec::new(); transactions]);
    for edge in edges {
        incoming[edge.to].push(edge);
        outgoing[edge.from].push(edge.to);
    }
    let mut waiting: Vec<usize> = incoming.iter().map(Vec::len).collect();
    let mut removable: Vec<usize> = (0..transactions).filter(|&node| waiting[node] == 0).collect();
    let (mut is_removed, mut found) = (vec![false; transactions], Vec::new());
    loop {
        while let Some(node) = removable.pop() {
            if !std::mem::replace(&mut is_removed[node], true) {
                for &next in &outgoing[node] {
                    waiting[next] -= 1;
                    removable.extend((waiting[next] == 0).then_some(next));
                }
            }
        }
        let Some(start) = is_removed.iter().position(|&is_removed| !is_removed) else { return found };
        // Each node that is left has a predecessor that is left, so a walk backward must come round.
        let (mut path, mut node) = (Vec::<&Edge>::new(), start);
        while path.iter().all(|edge| edge.to != node) {
            let left = incoming[node].iter().filter(|edge| !is_removed[edge.from]);
            let closes = |edge: &&&Edge| edge.from == node || path.iter().any(|known| known.to == edge.from);
            let edge = *left.clone().find(closes).or(left.min_by_key(|edge| edge.from)).unwrap();
            path.push(edge);
            node = edge.from;
        }
        let cycle: Vec<_> = path.into_iter().skip_while(|edge| edge.to != node).collect();
        removable.extend(cycle.iter().map(|edge| edge.to));
        found.push(cycle.into_iter().rev().collect());
    }
}
