//! Applies a routing hint to a statement. A hint narrows which shard's rows the statement sees. It never decides where
//! a row is stored, and never sends to one shard what must reach all.

use super::{Hint, Hints};
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ColoId, Distribution, KeyType, ShardId};
use shardwire_base::sqlstate;
use shardwire_catalog::{Behavior, Relation, RelationKind};
use shardwire_planner::{Arguments, Confinement, Context, Destination, Footprint, Keys, Locality, Purpose, Route};

/// Commands after which the shards still agree, though only one ran them.
const UPKEEP: &str = "vacuum analyze analyse reindex cluster checkpoint";
/// Names that need the home shard: clients know types by its OIDs, and some sequences give values only there.
const HOME_NAMES: [&str; 5] = ["pg_type", "nextval", "currval", "setval", "lastval"];

pub struct Steering<'a> {
    pub route: &'a Route,
    /// Where the statement would run without the hint.
    pub destination: Destination,
    pub arguments: &'a Arguments<'a>,
    pub context: Context<'a>,
}

fn refusal(shard: ShardId, because: &str) -> Error {
    let hint = "Remove the comment or RESET the setting: the router finds the shards by itself.";
    Error::refused(format!("a routing hint cannot confine this statement to shard {shard}: {because}"), hint)
}

impl Hints {
    /// Whether the statement that was last routed is meant for one shard, as that shard is.
    pub fn names_shard(&self) -> bool {
        matches!(self.commented.as_ref().or(self.set.as_ref()), Some(Hint::Shard(_)))
    }
}

impl Steering<'_> {
    pub fn follow(&self, hint: &Hint) -> Result<Destination> {
        match (hint, self.route.footprint().filter(|footprint| !footprint.scans.is_empty())) {
            (Hint::Shard(shard), Some(footprint)) => self.confine(footprint, *shard),
            (Hint::Shard(shard), None) => self.move_to(*shard),
            (Hint::Key(key), Some(footprint)) => self.supply_key(footprint, key),
            (Hint::Key(key), None) => Ok(self.move_near(key)),
        }
    }

    fn confine(&self, footprint: &Footprint, shard: ShardId) -> Result<Destination> {
        let mut keyed = footprint.scans.iter().filter(|scan| scan.purpose == Purpose::Find && scan.keys != Keys::All);
        let is_elsewhere = matches!(self.destination, Destination::Shard(own) if own != shard)
            || !keyed.all(|scan| self.is_within(scan, shard));
        let mut stores = footprint.scans.iter().filter(|scan| scan.purpose == Purpose::Store);
        if footprint.needs_home && shard != ShardId::HOME {
            Err(refusal(shard, "it also uses an unsharded table, or something else that only shard 0 has"))
        } else if is_elsewhere && self.route.access == Access::Write {
            Err(refusal(shard, "it writes by keys that belong on another"))
        } else if stores.all(|scan| self.is_within(scan, shard)) || self.stores_rows_where_it_finds_them() {
            Ok(Destination::Shard(shard))
        } else {
            Err(refusal(shard, "it may store rows that belong on another"))
        }
    }

    /// Applies a key hint to the tables for which the statement gives no key. The statement's own keys win.
    fn supply_key(&self, footprint: &Footprint, key: &str) -> Result<Destination> {
        let (unkeyed, keyed): (Vec<_>, Vec<_>) = footprint
            .scans
            .iter()
            .filter(|scan| scan.purpose == Purpose::Find)
            .partition(|scan| scan.keys == Keys::All);
        let Some(first) = unkeyed.first().filter(|_| self.destination == Destination::Distributed) else {
            return Ok(self.destination);
        };
        let shard = self.owner(first.colo, first.key_type, key).ok_or_else(|| {
            Error::new(
                sqlstate::INVALID_TEXT_REPRESENTATION,
                format!("the routing hint {key:.80?} is not a key of {}", first.table),
            )
            .with_detail(format!("Its shard key has the type {}.", first.key_type))
        })?;
        if unkeyed.iter().any(|scan| self.owner(scan.colo, scan.key_type, key) != Some(shard)) {
            return Err(refusal(shard, "its tables are in colos that keep this key on different shards"));
        }
        if !keyed.iter().all(|scan| self.is_within(scan, shard)) {
            return Err(refusal(shard, "it names keys that are on another"));
        }
        self.confine(footprint, shard)
    }

    /// Applies a shard hint to a statement in which the planner found no scan of a sharded table.
    fn move_to(&self, shard: ShardId) -> Result<Destination> {
        let is_upkeep = self.arguments.statement.is_any(0, UPKEEP);
        if self.destination == Destination::Anywhere || is_upkeep || self.reads_what_every_shard_has() {
            return Ok(Destination::Shard(shard));
        }
        match self.destination {
            Destination::Distributed if self.context.map.shard_count() > 1 => {
                Err(refusal(shard, "schema changes, COPY and writes to reference tables or by functions need all"))
            }
            destination => Ok(destination),
        }
    }

    /// Applies a key hint to a statement with no sharded table. The key's colo is then unknown, so the hint counts only
    /// if all colos whose key type fits put it on the same shard.
    fn move_near(&self, key: &str) -> Destination {
        let is_movable = match self.destination {
            Destination::Anywhere => true,
            Destination::Shard(_) => false,
            Destination::Distributed => self.reads_what_every_shard_has(),
        };
        let tables = self.context.catalog.relations();
        let mut owners = tables.filter_map(|table| self.owner(table.key()?.0, table.key_type?, key));
        match owners.next() {
            Some(shard) if is_movable && owners.all(|other| other == shard) => Destination::Shard(shard),
            _ => self.destination,
        }
    }

    fn owner(&self, colo: ColoId, key_type: KeyType, key: &str) -> Option<ShardId> {
        Some(self.context.map.shard_of(colo, &key_type.read_text(key.as_bytes())?))
    }

    fn is_within(&self, scan: &Confinement, shard: ShardId) -> bool {
        let alone = Footprint { needs_home: false, scans: vec![scan.clone()] };
        [Destination::Anywhere, Destination::Shard(shard)]
            .contains(&alone.destination(self.arguments, self.context.map))
    }

    fn stores_rows_where_it_finds_them(&self) -> bool {
        let locality = Locality::of(self.arguments.statement.sql(), &self.context);
        !self.route.calls_routines && locality.is_ok_and(|locality| locality.is_local && !locality.moves_key)
    }

    /// Whether the statement only reads things that any shard can answer for itself, such as the statistics views or a
    /// function that reads a sharded table. Each name is checked as every object that it could refer to.
    fn reads_what_every_shard_has(&self) -> bool {
        let Route { describable, access, effects, .. } = self.route;
        let tokens = 0..self.arguments.statement.tokens.len();
        *describable && *access == Access::Read && effects.is_empty() && !tokens.into_iter().any(|at| self.binds(at))
    }

    /// Whether the token may stand for something that needs the home shard, or all.
    fn binds(&self, at: usize) -> bool {
        let (statement, Context { catalog, search_path, .. }) = (self.arguments.statement, self.context);
        let schema = statement.qualifier(at);
        let schema = schema.as_deref();
        let Some(name) = statement.name(at) else {
            let operators = catalog.operators(schema, statement.spelling(at), search_path);
            return operators.iter().any(|operator| code_binds(&operator.behavior));
        };
        let functions = catalog.functions(schema, &name, search_path);
        HOME_NAMES.contains(&&*name)
            || catalog.relation(schema, &name, search_path).is_some_and(relation_binds)
            || functions.iter().any(|function| {
                let behavior = function.behavior();
                behavior.reach.changes_schema || (!function.is_built_in() && code_binds(&behavior))
            })
    }
}

fn code_binds(Behavior { reach, .. }: &Behavior) -> bool {
    reach.changes_schema || reach.reads.unsharded || !reach.writes.is_empty()
}

fn relation_binds(relation: &Relation) -> bool {
    match (&relation.kind, relation.distribution) {
        (RelationKind::System, _) => false,
        (RelationKind::View { .. }, _) | (_, Distribution::Sharded { .. } | Distribution::Reference) => {
            code_binds(&relation.on_read)
        }
        (_, Distribution::Unsharded) => true,
    }
}
