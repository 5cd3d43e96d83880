//! Brings a config and the stored map into agreement: at the first start, after a reshard, and when rules change.

mod first_start;
mod repair;
mod resolve;
mod rule_change;
mod without_home;

pub use self::first_start::{check_servers, first_start, preview};
pub use self::repair::repair_sequences;
pub use self::resolve::{Found, follow, resolve};
pub use self::rule_change::{adopt_rules, proposed_rules, refuse_older_routers};
pub use self::without_home::without_home;
