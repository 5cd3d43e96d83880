//! Messages, events and streams. A reader that waits is woken by a trigger's notification, and never polls.

use tokio::sync::broadcast::error::RecvError;

use super::{Flows, Id, Result};

impl Flows {
    pub async fn send(&self, to: &Id, topic: &str, body: &str) -> Result<()> {
        let sql = "INSERT INTO flow.messages (shard_key, workflow_id, topic, body) VALUES ($1, $2, $3, $4)";
        self.client.execute(sql, &[&to.key, &to.id, &topic, &body]).await?;
        Ok(())
    }

    /// Waits for the oldest message on the topic, and consumes it.
    pub async fn receive(&self, id: &Id, topic: &str) -> Result<String> {
        let sql = "DELETE FROM flow.messages WHERE shard_key = $1 AND workflow_id = $2 AND position = (
                       SELECT position FROM flow.messages WHERE shard_key = $1 AND workflow_id = $2 AND topic = $3
                       ORDER BY position LIMIT 1 FOR UPDATE SKIP LOCKED)
                   RETURNING body";
        self.wait_for(sql, id, topic).await
    }

    pub async fn set_event(&self, id: &Id, name: &str, value: &str) -> Result<()> {
        let sql = "INSERT INTO flow.events VALUES ($1, $2, $3, $4)
                   ON CONFLICT (shard_key, workflow_id, name) DO UPDATE SET value = excluded.value";
        self.client.execute(sql, &[&id.key, &id.id, &name, &value]).await?;
        Ok(())
    }

    /// Waits until the event is set.
    pub async fn get_event(&self, id: &Id, name: &str) -> Result<String> {
        let sql = "SELECT value FROM flow.events WHERE shard_key = $1 AND workflow_id = $2 AND name = $3";
        self.wait_for(sql, id, name).await
    }

    pub async fn write_stream(&self, id: &Id, name: &str, value: &str) -> Result<()> {
        let sql = "INSERT INTO flow.streams VALUES ($1::text, $2, $3,
                       (SELECT count(*) FROM flow.streams WHERE shard_key = $1 AND workflow_id = $2 AND name = $3), $4)";
        self.client.execute(sql, &[&id.key, &id.id, &name, &value]).await?;
        Ok(())
    }

    pub async fn read_stream(&self, id: &Id, name: &str) -> Result<Vec<String>> {
        let sql =
            "SELECT value FROM flow.streams WHERE shard_key = $1 AND workflow_id = $2 AND name = $3 ORDER BY position";
        Ok(self.client.query(sql, &[&id.key, &id.id, &name]).await?.iter().map(|row| row.get(0)).collect())
    }

    async fn wait_for(&self, sql: &str, id: &Id, name: &str) -> Result<String> {
        // Subscribing comes before looking, so that no wake-up falls between the two.
        let mut wakes = self.wakes.resubscribe();
        let wanted = format!("{}/{}", id.key, id.id);
        loop {
            if let Some(row) = self.client.query_opt(sql, &[&id.key, &id.id, &name]).await? {
                return Ok(row.get(0));
            }
            loop {
                match wakes.recv().await {
                    Ok(woken) if woken != wanted => {}
                    Ok(_) | Err(RecvError::Lagged(_)) => break,
                    Err(RecvError::Closed) => return Err("the connection closed".into()),
                }
            }
        }
    }
}
