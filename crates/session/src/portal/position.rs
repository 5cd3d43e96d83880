//! The current row of a cursor over several shards, for `WHERE CURRENT OF`.

use bytes::{BufMut, Bytes, BytesMut};

use super::PortalLife;
use super::plan_run::{PlanRun, RunState};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::sqlstate;
use shardwire_base::wire::{Format, Parameter, backend};
use shardwire_engine::CursorRow;
use shardwire_planner::Node;
use shardwire_planner::write::{CursorUse, Updatable};
use shardwire_txn::transaction::Transaction;

#[derive(Default)]
pub(super) struct Positioning {
    updatable: Updatable,
    /// With its hidden columns.
    pub current: Option<Bytes>,
}

impl Positioning {
    pub fn hidden_columns(&self) -> usize {
        self.updatable.tables.len() * Updatable::COLUMNS
    }

    /// Writes a whole `DataRow` frame without its hidden columns.
    pub fn put_visible(&self, row: &[u8], out: &mut BytesMut) -> Result<()> {
        if self.updatable.tables.is_empty() {
            out.put_slice(row);
            return Ok(());
        }
        let values: Vec<_> = backend::row_values(row)?.collect::<Result<_>>()?;
        backend::data_row(out, values.iter().copied().take(values.len().saturating_sub(self.hidden_columns())));
        Ok(())
    }
}

impl PlanRun {
    pub fn with_positions(mut self: Box<Self>, updatable: Updatable) -> Box<Self> {
        self.positioning.updatable = updatable;
        self
    }

    /// The cursor that this statement names in `WHERE CURRENT OF`, unless it has started already.
    pub fn cursor_use(&self) -> Option<&CursorUse> {
        match &self.plan().root {
            Node::Write(write) if self.is_pending() => write.cursor.as_ref(),
            _ => None,
        }
    }

    pub fn current_row(&self, cursor: &CursorUse, life: PortalLife, txn: &Transaction) -> Result<CursorRow> {
        let CursorUse { name, table_name, .. } = cursor;
        let invalid =
            |problem: &str| Error::new(sqlstate::INVALID_CURSOR_STATE, format!("cursor \"{name}\" {problem}"));
        if life == PortalLife::Held || matches!(self.state, RunState::Failed(_)) {
            return Err(invalid("is held from a previous transaction"));
        }
        let Updatable { tables, has_others } = &self.positioning.updatable;
        let family = txn.catalog().relation_by_oid(cursor.table).map(|table| txn.catalog().family(table));
        let is_target = |oid| family.as_ref().is_some_and(|family| family.contains(oid));
        let mut scans = tables.iter().enumerate().filter(|(_, table)| is_target(&table.oid));
        let (number, table) = match (scans.next(), scans.next()) {
            (Some(only), None) => only,
            (Some(_), Some(_)) => {
                return Err(invalid(&format!("has multiple FOR UPDATE/SHARE references to table \"{table_name}\"")));
            }
            (None, _) if *has_others => {
                return Err(Error::refused(
                    format!("cannot tell the current row of \"{table_name}\" in cursor \"{name}\" over several shards"),
                    "Name the table in the cursor's own FROM, with SELECT on all of it, or use the primary key.",
                ));
            }
            (None, _) => return Err(invalid(&format!("is not a simply updatable scan of table \"{table_name}\""))),
        };
        let row = self.positioning.current.as_ref().ok_or_else(|| invalid("is not positioned on a row"))?;
        let first = self.columns().map_or(0, <[_]>::len) + number * Updatable::COLUMNS;
        let values: Vec<_> = backend::row_values(row)?.skip(first).take(Updatable::COLUMNS).collect::<Result<_>>()?;
        let [Some(key), partition, Some(ctid)] = values[..] else { return Err(invalid("is not positioned on a row")) };
        let shard = table.key.as_ref().map_or(Some(ShardId::HOME), |column| {
            let key = match Format::at(&self.bound.formats, first) {
                Format::Text => column.key_type.read_text(key),
                Format::Binary => column.key_type.read_binary(key),
            };
            Some(txn.topology().map.shard_of(column.colo, &key?))
        });
        Ok(CursorRow::Found {
            shard: shard.ok_or_else(|| Error::protocol("a shard returned a key that cannot be read"))?,
            table: table.sql.clone(),
            partition: partition.map(|name| String::from_utf8_lossy(name).into_owned()),
            ctid: Parameter { format: Format::at(&self.bound.formats, first + 2), ..Parameter::binary(ctid.to_vec()) },
        })
    }
}
