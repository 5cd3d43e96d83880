//! Turns rows into one binary array for each column, as a [`Transport`] says, within the statement's budget.

use bytes::{BufMut, Bytes, BytesMut};

use super::exact_text::{check_settings, float_array};
use crate::budget::Budget;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_base::wire::{Parameter, backend};
use shardwire_planner::Transport;
use shardwire_txn::transaction::Transaction;

/// The header has dimensions, flags, element type, length and lower bound.
const LENGTH_AT: usize = 12;

pub struct Arrays {
    elements: Vec<u32>,
    holds_float_arrays: Vec<bool>,
    columns: Vec<BytesMut>,
    rows: u32,
    bytes: usize,
    /// `None` if whoever fills them bounds their size.
    budget: Option<Budget>,
}

impl Arrays {
    /// The arrays get a budget of their own, which stays charged until they are dropped.
    pub async fn new(transport: &Transport, txn: &mut Transaction) -> Result<Self> {
        Self::charged_to(Budget::new(txn), transport, txn).await
    }

    /// The transaction must have joined the shards that produce and receive the rows, and have no reply in flight.
    pub(super) async fn charged_to(budget: Budget, transport: &Transport, txn: &mut Transaction) -> Result<Self> {
        check_settings(transport, txn).await?;
        Ok(Self { budget: Some(budget), ..Self::uncharged(transport) })
    }

    pub(super) fn uncharged(transport: &Transport) -> Self {
        let (elements, holds_float_arrays) = (transport.element_types(), transport.float_arrays());
        let columns = elements.iter().map(|&element| header(element)).collect();
        Self { elements, holds_float_arrays, columns, rows: 0, bytes: 0, budget: None }
    }

    pub(super) fn rows(&self) -> u64 {
        self.rows.into()
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Adds a whole `DataRow` frame in the transport's formats.
    pub fn push(&mut self, frame: &[u8]) -> Result<()> {
        let values = backend::row_values(frame)?;
        if values.len() != self.columns.len() {
            return Err(Error::new(
                sqlstate::T_R_SERIALIZATION_FAILURE,
                "a table changed while the statement was planned",
            )
            .with_hint("Try again."));
        }
        let mut bytes = frame.len();
        for ((column, &is_float_array), value) in self.columns.iter_mut().zip(&self.holds_float_arrays).zip(values) {
            match value? {
                Some(binary) if is_float_array => {
                    let text = float_array(binary)?;
                    bytes += text.len().saturating_sub(binary.len());
                    put_element(column, Some(text.as_bytes()));
                }
                value => put_element(column, value),
            }
        }
        (self.rows, self.bytes) = (self.rows + 1, self.bytes + bytes);
        self.budget.as_ref().map_or(Ok(()), |budget| budget.charge(bytes))
    }

    /// Returns the arrays as parameters, and starts empty ones.
    pub fn take(&mut self) -> Vec<Parameter> {
        let rows = std::mem::take(&mut self.rows);
        self.bytes = 0;
        let columns = self.columns.iter_mut().zip(&self.elements);
        columns
            .map(|(column, &element)| Parameter::binary(close(std::mem::replace(column, header(element)), rows)))
            .collect()
    }
}

fn header(element: u32) -> BytesMut {
    let mut array = BytesMut::new();
    [1, 0, element, 0, 1].into_iter().for_each(|field| array.put_u32(field));
    array
}

fn put_element(array: &mut BytesMut, value: Option<&[u8]>) {
    array.put_i32(value.map_or(-1, |value| value.len() as i32));
    array.put_slice(value.unwrap_or_default());
}

fn close(mut array: BytesMut, length: u32) -> Bytes {
    array[LENGTH_AT..LENGTH_AT + 4].copy_from_slice(&length.to_be_bytes());
    array.freeze()
}
