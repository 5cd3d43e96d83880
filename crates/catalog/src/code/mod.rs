//! Works out what user code may do, from its text or its node tree. What is not understood may do anything.

mod body;
mod built_in;
mod graph;
mod proof;
mod routines;

pub use body::{CodeBody, names_in};
pub use built_in::{depends_on_schema, depends_on_server, describe_built_in};
pub use graph::{CallGraph, DirectEffects, EffectSummary, Node, Resolver};
pub use proof::{Proofs, Unproved};
