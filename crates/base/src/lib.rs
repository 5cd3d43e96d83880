//! What every other crate shares: errors, identifiers, row placement, wire frames and counters.

pub mod access;
pub mod counters;
pub mod error;
pub mod fail_point;
pub mod placement;
pub mod sqlstate;
pub mod type_oid;
pub mod wire;
