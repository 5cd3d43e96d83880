//! Moves shards to new databases under load.

mod status;

pub use self::status::{Status, progress};
