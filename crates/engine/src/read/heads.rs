//! The next row of each of several sorted streams, from which a merge takes the least.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use bytes::{Bytes, BytesMut};

use super::sort_key;
use shardwire_base::error::Result;
use shardwire_planner::read::SortKey;

/// A row's sort key, its stream, and the row without its hidden columns.
pub type Head = (Vec<u8>, usize, Bytes);

pub struct Heads {
    keys: Vec<SortKey>,
    width: usize,
    heap: BinaryHeap<Reverse<Head>>,
    out: BytesMut,
}

impl Heads {
    /// The columns after the first `width` are hidden.
    pub fn new(keys: Vec<SortKey>, width: usize) -> Self {
        Self { keys, width, heap: BinaryHeap::new(), out: BytesMut::new() }
    }

    /// `key` is a buffer to reuse.
    pub fn push(&mut self, stream: usize, row: &[u8], mut key: Vec<u8>) -> Result<()> {
        let visible = sort_key::split(row, self.width, &self.keys, &mut key, &mut self.out)?;
        self.heap.push(Reverse((key, stream, visible)));
        Ok(())
    }

    pub fn pop(&mut self) -> Option<Head> {
        self.heap.pop().map(|Reverse(head)| head)
    }
}
