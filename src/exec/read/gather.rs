//! Fetches what a statement needs before it can run, and adds it to the statement's parameters.

use super::Run;
use super::arrays::{self, Arrays};
use super::budget::Budget;
use super::fan_out::FanOut;
use crate::error::{Error, Result};
use crate::exec::shard_rows::ShardRows;
use crate::placement::ShardSet;
use crate::plan::read::{Filter, Input, Prelude};
use crate::plan::{self, Access, Finish};
use crate::shard::connection::Request;
use crate::txn::transaction::Transaction;
use crate::wire::{Format, Parameter, Parameters, backend};

/// An input with more different values than this narrows no other.
const MOST_FILTER_VALUES: usize = 10_000;

/// The parameters of a statement, the client's first. They are charged to the budget until this is dropped.
pub struct Gathered {
    pub parameters: Vec<Parameter>,
    pub types: Vec<u32>,
    _budget: Budget,
}

pub async fn gather(
    finish: &Finish,
    txn: &mut Transaction,
    parameters: &Parameters,
    types: &[u32],
) -> Result<Gathered> {
    let mut run = Run::new(txn, parameters, types);
    txn.join(&run.shards(&finish.sources, txn), Access::Read).await?;
    run.prelude(&finish.prelude, txn).await?;
    run.inputs(&finish.inputs, &finish.fetch_order, txn).await?;
    Ok(Gathered { parameters: run.parameters, types: run.types, _budget: run.budget })
}

/// The values for [`plan::clock::pin`], from the first shard that the transaction holds.
pub async fn clock(txn: &mut Transaction) -> Result<[Parameter; 2]> {
    let shard = txn.join_any(Access::Read).await?;
    let request = Request { result_formats: &[Format::Binary], ..Request::new(plan::clock::QUERY) };
    let mut rows = ShardRows::open(txn, shard, &request, false).await?;
    let row = rows.next(txn).await?.unwrap_or_default();
    rows.finish(txn).await?;
    let values = backend::row_values(&row)?.map(|value| Ok(Parameter::binary(value?.unwrap_or_default().to_vec())));
    values.collect::<Result<Vec<_>>>()?.try_into().map_err(|_| Error::protocol("a shard did not tell the time"))
}

impl Run {
    pub(super) async fn prelude(&mut self, prelude: &Prelude, txn: &mut Transaction) -> Result<()> {
        for check in &prelude.checks {
            txn.query(txn.any_shard(), check, &[]).await?;
        }
        if prelude.reads_clock {
            self.parameters.extend(clock(txn).await?);
            self.types.extend(plan::clock::TYPES);
        }
        let before = self.clone();
        for subquery in &prelude.subqueries {
            let mut arrays = Arrays::charged_to(self.budget.clone(), &subquery.transport, txn)?;
            let formats = subquery.transport.formats();
            let mut rows = Box::pin(before.clone().open(&subquery.read, txn, &formats, false)).await?;
            while let Some(row) = rows.next(txn).await? {
                arrays.push(&row)?;
            }
            rows.finish(txn).await?;
            self.parameters.extend(arrays.take());
            self.types.extend(subquery.transport.array_types());
        }
        Ok(())
    }

    pub(super) async fn inputs(&mut self, inputs: &[Input], order: &[usize], txn: &mut Transaction) -> Result<()> {
        let mut fetched = vec![Vec::new(); inputs.len()];
        for &at in order {
            let input = &inputs[at];
            let (mut narrowed, mut shards) = (self.clone(), self.shards(&input.footprint, txn));
            for filter in &input.filters {
                narrowed.narrow(filter, &inputs[filter.input], &fetched[filter.input], &mut shards, txn);
            }
            let mut arrays = Arrays::charged_to(self.budget.clone(), &input.transport, txn)?;
            let mut streams =
                FanOut::open(txn, &shards, &narrowed, &input.sql, &input.transport.formats(), false).await?;
            while let Some(row) = streams.next(txn).await? {
                arrays.push(&row)?;
            }
            streams.finish(txn).await?;
            fetched[at] = arrays.take();
        }
        self.parameters.extend(fetched.into_iter().flatten());
        self.types.extend(inputs.iter().flat_map(|input| input.transport.array_types()));
        Ok(())
    }

    /// Adds the filter's parameter, which is NULL if the source has too many values.
    fn narrow(
        &mut self,
        filter: &Filter,
        source: &Input,
        columns: &[Parameter],
        shards: &mut ShardSet,
        txn: &Transaction,
    ) {
        let has_rows = self.trace.as_ref().is_none_or(|trace| trace.runs());
        let array = columns.get(filter.column).and_then(|column| column.value.as_ref()).filter(|_| has_rows);
        let values = array.and_then(|array| arrays::distinct_values(array, MOST_FILTER_VALUES));
        self.types.push(source.transport.array_types()[filter.column]);
        let Some(values) = values else {
            return self.parameters.push(Parameter { value: None, format: Format::Binary });
        };
        self.parameters.push(arrays::array_of(source.transport.element_types()[filter.column], &values));
        let Some((colo, key_type)) = filter.key else { return };
        let owner = |value: &&[u8]| Some(txn.topology().map.shard_of(colo, &key_type.from_binary(value)?));
        if let Some(owners) = values.iter().map(owner).collect::<Option<ShardSet>>() {
            *shards = shards.iter().filter(|&shard| owners.contains(shard)).collect();
        }
    }
}
