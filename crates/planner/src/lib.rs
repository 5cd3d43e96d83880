//! Statement and catalog to a tree of plan nodes. No I/O.
//!
//! [`route`] decides from a statement's shape how its values pick a shard. Only a statement that needs several is
//! planned further.

mod bind;
pub mod clock;
pub mod copy;
pub mod ddl;
mod equivalent;
pub mod explain;
mod explain_options;
mod footprint;
mod key_column;
pub mod look_up;
mod node;
mod outline;
#[cfg(test)]
mod plan_files;
mod policy_checks;
mod probes;
pub mod read;
pub mod rewrite;
mod route;
mod router;
mod setting_route;
mod splice;
pub mod system_views;
#[cfg(test)]
mod tests;
mod transport;
pub mod triggers;
mod unreadable;
mod upsert;
mod value;
pub mod write;
mod write_target;

pub use self::bind::item_name;
pub use self::explain_options::{ExplainFormat, ExplainOptions};
pub use self::footprint::{Confinement, Footprint, Keys, Purpose};
pub use self::key_column::KeyColumn;
pub use self::node::{Kind, Node, Plan, plan};
pub use self::outline::{Outline, shard_list};
pub use self::probes::{Answer, Probes, Question, Wanted};
pub use self::read::{Finish, Locality, Read};
pub use self::route::Route;
pub use self::setting_route::{SettingKeys, SettingRoute};
pub use self::splice::Edits;
pub use self::transport::Transport;
pub use self::upsert::{CrossShardUpsert, Forwarding};
use shardwire_base::error::Result;
use shardwire_base::placement::{ShardId, ShardMap};
use shardwire_base::wire::Parameters;
use shardwire_catalog::Catalog;
use shardwire_sql::lexer::Statement;

/// All that a plan depends on, besides the statement.
#[derive(Clone, Copy, Debug)]
pub struct Context<'a> {
    pub catalog: &'a Catalog,
    pub map: &'a ShardMap,
    /// With `$user` resolved.
    pub search_path: &'a [String],
    pub parameter_types: &'a [u32],
}

/// The values of one execution.
#[derive(Clone, Copy, Debug)]
pub struct Arguments<'a> {
    pub statement: &'a Statement<'a>,
    pub parameters: &'a Parameters,
    /// Resolved where known, else 0.
    pub types: &'a [u32],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    /// Any one shard gives the answer.
    Anywhere,
    Shard(ShardId),
    /// It needs a plan, or a refusal.
    Distributed,
}

/// The rule that picks the shard of every statement of this shape. [`Route::destination`] applies it to the values.
pub fn route(statement: &Statement, context: &Context) -> Result<Route> {
    if statement.is_word(0, "copy") { copy::route(statement, context) } else { router::route(statement, context) }
}
