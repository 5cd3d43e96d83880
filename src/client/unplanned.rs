//! Refuses every statement that needs several shards, where their plans are yet to be built.

use std::sync::Arc;

use crate::error::{Error, Result};
use crate::exec::Execution;
use crate::placement::{ShardMap, ShardSet};
use crate::plan::{Arguments, Context};
use crate::sql::lexer::Statement;
use crate::txn::transaction::Transaction;
use crate::wire::Column;

pub enum Plan {}
pub enum Rows {}

pub async fn plan(_: &Statement<'_>, _: &Context<'_>, _: Option<&[Column]>, _: &mut Transaction) -> Result<Plan> {
    Err(Error::refused("the statement needs several shards", "Confine it to one shard key."))
}

pub async fn open(plan: &Arc<Plan>, _: &mut Execution<'_>) -> Result<Rows> {
    match **plan {}
}

impl Plan {
    pub fn weight(&self) -> usize {
        match *self {}
    }
    pub fn cacheable(&self) -> bool {
        match *self {}
    }
    pub fn shards(&self, _: &Arguments<'_>, _: &ShardMap) -> ShardSet {
        match *self {}
    }
}

impl Rows {
    pub async fn next(&mut self, _: &mut Transaction) -> Result<Option<bytes::Bytes>> {
        match *self {}
    }
    pub async fn pause(&mut self, _: &mut Transaction) -> Result<()> {
        match *self {}
    }
    pub async fn finish(self, _: &mut Transaction) -> Result<Option<String>> {
        match self {}
    }
}
