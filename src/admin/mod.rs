//! What operators see of a running router: the admin console, metrics and probes. No password is shown anywhere.

pub mod console;
pub mod http;
mod metrics;
