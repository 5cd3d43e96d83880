//! Finds the parents of a foreign key by the claims of the unique column that it refers to.

use std::collections::BTreeMap;

use super::calls::KeyFunction;
use crate::look_up::claims::{self, Reader};
use shardwire_base::error::Result;
use shardwire_base::placement::{Key, KeyType, ShardId};
use shardwire_catalog::{Catalog, KeyKind};
use shardwire_txn::transaction::Transaction;

/// A parent may move or go between the reading of its claim and its lock.
const MOST_ROUNDS: usize = 3;

/// Locks the parents of the foreign key's entries, and returns the entries that have none. Those of which the claims
/// cannot tell stay in `missing`.
pub async fn lock_by_claims(id: &str, missing: &mut Vec<String>, txn: &mut Transaction) -> Result<Vec<String>> {
    let mut absent = Vec::new();
    let Some((unique, key_type)) = referenced_column(id, txn.catalog()).filter(|_| !missing.is_empty()) else {
        return Ok(absent);
    };
    for _ in 0..MOST_ROUNDS {
        let fields: Vec<_> = missing.iter().map(|entry| only_field(entry)).collect();
        let values = fields.iter().map(|field| key_type.read_text(field.as_ref()?.as_bytes()));
        let Some(values) = values.collect::<Option<Vec<Key>>>() else { break };
        let Some(claims) = claims::read(&unique, &values, Reader::ForeignKey, txn).await? else { break };
        let mut by_holder = BTreeMap::<ShardId, Vec<String>>::new();
        for (entry, claim) in missing.drain(..).zip(claims) {
            claim.map_or(&mut absent, |claim| by_holder.entry(claim.holder).or_default()).push(entry);
        }
        for (holder, entries) in by_holder {
            missing.extend(KeyFunction::ParentApply(id).filter(txn, holder, "find", &entries).await?);
        }
    }
    Ok(absent)
}

/// The id of its unique key, and its type.
fn referenced_column(id: &str, catalog: &Catalog) -> Option<(String, KeyType)> {
    let KeyKind::Foreign { parent, parent_columns, .. } = catalog.cross_shard_key(id)?.kind else { return None };
    let (position, unique) = catalog.unique_columns(parent).into_iter().find(|(at, _)| parent_columns == [*at])?;
    Some((unique, KeyType::from_oid(catalog.base_type(parent.columns.get(position)?.type_oid))?))
}

/// The value of a row of one column, in Postgres's text format. `None` if it ends with a space, which a `character`
/// column does not compare.
fn only_field(entry: &str) -> Option<String> {
    let field = entry.strip_prefix('(')?.strip_suffix(')')?;
    let value = match field.strip_prefix('"') {
        Some(quoted) => quoted.strip_suffix('"')?.replace("\"\"", "\"").replace("\\\\", "\\"),
        None => field.to_owned(),
    };
    (!field.is_empty() && !value.ends_with(' ')).then_some(value)
}
