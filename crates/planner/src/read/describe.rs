//! How the plan of a read shows itself, and what it weighs.

use super::{Finish, InitPlans, Input, Merge, Number, Read, Size, Step};
use crate::{Arguments, Footprint, Outline, shard_list};
use shardwire_base::placement::ShardMap;

struct Viewer<'v> {
    arguments: &'v Arguments<'v>,
    map: &'v ShardMap,
    /// Lines to show under the node that runs this SQL.
    notes: &'v dyn Fn(&str) -> Vec<String>,
}

impl Read {
    pub fn outline(&self, arguments: &Arguments, map: &ShardMap, notes: &dyn Fn(&str) -> Vec<String>) -> Outline {
        Viewer { arguments, map, notes }.read(self)
    }

    pub fn weight(&self) -> usize {
        let step = match &self.step {
            Step::Merge(merge) => 2 * merge.sql.len() + merge.footprint.weight(),
            Step::Finish(last) => last.sql.len() + last.inputs.iter().map(Input::weight).sum::<usize>(),
        };
        size_of::<Self>() + self.sql.len() + self.footprint.weight() + self.prelude.weight() + step
    }
}

impl Finish {
    /// One for each thing that is fetched first.
    pub fn outlines(&self, arguments: &Arguments, map: &ShardMap) -> Vec<Outline> {
        let viewer = Viewer { arguments, map, notes: &|_| Vec::new() };
        let inputs = Input::needed(&self.inputs).into_iter().map(|at| viewer.input(&self.inputs, at));
        viewer.prelude(&self.prelude).into_iter().chain(inputs).collect()
    }

    pub fn weight(&self) -> usize {
        let inputs: usize = self.inputs.iter().map(Input::weight).sum();
        size_of::<Self>() + self.sql.len() + 2 * self.sources.weight() + self.prelude.weight() + inputs
    }
}

impl Input {
    fn weight(&self) -> usize {
        const COLUMN_WEIGHT: usize = 128;
        size_of::<Self>()
            + 2 * self.sql.len()
            + self.footprint.weight()
            + COLUMN_WEIGHT * self.transport.formats().len()
    }
}

impl InitPlans {
    fn weight(&self) -> usize {
        self.subqueries.iter().map(|subquery| subquery.read.weight()).chain(self.checks.iter().map(String::len)).sum()
    }
}

impl Viewer<'_> {
    fn read(&self, read: &Read) -> Outline {
        if read.shards(self.arguments, self.map).len() <= 1 {
            return self.on_shards("Relay", &read.sql, &read.footprint);
        }
        let (outline, inputs) = match &read.step {
            Step::Merge(merge) => (self.merge(merge), Vec::new()),
            Step::Finish(last) => {
                let site = if last.footprint.needs_home { "the home shard" } else { "one shard" };
                let outline =
                    Outline::new(format!("Finish on {site}")).detail("SQL", shortened(&last.sql, &last.inputs));
                (
                    outline.notes((self.notes)(&last.sql)),
                    Input::needed(&last.inputs).into_iter().map(|at| self.input(&last.inputs, at)).collect(),
                )
            }
        };
        self.prelude(&read.prelude).into_iter().chain(inputs).fold(outline, Outline::child)
    }

    fn prelude(&self, prelude: &InitPlans) -> Vec<Outline> {
        let clock = prelude.reads_clock.then(|| Outline::new("Read the clock once"));
        let subqueries = prelude
            .subqueries
            .iter()
            .map(|first| Outline::new("Subquery, sent to the shards").child(self.read(&first.read)));
        clock.into_iter().chain(subqueries).collect()
    }

    fn merge(&self, merge: &Merge) -> Outline {
        let number = |number| match number {
            Number::Constant(value) => value.to_string(),
            Number::Parameter(at) => format!("${}", at + 1),
            Number::Computed(at) => format!("${}[1]", at + 1),
        };
        let title = if merge.hidden == 0 { "Concatenate" } else { "Merge in order" };
        let outline = self.on_shards(title, &merge.sql, &merge.footprint);
        outline.details("Offset", merge.offset.map(number)).details("Limit", merge.limit.map(number))
    }

    fn input(&self, inputs: &[Input], at: usize) -> Outline {
        let Input { sql, footprint, filters, .. } = &inputs[at];
        let narrowed = filters.iter().map(|filter| {
            let effect = if filter.key.is_some() { "rows and shards" } else { "rows" };
            format!("{effect}, by column {} of input {} if that is the smaller", filter.column + 1, filter.input + 1)
        });
        self.on_shards(&format!("Gather input {}", at + 1), sql, footprint).details("Narrowed", narrowed)
    }

    fn on_shards(&self, title: &str, sql: &str, footprint: &Footprint) -> Outline {
        Outline::new(format!("{title} on {}", shard_list(&footprint.shards(self.arguments, self.map))))
            .details("Because", footprint.reasons(self.arguments, self.map))
            .detail("SQL", sql)
            .notes((self.notes)(sql))
    }
}

/// The final statement with a short name in place of each input's plumbing.
fn shortened(sql: &str, inputs: &[Input]) -> String {
    let mut sql = sql.to_owned();
    for (at, input) in inputs.iter().enumerate().filter(|(_, input)| input.size != Size::Sample) {
        sql = sql.replacen(&input.stand_in, &format!("<input {}>", at + 1), 1);
    }
    sql
}
