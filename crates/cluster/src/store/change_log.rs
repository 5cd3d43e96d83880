//! The log of schema changes on the home shard, from which routers learn which objects to read again.
//!
//! Rows commit in any order, so a router remembers the set of those that it has seen, and not just the last.

use tokio_postgres::error::SqlState;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Error, GenericClient};

use shardwire_catalog::Oid;

/// Tells every router which objects changed, once the transaction commits. Runs on the home shard, with the secret and
/// an array of OIDs. It fails during a reshard, and keeps one from starting until the transaction ends.
pub const OBJECTS_CHANGED: &str =
    "SELECT shardwire.objects_changed($1::pg_catalog.text, $2::pg_catalog.text::pg_catalog.oid[])";

/// An SQL expression whose value changes with each schema change made through a router.
pub const VERSION: &str = "(SELECT count(*) || ':' || coalesce(max(id), 0) FROM shardwire.schema_changes)";

pub const PRUNE: &str =
    "DELETE FROM shardwire.schema_changes WHERE id < (SELECT max(id) FROM shardwire.schema_changes);
    DELETE FROM shardwire.changed_objects WHERE change NOT IN (SELECT id FROM shardwire.schema_changes)";

/// Which rows the log had at some time.
#[derive(Clone, Default)]
pub struct LogPosition {
    /// The value of [`VERSION`].
    pub version: String,
    rows: i64,
    /// Their ids, as an `int8multirange`.
    ids: String,
}

impl LogPosition {
    pub async fn read(home: &impl GenericClient) -> Result<Self, Error> {
        let sql = format!(
            "SELECT {VERSION}, count(*), coalesce(range_agg(int8range(id, id + 1)), '{{}}')::text
             FROM shardwire.schema_changes"
        );
        let row = home.query_typed_one(&sql, &[]).await?;
        Ok(Self { version: row.try_get(0)?, rows: row.try_get(1)?, ids: row.try_get(2)? })
    }

    /// The present position, and the objects that changed since this one; `None` if the log does not tell.
    pub async fn advance(&self, home: &impl GenericClient) -> Result<(Self, Option<Vec<Oid>>), Error> {
        let sql = format!(
            "WITH new AS (
                 SELECT id, (SELECT objects FROM shardwire.changed_objects WHERE change = id)
                 FROM shardwire.schema_changes WHERE NOT id <@ (SELECT $1::int8multirange)
             )
             SELECT {VERSION}, (SELECT count(*) FROM shardwire.schema_changes), count(*), count(objects),
                 ($1::int8multirange + coalesce(range_agg(int8range(id, id + 1)), '{{}}'))::text,
                 ARRAY(SELECT DISTINCT unnest(objects) FROM new)
             FROM new"
        );
        let row = home.query_typed_one(&sql, &[(&self.ids, Type::TEXT)]).await?;
        let (rows, new, described): (i64, i64, i64) = (row.try_get(1)?, row.try_get(2)?, row.try_get(3)?);
        // Pruning shows in the loss of rows that were seen, so it cannot show if there were none.
        if rows != self.rows + new || self.rows == 0 && new > 0 {
            return Ok((Self::read(home).await?, None));
        }
        let position = Self { version: row.try_get(0)?, rows, ids: row.try_get(4)? };
        Ok((position, (described == new).then(|| row.try_get(5)).transpose()?))
    }

    /// The objects that changed since this position, for a client's transaction. That may have locked the log itself, as
    /// `DROP SCHEMA shardwire` does before it is refused, so the wait is limited.
    pub async fn backlog(&self, home: &mut Client) -> Result<Option<Vec<Oid>>, Error> {
        let transaction = home.transaction().await?;
        transaction.batch_execute("SET LOCAL lock_timeout = '100ms'").await?;
        match self.advance(&transaction).await {
            Err(error) if error.code() == Some(&SqlState::LOCK_NOT_AVAILABLE) => Ok(None),
            advanced => Ok(advanced?.1),
        }
    }
}
