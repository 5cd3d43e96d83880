//! Rewrites the OIDs in a shard's replies to the home shard's, in place.

use std::sync::Arc;

use shardwire_base::placement::ShardId;
use shardwire_base::wire::HEADER_BYTES;
use shardwire_catalog::{Catalog, OidMap};

#[derive(Default)]
pub(super) struct Translation {
    by: Option<(Arc<Catalog>, ShardId)>,
    /// Position and type of each column of the coming rows whose binary values hold OIDs.
    embedding: Vec<(usize, u32)>,
}

impl Translation {
    pub fn follow(&mut self, catalog: &Arc<Catalog>, shard: ShardId) {
        if !self.by.as_ref().is_some_and(|(current, _)| Arc::ptr_eq(current, catalog)) {
            self.by = Some((Arc::clone(catalog), shard));
        }
    }

    pub fn map(&self) -> Option<&OidMap> {
        self.by.as_ref().and_then(|(catalog, shard)| catalog.oids(*shard))
    }

    pub fn rewrites_rows(&self) -> bool {
        !self.embedding.is_empty()
    }

    /// Rows are rewritten only if their description came right before them.
    pub fn forget_columns(&mut self) {
        self.embedding.clear();
    }

    /// Translates a whole frame. One that is malformed is left as it is, for its reader to reject.
    pub fn rewrite(&mut self, frame: &mut [u8]) -> Option<()> {
        let (catalog, shard) = self.by.as_ref()?;
        let oids = catalog.oids(*shard)?;
        let tag = frame[0];
        let mut rest = frame.get_mut(HEADER_BYTES + 2..)?;
        match tag {
            b't' => rest.chunks_exact_mut(4).for_each(|oid| _ = replace(oid, |oid| oids.type_to_home(oid))),
            b'T' => {
                self.embedding.clear();
                for position in 0.. {
                    let name = memchr::memchr(0, rest)? + 1;
                    let field = &mut rest.split_off_mut(..name + 18)?[name..];
                    replace(&mut field[..4], |oid| oids.relation_to_home(oid));
                    let type_oid = replace(&mut field[6..10], |oid| oids.type_to_home(oid))?;
                    if field[17] == 1 && oids.embeds_oids(type_oid) {
                        self.embedding.push((position, type_oid));
                    }
                }
            }
            b'D' => {
                let mut values = std::iter::from_fn(|| {
                    let length = i32::from_be_bytes(*rest.split_off_mut(..4)?.first_chunk()?);
                    rest.split_off_mut(..usize::try_from(length).unwrap_or(0))
                })
                .enumerate();
                for &(position, type_oid) in &self.embedding {
                    oids.value_to_home(type_oid, values.find(|(at, _)| *at == position)?.1);
                }
            }
            _ => {}
        }
        Some(())
    }
}

fn replace(bytes: &mut [u8], translate: impl Fn(u32) -> u32) -> Option<u32> {
    let oid = translate(u32::from_be_bytes(*bytes.first_chunk()?));
    bytes.copy_from_slice(&oid.to_be_bytes());
    Some(oid)
}
