//! Matches another shard's relations and types to the home shard's, by their names.

use foldhash::HashMap;

use crate::oids::BinaryLayout;
use crate::queries::parse;
use crate::{Catalog, Oid, Type, TypeKind, rows};
use shardwire_base::error::Result;
use shardwire_base::placement::ShardId;

impl Catalog {
    /// Takes over a shard's result of `Query::oids` for these objects, or for all.
    pub fn match_oids(&mut self, shard: ShardId, objects: Option<&[Oid]>, answer: &str) -> Result<()> {
        let rows::ShardOids { types, relations } = parse(answer)?;
        let types: HashMap<_, _> = (types.iter())
            .filter_map(|(schema, name, oid)| Some((self.type_named(Some(schema), name, &[])?.oid, *oid)))
            .collect();
        let relations: HashMap<_, _> = (relations.iter())
            .filter_map(|(schema, name, oid)| Some((self.relation(Some(schema), name, &[])?.oid, *oid)))
            .collect();
        self.oids.resize_with(self.oids.len().max(shard.index() + 1), Default::default);
        let objects = objects.map_or_else(|| self.rows.keys().copied().collect(), <[Oid]>::to_vec);
        let (map, mut has_changed) = (&mut self.oids[shard.index()], false);
        map.set_layouts(self.layouts.clone());
        for home in objects {
            has_changed |= map.pair(home, types.get(&home).copied(), relations.get(&home).copied());
        }
        if has_changed {
            self.renew();
        }
        Ok(())
    }

    /// Updates the binary layouts of the changed types, and has every shard's map forget the dropped objects.
    pub(super) fn follow_layouts(&mut self, changed: &[Oid]) {
        for &oid in changed {
            self.layouts.set(oid, self.user.types.by_oid(oid).and_then(|of| self.layout(of)));
            if self.rows.get(&oid).is_none() {
                self.oids.iter_mut().for_each(|map| _ = map.pair(oid, None, None));
            }
        }
        self.oids.iter_mut().for_each(|map| map.set_layouts(self.layouts.clone()));
    }

    fn layout(&self, of: &Type) -> Option<BinaryLayout> {
        match self.type_by_oid(self.base_type(of.oid))?.kind {
            TypeKind::Array { .. } => Some(BinaryLayout::Array),
            TypeKind::Composite { .. } => Some(BinaryLayout::Record),
            TypeKind::Range { element } => Some(BinaryLayout::Range { element }),
            TypeKind::Multirange { range } => match self.type_by_oid(range)?.kind {
                TypeKind::Range { element } => Some(BinaryLayout::Multirange { element }),
                _ => None,
            },
            _ => None,
        }
    }
}
