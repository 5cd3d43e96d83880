//! Login, per-client state and the protocol state machine.

pub mod client_handle;
mod database_list;
pub mod login;
pub mod meter;
pub mod plan_cache;
mod portal;
mod prepared;
pub mod reservation;
pub mod service;
mod session;
pub mod socket;
pub mod spool;
pub mod startup;
pub mod tls;
