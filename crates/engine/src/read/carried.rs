//! Rows that a write's SQL takes as array parameters: those of an earlier query of its `WITH`, or a shard's share of an
//! insert. Too many for that are staged on the shards like an exchange's, and the SQL then reads them from there.

use super::arrays::Arrays;
use super::run::ShardStatement;
use super::staging::{KEPT_BYTES, Spool, Spools, batch_bytes};
use crate::budget::Budget;
use crate::row_store::RowStore;
use shardwire_base::access::Access;
use shardwire_base::error::Result;
use shardwire_base::placement::ShardSet;
use shardwire_base::wire::Parameter;
use shardwire_planner::Transport;
use shardwire_txn::transaction::Transaction;

/// So few rows are never staged, so that a statement under one key needs no other shard even if memory is short.
const FEW_BYTES: usize = 32 << 10;

/// What a write holds for the rows that it carries.
pub struct Carrier {
    budget: Budget,
    spools: Spools,
}

/// Array parameters whose rows were staged.
#[derive(Clone)]
pub struct Staged {
    /// The position of the first, counted from 0.
    first: usize,
    transport: Transport,
    query: String,
}

impl Carrier {
    pub fn new(txn: &Transaction) -> Self {
        Self { budget: Budget::new(txn), spools: Spools::default() }
    }

    /// The parameters from position `first` on, which take these rows to `readers`. No reply may be in flight.
    pub async fn carry(
        &mut self,
        mut rows: RowStore,
        transport: &Transport,
        first: usize,
        readers: &ShardSet,
        txn: &mut Transaction,
    ) -> Result<(Vec<Parameter>, Option<Staged>)> {
        let (mut arrays, most) = (Arrays::uncharged(transport), batch_bytes(txn));
        if rows.bytes() <= FEW_BYTES.min(most / 4) || self.budget.charge_if_spare(rows.bytes(), KEPT_BYTES) {
            while let Some(row) = rows.next().await? {
                arrays.push(&row)?;
            }
            return Ok((arrays.take(), None));
        }
        txn.join(readers, Access::Read).await?;
        let (mut spool, mut left) = (Spool::new(txn), rows.row_count());
        while let Some(row) = rows.next().await? {
            arrays.push(&row)?;
            left -= 1;
            if arrays.bytes() >= most || left == 0 {
                txn.cancel_handle().check()?;
                spool.add(&mut arrays, transport, readers, &mut self.spools, txn).await?;
            }
        }
        // No key can be read from these, so a plan takes them for any keys.
        let unreadable = vec![Parameter::binary(Vec::new()); transport.array_types().len()];
        Ok((unreadable, Some(Staged { first, transport: transport.clone(), query: spool.query(transport) })))
    }

    /// To be called once the statements that read the rows have run.
    pub fn finish(self, txn: &mut Transaction) -> Result<()> {
        self.spools.close(txn)
    }
}

impl Staged {
    /// Makes a statement read the staged rows in place of their parameters.
    pub(super) fn apply(&self, statement: &mut ShardStatement) -> Result<()> {
        statement.sql = self.transport.without_arrays(&statement.sql, self.first + 1, &self.query)?;
        let arrays = statement.parameters.iter_mut().skip(self.first).take(self.transport.array_types().len());
        arrays.for_each(|array| array.value = None);
        Ok(())
    }
}
