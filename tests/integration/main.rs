//! Tests that drive the built binary against real Postgres servers. `docs/testing.md` is the guide.

mod staging;
mod support;

mod cluster;
mod demo;
mod differential;
mod history;
mod limits;
mod listen;
mod login;
mod moved_values;
mod operations;
mod protocol;
mod queues;
mod reads;
mod reshard;
mod schema;
mod tenants;
#[path = "../clients/tokio_postgres.rs"]
mod tokio_postgres_client;
mod tools;
mod transactions;
mod workflow;
mod writes;
