//! Writes every copy of a reference table, and fails unless all of them stored the same rows.

mod attempts;

pub(super) use self::attempts::{Attempts, Sharing};
use super::cursor::Position;
use super::returned::{self, Returned, Tally};
use super::{Surroundings, WriteParameters, WrittenRows, replay, row_count};
use crate::read::Arrays;
use crate::shard_rows::ShardRows;
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::sqlstate;
use shardwire_base::wire::Format;
use shardwire_planner::write::{self, Copies, Reference};
use shardwire_txn::transaction::Transaction;

/// What one copy wrote. Rows may come in any order, so their hashes are added up.
#[derive(Default, PartialEq, Eq)]
struct WriteChecksum {
    count: u64,
    hash: i64,
}

/// What the client's role may do with a table.
pub(super) struct Rights {
    reads: bool,
    inserts: bool,
    has_row_security: bool,
}

impl Rights {
    pub async fn on(copies: &Copies, txn: &mut Transaction) -> Result<Self> {
        let row = txn.query(ShardId::HOME, &copies.rights, &[]).await?.rows.pop().unwrap_or_default();
        let [reads, inserts, has_row_security] =
            [0, 1, 2].map(|at| row.get(at).is_some_and(|value| value.as_deref() == Some("t")));
        Ok(Self { reads, inserts, has_row_security })
    }

    pub fn sees_all_rows(&self) -> bool {
        self.reads && !self.has_row_security
    }
}

pub(super) async fn run(
    reference: &Reference,
    around: Surroundings<'_>,
    txn: &mut Transaction,
    values: &WriteParameters,
    formats: Vec<Format>,
) -> Result<WrittenRows> {
    let shards = txn.topology().map.all_shards().clone();
    txn.join(&shards, Access::Write).await?;
    let rights = Rights::on(&reference.copies, txn).await?;
    let may_compare = rights.reads && (rights.inserts || !reference.inserts_all_columns);
    if !may_compare || rights.has_row_security && reference.is_blind {
        return match &reference.fallback {
            Ok(replay) => replay::run(replay, around, txn, values, formats).await,
            Err(refusal) => Err(values.prefer_denial(around.sql, txn, refusal).await),
        };
    }
    let cursor = around.cursor.filter(|_| reference.at_cursor);
    let first = cursor.map_or(ShardId::HOME, |cursor| cursor.shard);
    let sharing = match reference.carried {
        _ if first != ShardId::HOME || !reference.returns_hash => Sharing::Alone,
        Some(_) => Sharing::Carried,
        None => Sharing::Repeated,
    };
    let mut attempts = Attempts::new(std::slice::from_ref(&reference.copies), sharing);
    loop {
        attempts.begin(txn).await?;
        if first != ShardId::HOME {
            attempts.turn_to(first, txn).await?;
        }
        let mut carried = match &reference.carried {
            Some(transport) => Some(Arrays::new(transport, txn).await?),
            None => None,
        };
        let (returned, home) = write_first(reference, cursor, txn, values, formats.clone(), carried.as_mut()).await?;
        let values = match carried.as_mut().zip(reference.carried.as_ref()) {
            Some((arrays, transport)) => &WriteParameters {
                parameters: arrays.take(),
                types: transport.array_types(),
                ..WriteParameters::default()
            },
            None => values,
        };
        let statement = values.statement(&reference.follower)?;
        let request = statement.request(&[Format::Binary][..usize::from(reference.returns_hash)]);
        let Some(digests) = attempts.follow(first, &request, txn, |rows, txn| Box::pin(checksum(rows, txn))).await?
        else {
            attempts.undo(txn).await?;
            continue;
        };
        if let Some((shard, digest)) = digests.into_iter().find(|(_, digest)| *digest != home) {
            if attempts.undo(txn).await? {
                continue;
            }
            return Err(diverged(&reference.copies, shard, digest.count == home.count));
        }
        if !reference.returns_hash {
            compare_copies(&reference.copies, txn).await?;
        }
        attempts.keep(txn)?;
        return Ok(returned.done(Tally { count: home.count, ..Tally::default() }));
    }
}

async fn checksum(mut rows: ShardRows, txn: &mut Transaction) -> Result<WriteChecksum> {
    let mut digest = WriteChecksum::default();
    while let Some(row) = rows.next(txn).await? {
        digest.add(&returned::values(&row)?)?;
    }
    digest.count = row_count(&rows.finish(txn).await?);
    Ok(digest)
}

/// Fails if the copies of a reference table differ. Every shard must have joined, with the table locked.
pub async fn compare_copies(copies: &Copies, txn: &mut Transaction) -> Result<()> {
    let Some(audit) = &copies.audit else { return Ok(()) };
    let home = txn.query(ShardId::HOME, audit, &[]).await?;
    for shard in txn.topology().map.all_shards().clone().iter().filter(|&shard| shard != ShardId::HOME) {
        if txn.query(shard, audit, &[]).await?.rows != home.rows {
            return Err(diverged(copies, shard, true));
        }
    }
    Ok(())
}

async fn write_first(
    reference: &Reference,
    cursor: Option<Position>,
    txn: &mut Transaction,
    values: &WriteParameters,
    mut formats: Vec<Format>,
    mut carried: Option<&mut Arrays>,
) -> Result<(Returned, WriteChecksum)> {
    let shown = formats.len();
    formats.extend(reference.carried.iter().flat_map(|transport| transport.formats()));
    let hash_at = formats.len();
    formats.extend(reference.returns_hash.then_some(Format::Binary));
    let (mut sql, values, gathered) = values.completed(&reference.home, txn).await?;
    if cursor.is_some_and(|cursor| cursor.is_gone) {
        sql = write::without_cursor(&sql)?;
    }
    let shard = cursor.map_or(ShardId::HOME, |cursor| cursor.shard);
    let mut rows = ShardRows::open(txn, shard, &values.statement(&sql)?.request(&formats), false).await?;
    let (mut returned, mut digest) = (Returned::new(txn), WriteChecksum::default());
    while let Some(row) = rows.next(txn).await? {
        let row = returned::values(&row)?;
        if shown > 0 {
            returned.keep(&returned::data_row(row.iter().take(shown))).await?;
        }
        if let Some(arrays) = &mut carried {
            arrays.push(&returned::data_row(row.iter().take(hash_at).skip(shown)))?;
        }
        if reference.returns_hash {
            digest.add(&row)?;
        }
    }
    digest.count = row_count(&rows.finish(txn).await?);
    gathered.map_or(Ok(()), |gathered| gathered.finish(txn))?;
    Ok((returned, digest))
}

impl WriteChecksum {
    fn add(&mut self, row: &[Option<&[u8]>]) -> Result<()> {
        self.hash = self.hash.wrapping_add(returned::int8(row.last().copied().flatten())?);
        Ok(())
    }
}

pub(super) fn diverged(copies: &Copies, shard: ShardId, counts_agree: bool) -> Error {
    let table = &copies.table;
    if counts_agree && copies.audit.is_some() {
        return Error::refused(
            format!("a trigger of reference table \"{table}\" gives its copies different values"),
            "Each shard runs the trigger for itself. Set values that depend on the server in the statement instead.",
        );
    }
    Error::new(
        sqlstate::T_R_SERIALIZATION_FAILURE,
        format!("the write would leave reference table \"{table}\" different on shards 0 and {shard}"),
    )
    .with_hint("Try again. If it fails again, the copies already differ, or the statement depends on its server.")
}
