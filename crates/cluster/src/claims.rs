//! Reads and writes the claims of a unique index over the router's own connections, for `verify` and `reshard`.

use std::collections::BTreeMap;
use std::pin::pin;

use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use tokio_postgres::Client;
use tokio_postgres::types::{ToSql, Type};

use crate::control::ControlSession;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;

const BATCH: usize = 10_000;

/// The functions that were installed for one key across shards.
#[derive(Clone, Copy)]
pub struct KeyFunctions<'a> {
    pub id: &'a str,
    pub secret: &'a str,
}

/// The number and a checksum of the claims that rows need, and of those that there are. Shards' totals add up.
#[derive(Default)]
pub struct ClaimTotals {
    pub values: i128,
    values_checksum: i128,
    pub claims: i128,
    claims_checksum: i128,
}

impl ClaimTotals {
    pub fn agree(&self) -> bool {
        (self.values, self.values_checksum) == (self.claims, self.claims_checksum)
    }
}

impl KeyFunctions<'_> {
    /// Its parameters are the secret, the step, the shard that holds the rows, and the entries as JSON.
    pub fn sql(&self, function: &str) -> String {
        format!("SELECT shardwire.key_{}_{function}($1, $2, $3, $4::pg_catalog.text::pg_catalog.json)", self.id)
    }

    pub async fn call(
        &self,
        client: &Client,
        (function, step): (&str, &str),
        holder: ShardId,
        entries: &[String],
    ) -> Result<Vec<String>, tokio_postgres::Error> {
        let (holder, entries) = (i32::from(holder.0), serde_json::Value::from(entries).to_string());
        let parameters: [(&(dyn ToSql + Sync), _); 4] =
            [(&self.secret, Type::TEXT), (&step, Type::TEXT), (&holder, Type::INT4), (&entries, Type::TEXT)];
        client.query_typed(&self.sql(function), &parameters).await?.iter().map(|row| row.try_get(0)).collect()
    }

    /// Returns the entries that are claimed already.
    pub async fn claim(&self, owner: &Client, holder: ShardId, entries: &[String]) -> Result<Vec<String>> {
        Ok(self.call(owner, ("apply", "try_claim"), holder, entries).await?)
    }

    pub async fn release(&self, owner: &Client, holder: ShardId, entries: &[String]) -> Result<()> {
        Ok(self.call(owner, ("apply", "release"), holder, entries).await.map(drop)?)
    }

    /// Claims the value of every row, and returns one that two rows have, if any. Both lists have a session on each
    /// shard. A single session writes a shard's claims, so nothing here waits for a lock.
    pub async fn claim_all(&self, readers: &[ControlSession], writers: &[ControlSession]) -> Result<Option<String>> {
        let shards = readers.iter().zip(0..).map(|(reader, at)| self.claim_rows_of(reader, ShardId(at), writers));
        Ok(try_join_all(shards).await?.into_iter().flatten().next())
    }

    async fn claim_rows_of(
        &self,
        reader: &Client,
        holder: ShardId,
        writers: &[ControlSession],
    ) -> Result<Option<String>> {
        reader.batch_execute("BEGIN").await?;
        self.call(reader, ("apply", "fill"), holder, &[]).await?;
        let posted = "SELECT owner, entry FROM shardwire.outbox WHERE xact = pg_current_xact_id_if_assigned()";
        let rows = pin!(reader.query_raw(posted, [0; 0]).await?);
        let (mut batches, mut duplicate) = (rows.try_chunks(BATCH), None);
        while let Some(rows) = batches.try_next().await.map_err(|error| error.1)? {
            let mut by_owner = BTreeMap::<i32, Vec<String>>::new();
            for row in rows {
                by_owner.entry(row.try_get(0)?).or_default().push(row.try_get(1)?);
            }
            let claim = async |(owner, entries): (i32, Vec<String>)| {
                let writer = usize::try_from(owner).ok().and_then(|owner| writers.get(owner));
                self.claim(writer.ok_or_else(|| Error::protocol("a claim has no owner"))?, holder, &entries).await
            };
            duplicate = duplicate.or(try_join_all(by_owner.into_iter().map(claim)).await?.concat().pop());
        }
        reader.batch_execute("ROLLBACK").await?;
        Ok(duplicate)
    }

    /// `clients` has a connection to each shard.
    pub async fn totals(&self, clients: impl Iterator<Item = &Client>) -> Result<ClaimTotals> {
        let shards = clients.map(|client| self.call(client, ("apply", "checksums"), ShardId::HOME, &[]));
        let mut totals = [0i128; 4];
        for answer in try_join_all(shards).await? {
            for (total, number) in totals.iter_mut().zip(answer.join(" ").split(' ')) {
                *total += number.parse::<i128>().map_err(|_| Error::protocol("a shard sent an unreadable checksum"))?;
            }
        }
        let [values, values_checksum, claims, claims_checksum] = totals;
        Ok(ClaimTotals { values, values_checksum, claims, claims_checksum })
    }

    /// The name of the table of claims, as SQL.
    pub fn table(&self) -> String {
        format!("shardwire.key_{}_claims", self.id)
    }
}
