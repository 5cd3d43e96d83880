//! Asks Postgres what only it knows about a batch of rows: defaults of omitted columns, and keys in another encoding.
//!
//! A connection in `COPY` answers nothing else, so these queries run between the statements that load each batch.

use super::encode::put_field;
use crate::shard_rows::ShardRows;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::type_oid;
use shardwire_base::wire::{self, Parameter, backend};
use shardwire_cluster::connection::Request;
use shardwire_planner::clock;
use shardwire_planner::copy::{CopyIn, Format};
use shardwire_sql::lexer::OwnedStatement;
use shardwire_txn::transaction::Transaction;

/// For each of `count` rows, the encoded defaults that are put before the client's fields.
pub async fn prefixes(plan: &CopyIn, txn: &mut Transaction, count: usize) -> Result<Vec<Vec<u8>>> {
    let format = if plan.options.format == Format::Binary { wire::Format::Binary } else { wire::Format::Text };
    let (mut parameters, mut types) = (vec![Parameter::text(count.to_string())], vec![type_oid::INT8]);
    let is_off_clock = txn.clock().shard().is_some_and(|shard| shard != ShardId::HOME);
    let pinned = clock::pin(&OwnedStatement::new(&plan.fill.sql)?.statement(), 2).filter(|_| is_off_clock);
    if pinned.is_some() {
        parameters.extend(txn.clock_parameters().await?);
        types.extend(clock::TYPES);
    }
    let sql = pinned.as_deref().unwrap_or(&plan.fill.sql);
    let request = Request { sql, types: &types, parameters: &parameters, result_formats: &[format] };
    let mut rows = ShardRows::open(txn, ShardId::HOME, &request, false).await?;
    let mut prefixes = Vec::with_capacity(count);
    while let Some(row) = rows.next(txn).await? {
        prefixes.push(prefix(plan, backend::row_values(&row)?)?);
    }
    rows.finish(txn).await.map(|_| prefixes)
}

pub fn prefix<'v>(plan: &CopyIn, values: impl Iterator<Item = Result<Option<&'v [u8]>>>) -> Result<Vec<u8>> {
    let mut prefix = Vec::new();
    for value in values {
        put_field(&plan.options, value?, true, &mut prefix);
        prefix.extend((plan.options.format != Format::Binary).then_some(plan.options.delimiter));
    }
    if plan.options.encoding.is_some() && plan.options.format != Format::Binary && !prefix.is_ascii() {
        return Err(Error::refused(
            "a default value cannot be converted to the ENCODING of the data",
            "Send the data as UTF-8.",
        ));
    }
    Ok(prefix)
}

/// Appends each field in UTF-8, up to the first that is not valid.
pub async fn convert(encoding: &str, fields: &[&[u8]], txn: &mut Transaction, out: &mut Vec<Vec<u8>>) -> Result<()> {
    const SQL: &str = "SELECT pg_catalog.convert_from(pg_catalog.decode(field, 'hex'), $2) \
                       FROM pg_catalog.unnest(pg_catalog.string_to_array($1, ',')) AS field";
    let list = fields.iter().map(hex::encode).collect::<Vec<_>>().join(",");
    let request = Request { parameters: &[Parameter::text(list), Parameter::text(encoding)], ..Request::new(SQL) };
    let mut rows = ShardRows::open(txn, txn.any_shard(), &request, false).await?;
    while let Some(row) = rows.next(txn).await? {
        out.push(backend::row_values(&row)?.next().transpose()?.flatten().unwrap_or_default().to_vec());
    }
    rows.finish(txn).await.map(drop)
}
