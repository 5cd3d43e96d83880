//! Runs a read of several shards in one round trip, if it is a transaction by itself and its plan is cached.
//!
//! Each shard binds the query, reports its stamps, runs the query and commits. The client is told nothing until the stamps
//! show that the snapshots agree and that the plan fits the schema. If they do not, it starts over with the checks first.

use std::sync::Arc;

use super::Session;
use crate::guards;
use crate::portal::{BoundStatement, PlanRun};
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_base::wire::backend;
use shardwire_engine::plan_cache::PlanScope;
use shardwire_planner::Route;
use shardwire_txn::snapshot::EarlyRun;

impl Session {
    /// `None` leaves the statement to [`Self::plan_run`].
    pub(super) async fn start_lone_read(
        &mut self,
        bound: &BoundStatement,
        route: &Arc<Route>,
    ) -> Result<Option<Box<PlanRun>>> {
        if !self.is_lone_read(bound, route) {
            return Ok(None);
        }
        let mut run = self.planned(bound, Arc::clone(route)).await?;
        let shards = run.with_arguments(|plan, arguments| plan.shards(arguments, &self.txn.topology().map));
        if shards.len() < 2 || !run.can_run_twice() {
            return Ok(None);
        }
        let started = match run.check_parameters(&mut self.run_context()).await {
            Ok(()) => run.start_early(EarlyRun::Alone, &mut self.run_context()).await,
            // The usual path gives this error again, after the replies that come before it.
            Err(_) => Ok(false),
        };
        match started {
            Ok(true) => {}
            Err(error) if !may_pass_next_time(&error) => return Err(error),
            Ok(false) | Err(_) => return self.txn.start_over().await.map(|()| None),
        }
        if std::mem::take(&mut self.batch.parse_owed) {
            self.reply(backend::PARSE_COMPLETE)?;
        }
        run.with_arguments(|plan, arguments| self.meter.distributed(plan, arguments, &shards));
        Ok(Some(run))
    }

    fn is_lone_read(&self, bound: &BoundStatement, route: &Route) -> bool {
        let (txn, prepared) = (&self.txn, &bound.prepared);
        (route.access == Access::Read && !route.uses_view && !route.calls_routines)
            && (!txn.in_block() && txn.is_untouched() && txn.needs_statement_snapshot())
            && (self.batch.is_simple_query || self.socket.run_and_sync_follow())
            && guards::allow_all(txn)
            && self.service.common.plans.plan(&prepared.statement(), prepared.types(), PlanScope::of(txn)).is_some()
    }
}

/// An old plan can fail in many ways. Errors of a connection, a lack of resources, a timeout or a cancel are not among them.
fn may_pass_next_time(error: &Error) -> bool {
    let code = error.code();
    let is_final = ["08", "53", "57", sqlstate::LOCK_NOT_AVAILABLE].iter().any(|start| code.starts_with(start));
    !is_final && !error.is_fatal()
}
