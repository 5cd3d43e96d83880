//! Keeps the rows that a target's unique index cannot take yet, because another source's row still has their value.
//!
//! Such a table has a *waiting table* with the same columns and no index. A batch that meets a conflict runs again with
//! its changes made there, and then moves over every row that fits.

use tokio_postgres::Client;

use crate::ReshardPlan;
use crate::table::MovedTable;
use shardwire_base::error::Result;
use shardwire_sql::quote;

pub const PREFIX: &str = "reshard_waiting_";

pub fn table_for(table: &MovedTable) -> MovedTable {
    let mut waiting = table.clone();
    (waiting.relation.schema, waiting.relation.name) = ("shardwire".into(), format!("{PREFIX}{}", table.relation.oid));
    waiting
}

/// The tables that have a waiting table, each with that one. Every source lists all sharded tables.
pub fn tables(plan: &ReshardPlan) -> Vec<(&MovedTable, &MovedTable)> {
    let all = plan.sources.iter().take(1).flat_map(|source| &source.tables);
    all.filter_map(|table| Some((table, table.waiting.as_deref()?))).collect()
}

pub async fn create_tables(plan: &ReshardPlan, session: &Client) -> Result<()> {
    for (table, waiting) in tables(plan) {
        let (table, waiting) = (table.relation.sql(), waiting.relation.sql());
        let create = format!(
            "CREATE TABLE {waiting} (LIKE {table} INCLUDING GENERATED); SELECT shardwire.make_private('TABLE', {})",
            quote::literal(&waiting)
        );
        session.batch_execute(&create).await?;
    }
    Ok(())
}

/// SQL that moves the rows that no longer conflict into their table.
pub fn admission(table: &MovedTable, waiting: &MovedTable) -> String {
    let (columns, names) = (table.column_list(), table.column_names());
    let (table, waiting) = (table.relation.sql(), waiting.relation.sql());
    let code = format!(
        "#variable_conflict use_column
        <<shardwire>> DECLARE
            place pg_catalog.tid;
        BEGIN
            FOR place IN SELECT ctid FROM {waiting} LOOP
                BEGIN
                    WITH admitted AS (DELETE FROM {waiting} WHERE ctid = shardwire.place RETURNING {names})
                    INSERT INTO {table} {columns} OVERRIDING SYSTEM VALUE SELECT * FROM admitted;
                EXCEPTION WHEN unique_violation THEN
                    NULL;
                END;
            END LOOP;
        END"
    );
    format!("DO {}", quote::literal(&code))
}
