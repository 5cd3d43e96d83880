//! How a plan shows itself: the root, and under each fragment the exchanges that it reads.

use std::collections::BTreeMap;

use super::plan::{Delivery, Exchange, Extent, Fragment, Number, Steps};
use super::{Finish, Matching, Read, Search};
use crate::{Arguments, Outline, shard_list};
use shardwire_base::placement::ShardMap;

/// Deeper exchanges are listed under the root, so that a long chain is not shown by recursion.
const DEEPEST_SHOWN: usize = 40;

/// A part of a plan, known by its address. A read that is relayed goes by its root fragment.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct NodeId(usize);

impl NodeId {
    pub fn of<T>(node: &T) -> Self {
        Self(std::ptr::from_ref(node).addr())
    }
}

/// What `EXPLAIN` learned of a part of a plan by running it.
pub enum Observation {
    Line(String),
    Rows(u64),
}

pub type Observations<'o> = &'o dyn Fn(NodeId) -> Vec<Observation>;

struct Viewer<'v> {
    steps: &'v Steps,
    arguments: &'v Arguments<'v>,
    map: &'v ShardMap,
    observed: Observations<'v>,
    /// The exchanges that are not shown yet, with the number that each is shown under.
    waiting: BTreeMap<usize, &'v Exchange>,
    numbers: BTreeMap<usize, usize>,
}

impl Read {
    pub fn outline(&self, arguments: &Arguments, map: &ShardMap, observed: Observations) -> Outline {
        if self.shards(arguments, map).len() <= 1 {
            let outline = Outline::new(format!("Relay on {}", shard_list(&self.footprint.shards(arguments, map))));
            let outline = outline.details("Because", self.footprint.reasons(arguments, map)).detail("SQL", &self.sql);
            return with_observations(outline, observed(NodeId::of(&self.steps.root)));
        }
        let (root, mut viewer) = (&self.steps.root, Viewer::new(&self.steps, arguments, map, observed));
        let action = match (&root.extent, &root.merge) {
            (None, _) => "Finish",
            (_, Some(merge)) if merge.hidden > 0 => "Merge in order",
            _ => "Concatenate",
        };
        let outline = viewer.fragment(Outline::new(format!("{action} on {}", viewer.place(root))), root);
        viewer.with_inputs(outline)
    }
}

impl Finish {
    /// Adds the statement and what is fetched for it.
    pub fn outline(&self, outline: Outline, arguments: &Arguments, map: &ShardMap, observed: Observations) -> Outline {
        let mut viewer = Viewer::new(&self.steps, arguments, map, observed);
        let outline = viewer.fragment(outline, &self.steps.root);
        viewer.with_inputs(outline)
    }
}

impl<'v> Viewer<'v> {
    fn new(steps: &'v Steps, arguments: &'v Arguments<'v>, map: &'v ShardMap, observed: Observations<'v>) -> Self {
        let waiting = steps.exchanges.iter().map(|(&at, exchange)| (at, exchange)).collect();
        Self { steps, arguments, map, observed, waiting, numbers: steps.exchanges.keys().copied().zip(1..).collect() }
    }

    fn with_inputs(&mut self, mut root: Outline) -> Outline {
        if self.steps.reads_clock {
            root = root.child(Outline::new("Read the clock once"));
        }
        root = self.children(root, &self.steps.root, 0);
        while let Some((at, exchange)) = self.waiting.pop_last() {
            root = root.child(self.exchange(at, exchange, 0));
        }
        root
    }

    fn children(&mut self, mut outline: Outline, fragment: &Fragment, depth: usize) -> Outline {
        for at in fragment.dependencies().into_iter().filter(|_| depth < DEEPEST_SHOWN) {
            if let Some(exchange) = self.waiting.remove(&at) {
                outline = outline.child(self.exchange(at, exchange, depth + 1));
            }
        }
        outline
    }

    fn exchange(&mut self, at: usize, exchange: &Exchange, depth: usize) -> Outline {
        let action = match exchange.delivery {
            Delivery::All if self.steps.readers(exchange).any(|reader| reader.extent.is_some()) => "Broadcast",
            Delivery::All => "Gather",
            Delivery::ByKey(_) => "Repartition",
            Delivery::Back => "Materialize",
        };
        let mut outline =
            Outline::new(format!("{action} input {} on {}", self.numbers[&at], self.place(&exchange.source)));
        if let Delivery::ByKey(key) = exchange.delivery {
            let key = exchange.keys[key];
            outline = outline
                .detail("By", format!("column {}, as a key of {}", key.column + 1, self.map.colo_name(key.colo)));
        }
        if let Some(rows) = exchange.source.estimated_rows {
            outline = outline.count("Estimated Rows", rows.round() as u64);
        }
        let outline = self.fragment(outline, &exchange.source);
        self.children(outline, &exchange.source, depth)
    }

    fn place(&self, fragment: &Fragment) -> String {
        match &fragment.extent {
            Some(extent) => shard_list(&extent.shards(self.arguments, self.map, &|_, _| None)),
            None if self.steps.finishes_at_home => "the home shard".into(),
            None => "one shard".into(),
        }
    }

    fn fragment(&self, outline: Outline, fragment: &Fragment) -> Outline {
        let mut reasons = Vec::new();
        let mut explain = |part: &Extent| match part {
            Extent::Tables(footprint) => reasons.extend(footprint.reasons(self.arguments, self.map)),
            Extent::Owners { exchange, .. } => {
                reasons.push(format!("only the owners of the keys in input {} run it", self.numbers[exchange]))
            }
            _ => {}
        };
        fragment.extent.iter().for_each(|extent| extent.each(&mut explain));
        reasons.dedup();
        let input = |at: usize| format!("<input {}>", self.numbers[&at]);
        let searched = |Search { input, key, value, matching }: &Search| {
            let relation = match matching {
                Matching::Equal => "=",
                Matching::Next => "just above",
                Matching::Previous => "just below",
            };
            format!("<input {} with {key} {relation} {value}>", self.numbers[input])
        };
        let number = |number| match number {
            Number::Constant(value) => value.to_string(),
            Number::Parameter(at) => format!("${}", at + 1),
            Number::Input(at) => input(at),
        };
        let merge = fragment.merge.as_ref();
        let outline = outline
            .details("Because", reasons)
            .details("With the rights of", fragment.role.clone())
            .detail("SQL", fragment.sql.print("<rows>", |at, search| search.map_or_else(|| input(at), searched)))
            .details("Offset", merge.and_then(|merge| merge.offset).map(number))
            .details("Limit", merge.and_then(|merge| merge.limit).map(number));
        with_observations(outline, (self.observed)(NodeId::of(fragment)))
    }
}

pub(crate) fn with_observations(outline: Outline, observed: Vec<Observation>) -> Outline {
    observed.into_iter().fold(outline, |outline, observation| match observation {
        Observation::Line(line) => outline.notes([line]),
        Observation::Rows(rows) => outline.count("Actual Rows", rows),
    })
}
