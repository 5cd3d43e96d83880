//! Fetches what a statement needs before it can run, and adds it to the statement's parameters.

use super::Run;
use super::arrays::Arrays;
use crate::budget::Budget;

use crate::shard_rows::ShardRows;
use shardwire_base::error::{Error, Result};

use shardwire_base::access::Access;
use shardwire_base::wire::{Format, Parameter, Parameters, backend};
use shardwire_cluster::connection::Request;
use shardwire_planner::read::InitPlans;
use shardwire_planner::{self as planner, Finish};
use shardwire_txn::transaction::Transaction;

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
    run.inputs(&finish.inputs, txn).await?;
    Ok(Gathered { parameters: run.parameters, types: run.types, _budget: run.budget })
}

/// The values for [`planner::clock::pin`], from the first shard that the transaction holds.
pub async fn clock(txn: &mut Transaction) -> Result<[Parameter; 2]> {
    let shard = txn.join_any(Access::Read).await?;
    let request = Request { result_formats: &[Format::Binary], ..Request::new(planner::clock::QUERY) };
    let mut rows = ShardRows::open(txn, shard, &request, false).await?;
    let row = rows.next(txn).await?.unwrap_or_default();
    rows.finish(txn).await?;
    let values = backend::row_values(&row)?.map(|value| Ok(Parameter::binary(value?.unwrap_or_default().to_vec())));
    values.collect::<Result<Vec<_>>>()?.try_into().map_err(|_| Error::protocol("a shard did not tell the time"))
}

impl Run {
    pub(super) async fn prelude(&mut self, prelude: &InitPlans, txn: &mut Transaction) -> Result<()> {
        for check in &prelude.checks {
            txn.query(txn.any_shard(), check, &[]).await?;
        }
        if prelude.reads_clock {
            self.parameters.extend(clock(txn).await?);
            self.types.extend(planner::clock::TYPES);
        }
        for subquery in &prelude.subqueries {
            let mut arrays = Arrays::charged_to(self.budget.clone(), &subquery.transport, txn).await?;
            let formats = subquery.transport.formats();
            let mut run = self.clone();
            run.parameters.truncate(subquery.parameters);
            run.types.truncate(subquery.parameters);
            let mut rows = Box::pin(run.open(&subquery.read, txn, &formats, false)).await?;
            while let Some(row) = rows.next(txn).await? {
                arrays.push(&row)?;
            }
            rows.finish(txn).await?;
            self.parameters.extend(arrays.take());
            self.types.extend(subquery.transport.array_types());
        }
        Ok(())
    }
}
