//! Fetches the inputs of the query that combines the shards' results. Small ones go first, so that their values can
//! filter the rest.

use super::Run;
use super::arrays::{self, Arrays};
use super::fan_out::FanOut;
use shardwire_base::error::Result;
use shardwire_base::placement::ShardSet;
use shardwire_base::wire::{Format, Parameter, backend};
use shardwire_planner::read::{Filter, Input, MOST_FILTER_VALUES, Size};
use shardwire_txn::transaction::Transaction;

/// Only this many inputs are compared when choosing the next, so that the total cost stays linear in their number.
const MOST_CONSIDERED: usize = 16;

struct Fetcher<'f> {
    run: &'f Run,
    inputs: &'f [Input],
    /// The arrays of each input that is fetched.
    fetched: Vec<Option<Vec<Parameter>>>,
    /// Each input's row count, capped at the number that is too many to use as a filter.
    counts: Vec<Option<u64>>,
}

impl Run {
    /// Fetches the inputs, and appends their arrays to the parameters.
    pub(super) async fn inputs(&mut self, inputs: &[Input], txn: &mut Transaction) -> Result<()> {
        let mut fetcher =
            Fetcher { run: self, inputs, fetched: vec![None; inputs.len()], counts: vec![None; inputs.len()] };
        let mut waiting = Input::needed(inputs);
        while !waiting.is_empty() {
            let at = waiting.remove(fetcher.choose(&waiting[..waiting.len().min(MOST_CONSIDERED)], txn).await?);
            fetcher.fetched[at] = Some(fetcher.fetch(&inputs[at], txn).await?);
        }
        for (input, arrays) in inputs.iter().zip(fetcher.fetched).filter(|(input, _)| input.size != Size::Sample) {
            self.parameters.extend(arrays.into_iter().flatten());
            self.types.extend(input.transport.array_types());
        }
        Ok(())
    }
}

impl Fetcher<'_> {
    /// Picks the input to fetch next, as a position in `waiting`. Rows are counted only if the inputs could each filter
    /// the other.
    async fn choose(&mut self, waiting: &[usize], txn: &mut Transaction) -> Result<usize> {
        let has_no_better_time =
            |input: &Input| input.filters.iter().all(|filter| self.fetched[filter.input].is_some());
        let is_narrow =
            |input: &Input| input.size == Size::Keyed || input.filters.iter().any(|f| self.values(f).is_some());
        let first = |test: &dyn Fn(&Input) -> bool| waiting.iter().position(|&at| test(&self.inputs[at]));
        if let Some(evident) = first(&has_no_better_time).or_else(|| first(&is_narrow)) {
            return Ok(evident);
        }
        for &at in waiting.iter().filter(|_| self.has_rows()).collect::<Vec<_>>() {
            if self.counts[at].is_none() {
                self.counts[at] = Some(self.count(&self.inputs[at], txn).await?);
            }
        }
        Ok((0..waiting.len()).min_by_key(|&position| self.counts[waiting[position]]).unwrap_or(0))
    }

    /// False for `EXPLAIN` without `ANALYZE`, which fetches nothing.
    fn has_rows(&self) -> bool {
        self.run.trace.as_ref().is_none_or(|trace| trace.runs())
    }

    async fn count(&self, input: &Input, txn: &mut Transaction) -> Result<u64> {
        let sql =
            format!("SELECT count(*) FROM (SELECT FROM ({}) AS part LIMIT {MOST_FILTER_VALUES}) AS first", input.sql);
        let (mut streams, mut total) = (self.open(input, &sql, &[], txn).await?, 0);
        while let Some(row) = streams.next(txn).await? {
            total +=
                backend::row_text(&row)?.iter().flatten().filter_map(|count| count.parse::<u64>().ok()).sum::<u64>();
        }
        streams.finish(txn).await.map(|()| total)
    }

    async fn fetch(&self, input: &Input, txn: &mut Transaction) -> Result<Vec<Parameter>> {
        let mut arrays = Arrays::charged_to(self.run.budget.clone(), &input.transport, txn).await?;
        let (mut streams, mut rows) = (self.open(input, &input.sql, &input.transport.formats(), txn).await?, 0);
        while let Some(row) = streams.next(txn).await? {
            arrays.push(&row)?;
            rows += 1;
        }
        streams.finish(txn).await?;
        // A sample that was cut short lacks values, so it cannot be used as a filter.
        Ok(if input.size == Size::Sample && rows > MOST_FILTER_VALUES { Vec::new() } else { arrays.take() })
    }

    /// Runs `sql` with the input's filters as parameters, on the shards that can hold matching rows.
    async fn open(&self, input: &Input, sql: &str, formats: &[Format], txn: &mut Transaction) -> Result<FanOut> {
        let (mut run, mut shards) = (self.run.clone(), self.run.shards(&input.footprint, txn));
        for filter in &input.filters {
            let (source, values) = (&self.inputs[filter.input].transport, self.values(filter));
            let array = values.as_ref().map(|values| arrays::array_of(source.element_types()[filter.column], values));
            run.parameters.push(Parameter { value: array, format: Format::Binary });
            run.types.push(source.array_types()[filter.column]);
            let Some(((colo, key_type), values)) = filter.key.zip(values) else { continue };
            let owner = |value: &&[u8]| Some(txn.topology().map.shard_of(colo, &key_type.read_binary(value)?));
            if let Some(owners) = values.iter().map(owner).collect::<Option<ShardSet>>() {
                shards = shards.iter().filter(|&shard| owners.contains(shard)).collect();
            }
        }
        FanOut::open(txn, &shards, &run, sql, formats, false).await
    }

    /// The distinct values to filter by. `None` unless the filter's source has been fetched and is small.
    fn values(&self, filter: &Filter) -> Option<Vec<&[u8]>> {
        let array =
            self.fetched[filter.input].as_ref()?.get(filter.column)?.value.as_ref().filter(|_| self.has_rows())?;
        arrays::distinct_values(array, MOST_FILTER_VALUES)
    }
}
