//! Login, per-client state and the protocol state machine.

mod activity;
mod capture;
pub mod client_handle;
mod encoding;
mod guards;
mod hints;
mod listener;
pub mod login;
mod long_statements;
pub mod meter;
mod portal;
mod prepared;
pub mod progress;
pub mod reservation;
pub mod service;
mod session;
mod session_effects;
pub mod socket;
pub mod startup;
mod statement_cache;
mod timer;
pub mod tls;
