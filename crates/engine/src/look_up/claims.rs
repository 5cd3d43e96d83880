//! Reads the claims of unique values, which say on which shards their rows are.

use std::collections::BTreeMap;

use super::owner::owner;
use crate::keys::calls;
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{Key, ShardId, ShardSet};
use shardwire_base::wire::Parameter;
use shardwire_cluster::connection::ReplyAction;
use shardwire_txn::transaction::Transaction;

const LOCATE: &str = "SELECT * FROM shardwire.locate($1, $2, $3)";

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Claim {
    pub holder: ShardId,
    /// The transaction that wrote it. While this stays the same, the row has never left its shard.
    version: u32,
}

/// On whose behalf claims are read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reader {
    /// Its role must be able to read the unique column in every row.
    Client,
    /// The check of a foreign key, which also waits for the commits in doubt before it finds a value missing.
    ForeignKey,
}

pub fn owners(values: &[Key], txn: &Transaction) -> ShardSet {
    values.iter().map(|value| owner(value, txn.topology().map.claim_shards)).collect()
}

/// The claim of each value that has a row. `None` if the shards cannot tell.
pub async fn read(
    key: &str,
    values: &[Key<'_>],
    reader: Reader,
    txn: &mut Transaction,
) -> Result<Option<Vec<Option<Claim>>>> {
    let mut by_owner = BTreeMap::<ShardId, (Vec<usize>, Vec<String>)>::new();
    for (at, value) in values.iter().enumerate() {
        let Some(text) = text(value) else { return Ok(None) };
        let (positions, texts) = by_owner.entry(owner(value, txn.topology().map.claim_shards)).or_default();
        positions.push(at);
        texts.push(text);
    }
    for (&shard, (_, texts)) in &by_owner {
        let values = [key, &calls::json(texts)];
        let parameters = match reader {
            Reader::ForeignKey => calls::prepare(txn, shard, &values).await?,
            Reader::Client => {
                txn.join(&ShardSet::one(shard), Access::Read).await?;
                [""].iter().chain(&values).map(Parameter::text).collect()
            }
        };
        let connection = txn.connection(shard)?;
        connection.send_prepared(LOCATE, &parameters, ReplyAction::Keep);
        connection.flush().await?;
    }
    let (mut claims, mut is_known) = (vec![None; values.len()], true);
    for (&shard, (positions, _)) in &by_owner {
        let rows = txn.connection(shard)?.answer().await.map_err(calls::without_origin)?.rows;
        is_known &= rows.len() == positions.len();
        for (&at, text) in positions.iter().zip(rows.concat()) {
            let unreadable = || Error::protocol(format!("shard {shard} has an unreadable claim"));
            claims[at] = text.map(|text| Claim::parse(&text).ok_or_else(unreadable)).transpose()?;
        }
    }
    Ok(is_known.then_some(claims))
}

impl Claim {
    fn parse(text: &str) -> Option<Self> {
        let (holder, version) = text.split_once(' ')?;
        Some(Self { holder: ShardId(holder.parse().ok()?), version: version.parse().ok()? })
    }
}

/// `None` for a text that Postgres rejects.
fn text(value: &Key) -> Option<String> {
    match value {
        Key::Text(bytes) => str::from_utf8(bytes).ok().filter(|text| !text.contains('\0')).map(str::to_owned),
        other => Some(other.to_string()),
    }
}
