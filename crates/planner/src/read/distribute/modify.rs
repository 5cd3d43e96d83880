//! Plans a data change around its target. The target's rows stay where they are, and all else is brought to them.

use super::exchange::unmovable;
use super::rows::Rows;
use super::{Mode, Planner, Reader, Site, Subplan};
use crate::read::logical::Modify;
use crate::read::plan::{Delivery, Extent};
use shardwire_base::error::Result;

impl Planner<'_, '_> {
    pub(super) fn modify(&mut self, modify: &Modify) -> Result<Subplan> {
        let (site, reader) = match modify.footprint.scans.is_empty() {
            true => (Site::One, Reader::OneShard),
            false => (
                Site::Split { keys: modify.keys.clone(), extent: Extent::Tables(modify.footprint.clone()) },
                Reader::EachShard,
            ),
        };
        let (sql, _) = self.in_mode(Mode::Collect(reader), |planner| planner.print_with_leaves(&modify.text, &site))?;
        // Every shard is sent the same statement.
        if self.with_ctes(&sql)?.inputs().any(|input| self.exchanges[input].delivery != Delivery::All) {
            return Err(unmovable());
        }
        // The keys that were fetched for it may show that only some of the target's shards have rows to change.
        let target = Rows::new(Vec::new(), modify.searched_key.iter().map(|key| key.var).collect(), site);
        Ok(Subplan::new(sql, self.pruned(&target)?))
    }
}
