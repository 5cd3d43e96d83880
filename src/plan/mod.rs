//! Statement and catalog to a tree of plan nodes. No I/O.

pub mod copy;
pub mod ddl;
pub mod write;
