//! Which proposed rows an upsert's shards must pass over, and what they report of those rows.

use std::collections::BTreeMap;

use crate::keys::calls::{self, KeyFunction};
use crate::keys::unique::Conflicts;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_txn::transaction::Transaction;

/// Stands for every value. No entry looks like it, since an entry is a row.
const ANY_VALUE: &str = "*";

/// By key and value.
type Places = BTreeMap<String, BTreeMap<String, Place>>;

#[derive(Clone, Copy)]
struct Place {
    /// The shard that keeps the value's claim, and the one with its row.
    owner: ShardId,
    holder: ShardId,
}

#[derive(Default)]
pub struct Diversion {
    /// The shards that the statement proposes rows on.
    pub sources: ShardSet,
    /// Values that existing rows have. They are diverted everywhere.
    held: Places,
    /// New values that the statement proposes on several shards. They are diverted on all but that of the first row.
    repeated: Places,
}

/// Values of one key that are diverted everywhere for one run; all of them without `entries`.
pub struct Survey {
    pub key: String,
    pub entries: Option<Vec<String>>,
}

#[derive(Default)]
pub struct Proposals {
    /// In the statement's order, if that is known.
    pub diverted: Vec<Proposal>,
    pub is_ordered: bool,
    /// How many rows the statement proposed in all.
    pub total: usize,
    /// One Postgres could propose the rows in any order.
    pub has_any_order: bool,
}

pub struct Proposal {
    shard: ShardId,
    /// Its position among the proposed rows.
    pub rank: usize,
    entry: String,
    /// As text, after the table's `BEFORE` triggers.
    pub row: String,
}

impl Diversion {
    /// A key of which existing rows hold some values.
    pub fn held_key(&self) -> Option<&str> {
        self.held.iter().find(|(_, values)| !values.is_empty()).map(|(id, _)| id.as_str())
    }

    pub fn is_held(&self, id: &str, entry: &str) -> bool {
        self.held.get(id).is_some_and(|values| values.contains_key(entry))
    }

    /// Returns whether anything is diverted.
    pub async fn begin(&self, survey: Option<&Survey>, txn: &mut Transaction) -> Result<bool> {
        if survey.is_none() && self.held_key().is_none() && self.repeated.is_empty() {
            return Ok(false);
        }
        for shard in self.sources.iter() {
            let mut by_key = BTreeMap::<&String, Vec<String>>::new();
            // The trigger of one key hides a row from those of later keys, so a survey of all rows diverts nothing else.
            if survey.is_none_or(|survey| survey.entries.is_some()) {
                self.held.iter().for_each(|(id, values)| by_key.entry(id).or_default().extend(values.keys().cloned()));
                for (id, values) in &self.repeated {
                    let later = values.iter().filter(|(_, place)| place.holder != shard);
                    by_key.entry(id).or_default().extend(later.map(|(entry, _)| entry.clone()));
                }
            }
            if let Some(Survey { key, entries }) = survey {
                by_key.entry(key).or_default().extend(entries.clone().unwrap_or_else(|| vec![ANY_VALUE.into()]));
            }
            for (id, entries) in by_key {
                calls::call(txn, shard, "expect_conflicts", &[id, &calls::json(&entries)]).await?;
            }
        }
        Ok(true)
    }

    /// Takes the rows that the key `wanted` has diverted. `dealt` has the shard of each row that the router sent.
    pub async fn end(
        &self,
        wanted: Option<&str>,
        keys: &[String],
        dealt: &[ShardId],
        txn: &mut Transaction,
    ) -> Result<Proposals> {
        let mut shards = Vec::new();
        for shard in self.sources.iter() {
            let (seen, rows) = take_diverted(shard, wanted.unwrap_or_default(), keys, txn).await?;
            shards.extend((seen > 0).then_some((shard, seen, rows)));
        }
        let (mut proposals, is_one_shard) = (Proposals { is_ordered: true, ..Proposals::default() }, shards.len() == 1);
        for (shard, seen, rows) in shards {
            let ranks: Vec<usize> = (0..dealt.len()).filter(|&rank| dealt[rank] == shard).collect();
            proposals.is_ordered &= is_one_shard || ranks.len() == seen;
            proposals.total += seen;
            let ranked = |row: Proposal| Proposal { rank: ranks.get(row.rank).copied().unwrap_or(row.rank), ..row };
            proposals.diverted.extend(rows.into_iter().map(ranked));
        }
        proposals.diverted.sort_by_key(|proposal| proposal.rank);
        Ok(proposals)
    }

    pub fn by_holder<'p>(&self, id: &str, proposals: &'p Proposals) -> Result<BTreeMap<ShardId, Vec<&'p Proposal>>> {
        let mut by_holder = BTreeMap::<_, Vec<_>>::new();
        for proposal in &proposals.diverted {
            let place = self.held.get(id).and_then(|values| values.get(&proposal.entry));
            by_holder.entry(place.ok_or_else(|| unexpected(proposal.shard))?.holder).or_default().push(proposal);
        }
        Ok(by_holder)
    }

    /// Looks up who holds the known values and those of `conflicts` now. Returns those of the latter that nobody holds,
    /// for one key.
    pub async fn find_holders(
        &mut self,
        conflicts: &Conflicts,
        txn: &mut Transaction,
    ) -> Result<Option<(String, Vec<(ShardId, String)>)>> {
        let mut wanted = BTreeMap::<(String, ShardId), Vec<String>>::new();
        for (id, values) in std::mem::take(&mut self.held) {
            values
                .into_iter()
                .for_each(|(entry, place)| wanted.entry((id.clone(), place.owner)).or_default().push(entry));
        }
        for (id, values) in conflicts {
            values
                .iter()
                .for_each(|(owner, entry)| wanted.entry((id.clone(), *owner)).or_default().push(entry.clone()));
        }
        for ((id, owner), entries) in wanted {
            let places = places(&id, owner, entries, txn).await?;
            self.held.entry(id).or_default().extend(places);
        }
        for (id, values) in &mut self.repeated {
            values.retain(|entry, _| self.held.get(id).is_none_or(|held| !held.contains_key(entry)));
        }
        Ok(conflicts.iter().find_map(|(id, values)| {
            let unheld: Vec<_> = values.iter().filter(|(_, entry)| !self.is_held(id, entry)).cloned().collect();
            (!unheld.is_empty()).then(|| (id.clone(), unheld))
        }))
    }

    /// Asks all shards for the claims of these rows' values. Returns whether a new one is held away from its row's shard.
    pub async fn search_holders(&mut self, id: &str, proposals: &Proposals, txn: &mut Transaction) -> Result<bool> {
        let (mut found, mut is_new) = (BTreeMap::new(), false);
        let entries: Vec<String> = proposals.diverted.iter().map(|proposal| proposal.entry.clone()).collect();
        for owner in txn.topology().map.all_shards().clone().iter() {
            found.extend(places(id, owner, entries.clone(), txn).await?);
        }
        for Proposal { shard, entry, .. } in &proposals.diverted {
            if let Some(&place) = found.get(entry).filter(|place| place.holder != *shard) {
                is_new |= self.held.entry(id.to_owned()).or_default().insert(entry.clone(), place).is_none();
            }
        }
        Ok(is_new)
    }

    /// Gives each value to the shard of the first row that proposes it. Returns false if that may not be what one
    /// Postgres does: with several arbiters, the first row may be passed over for the sake of another.
    pub fn prefer_first_rows(
        &mut self,
        id: &str,
        values: &[(ShardId, String)],
        proposals: &Proposals,
        has_one_arbiter: bool,
    ) -> bool {
        let mut shards = BTreeMap::<&str, Vec<ShardId>>::new();
        proposals.diverted.iter().for_each(|proposal| shards.entry(&proposal.entry).or_default().push(proposal.shard));
        values.iter().all(|(owner, entry)| {
            let Some([first, rest @ ..]) = shards.get(entry.as_str()).map(Vec::as_slice) else { return true };
            let mut after_others = rest.iter().skip_while(|shard| *shard == first).peekable();
            if after_others.peek().is_none() {
                return true;
            }
            let place = Place { owner: *owner, holder: *first };
            self.repeated.entry(id.to_owned()).or_default().insert(entry.clone(), place);
            let is_next_known = has_one_arbiter || after_others.all(|shard| shard != first);
            proposals.has_any_order || proposals.is_ordered && is_next_known
        })
    }

    /// Whether each repeated value has a row now, so that the later rows were rightly passed over.
    pub async fn were_first_rows_stored(&self, txn: &mut Transaction) -> Result<bool> {
        for (id, values) in &self.repeated {
            let mut by_owner = BTreeMap::<ShardId, Vec<String>>::new();
            values.iter().for_each(|(entry, place)| by_owner.entry(place.owner).or_default().push(entry.clone()));
            for (owner, entries) in by_owner {
                if entries.len() != places(id, owner, entries, txn).await?.len() {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }
}

/// Ends the diversion on one shard. Returns how many rows were proposed there, and those that were diverted.
pub async fn take_diverted(
    shard: ShardId,
    id: &str,
    keys: &[String],
    txn: &mut Transaction,
) -> Result<(usize, Vec<Proposal>)> {
    let read = |row: calls::TextRow| {
        let [_, Some(rank), Some(entry), Some(row)] = <[_; 4]>::try_from(row).ok()? else { return None };
        Some(Proposal { shard, rank: rank.parse().ok()?, entry, row })
    };
    let mut rows = calls::call(txn, shard, "take_diverted", &[id, &calls::json(keys)]).await?;
    let seen = rows.pop().and_then(|last| last.first()?.as_ref()?.parse().ok());
    seen.zip(rows.into_iter().map(read).collect()).ok_or_else(|| unexpected(shard))
}

/// Those of the values whose claims this shard has.
async fn places(id: &str, owner: ShardId, entries: Vec<String>, txn: &mut Transaction) -> Result<Vec<(String, Place)>> {
    let holders = KeyFunction::Apply(id).run(txn, (owner, owner), "holder", &entries).await?;
    let place = |(entry, holder): (String, Option<String>)| {
        Some((entry, Place { owner, holder: ShardId(holder?.parse().ok()?) }))
    };
    Ok(entries.into_iter().zip(holders).filter_map(place).collect())
}

fn unexpected(shard: ShardId) -> Error {
    Error::protocol(format!("shard {shard} diverted an unexpected row"))
}
