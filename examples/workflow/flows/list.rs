//! Lists of workflows, oldest first. Without a key they cover every shard, and the router merges them.

use std::time::SystemTime;

use tokio_postgres::types::ToSql;

use super::{Flows, Id, Result};

#[derive(Clone, Copy, Default)]
pub struct Filter<'a> {
    pub key: Option<&'a str>,
    pub parent_key: Option<&'a str>,
    /// Only the workflows that wait in this queue.
    pub queued_in: Option<&'a str>,
}

pub struct Listed {
    pub id: Id,
    created_at: SystemTime,
}

impl Flows {
    /// One page. For the next, pass its last workflow as `after`.
    pub async fn list(&self, filter: Filter<'_>, after: Option<&Listed>, limit: i64) -> Result<Vec<Listed>> {
        let mut sql = "SELECT shard_key, workflow_id, created_at FROM flow.status WHERE true".to_owned();
        let mut values: Vec<&(dyn ToSql + Sync)> = vec![&limit];
        if let Some(Listed { id, created_at }) = after {
            sql += " AND (created_at, shard_key, workflow_id) > ($2, $3, $4)";
            values.extend([created_at as &(dyn ToSql + Sync), &id.key, &id.id]);
        }
        let filters = [
            ("shard_key", &filter.key),
            ("parent_key", &filter.parent_key),
            ("state = 'enqueued' AND queue", &filter.queued_in),
        ];
        for (column, value) in filters.into_iter().filter(|(_, value)| value.is_some()) {
            values.push(value);
            sql += &format!(" AND {column} = ${}", values.len());
        }
        let rows = self.client.query(&(sql + " ORDER BY created_at, shard_key, workflow_id LIMIT $1"), &values).await?;
        Ok(rows.iter().map(|row| Listed { id: Id::new(row.get(0), row.get(1)), created_at: row.get(2) }).collect())
    }
}
