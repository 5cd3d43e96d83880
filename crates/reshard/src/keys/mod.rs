//! Carries the unique indexes and foreign keys that hold across shards.
//!
//! Nothing that enforces them is copied, since it depends on the number of shards. The targets get their own triggers
//! and claims once the rows are in, and from then on those triggers say which claims each applied change needs.
//!
//! Each source's changes arrive at their own pace. So a value that went from a row of one source to a row of another can
//! seem to be in both for a while. The later row or claim then waits, until the earlier one is gone.

pub mod claims;
pub mod install;
pub mod waiting;

use std::collections::{BTreeMap, BTreeSet};

use self::claims::WaitingClaims;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::sqlstate;
use shardwire_catalog::Oid;

/// What is waiting. Whoever writes to the targets holds the lock around this, so no two feeds wait for each other there.
#[derive(Default)]
pub struct Conflicts {
    /// For each target, the tables that have [`waiting`] rows.
    pub rows: BTreeMap<ShardId, BTreeSet<Oid>>,
    pub claims: WaitingClaims,
}

impl Conflicts {
    /// Once the sources have stopped and all their changes are applied, nothing has a reason to wait.
    pub fn check_resolved(&self) -> Result<()> {
        if self.claims.is_empty() && self.rows.values().all(BTreeSet::is_empty) {
            return Ok(());
        }
        Err(duplicated("two rows have the same value in a unique index".into()))
    }
}

fn duplicated(message: String) -> Error {
    Error::new(sqlstate::UNIQUE_VIOLATION, message).with_hint("Run \"shardwire verify\", and mend what it finds.")
}
