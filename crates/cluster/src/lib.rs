//! Connections, pools, health, and loading the catalog and the map.

pub mod admission;
pub mod channel;
pub mod claims;
pub mod config;
pub mod connection;
pub mod control;
pub mod database;
pub mod dial;
pub mod hold;
pub mod listen;
pub mod load_catalog;
pub mod moves;
pub mod pool;
pub mod refresh_catalog;
pub mod restricted_roles;
pub mod setup;
pub mod shard;
pub mod store;
pub mod target;
pub mod topology;
pub mod verify;
pub mod workers;
