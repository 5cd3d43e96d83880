//! Temporary: stands in for items that are not on main yet. Each real item takes over once it exists, but for `Pools`.
#![allow(unused, unconditional_recursion)]

use crate::{catalog::Catalog, error::Error, error::Result, shard::database::Topology};

#[derive(Default)]
pub struct Pools;
impl Pools {
    pub fn discard_all(&self) {}
    pub fn sever_all(&self) {}
}

const SCHEMA: &str = "";
pub const DECISIONS: &str = {
    use crate::txn::commit::*;
    SCHEMA
};

async fn load(_: &Topology, _: Option<&Catalog>) -> Result<Catalog> {
    Err(Error::internal("no catalog loader yet"))
}
async fn spread_sequences(_: &Topology, _: &Catalog) -> Result<()> {
    Ok(())
}
pub async fn load_(t: &Topology, p: Option<&Catalog>) -> Result<Catalog> {
    use crate::shard::load_catalog::*;
    load(t, p).await
}
pub async fn spread_(t: &Topology, c: &Catalog) -> Result<()> {
    use crate::shard::load_catalog::*;
    spread_sequences(t, c).await
}
pub mod load_catalog {
    pub use super::{load_ as load, spread_ as spread_sequences};
}
pub trait Faults {
    fn faults(&self) -> std::iter::Empty<&Error> {
        std::iter::empty()
    }
}
impl Faults for Catalog {}
