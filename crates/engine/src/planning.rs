//! Runs the planner, and describes on a shard the queries that it asks about, until it has all that it needs.

use shardwire_base::error::Result;
use shardwire_planner::{self as planner, Context, Plan, Probes};
use shardwire_sql::lexer::Statement;
use shardwire_txn::transaction::Transaction;

pub async fn plan(statement: &Statement<'_>, context: &Context<'_>, txn: &mut Transaction) -> Result<Plan> {
    let mut probes = Probes::default();
    loop {
        let planned = planner::plan(statement, context, &mut probes);
        let wanted = probes.take_wanted()?;
        if wanted.is_empty() {
            return planned;
        }
        for (sql, types) in wanted {
            txn.cancel_handle().check()?;
            // A position in this text would point at nothing in the client's.
            let description = txn.describe(&sql, &types).await.map_err(|error| error.without_field(b'P'))?;
            probes.answer((sql, types), description.columns.unwrap_or_default());
        }
    }
}
