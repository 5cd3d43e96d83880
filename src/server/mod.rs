//! The listening process.
