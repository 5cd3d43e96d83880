//! Runs a read over several shards to its end, without sending the client any of its rows.

use bytes::BytesMut;

use super::{PlanRun, RunContext};
use shardwire_base::error::Result;

impl PlanRun {
    /// Adds the rows to `out`, and returns the command tag. `None` if they are more than `most_bytes`.
    pub async fn execute_into(
        &mut self,
        out: &mut BytesMut,
        most_bytes: usize,
        cx: &mut RunContext<'_>,
    ) -> Result<Option<String>> {
        self.start(false, cx).await?;
        while let Some(row) = self.next_row(cx).await? {
            if out.len() + row.len() > most_bytes {
                return Ok(None);
            }
            self.positioning.put_visible(&row, out)?;
        }
        Ok(Some(self.finish(cx).await?.unwrap_or_else(|| format!("SELECT {}", self.position))))
    }
}
