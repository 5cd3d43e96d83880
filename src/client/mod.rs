//! Login, per-client state and the protocol state machine.

pub mod login;
pub mod tls;
