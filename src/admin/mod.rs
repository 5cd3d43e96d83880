//! The admin console, metrics and health endpoints.
