//! Routing hints: a comment or a setting that names a shard, or a key that stands for one. A comment wins over a
//! setting. Without either, a statement pays one comparison and one scan for a colon.

mod comment;
mod steer;

use std::sync::Arc;

pub use self::comment::in_comments;
use super::Session;
use crate::prepared::Prepared;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::sqlstate;
use shardwire_planner::{Arguments, Context, Destination, Route};
use shardwire_sql::lexer::Statement;
use shardwire_txn::transaction::{Block, Scope};

const SHARD_SETTINGS: [&str; 2] = ["shardwire.shard", "pgdog.shard"];
const KEY_SETTINGS: [&str; 2] = ["shardwire.sharding_key", "pgdog.sharding_key"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hint {
    Shard(ShardId),
    Key(Arc<str>),
}

#[derive(Default)]
pub struct Hints {
    /// In the statement that is about to be routed.
    pub commented: Option<Hint>,
    set: Option<Hint>,
    /// That of the settings that `set` was read from.
    fingerprint: u128,
}

impl Hint {
    fn shard(number: &str) -> Result<Self> {
        let invalid = |_| {
            Error::new(
                sqlstate::INVALID_PARAMETER_VALUE,
                format!("a routing hint must name a shard by number, not {number:.40?}"),
            )
        };
        number.trim().parse().map(|number| Self::Shard(ShardId(number))).map_err(invalid)
    }
}

impl Hints {
    #[inline]
    pub fn read_comments(&mut self, prepared: &Prepared) -> Result<()> {
        self.commented = match prepared.hint.get() {
            Some(hint) => Some(hint.clone()),
            None => in_comments(prepared.statement().text)?.pop().flatten(),
        };
        Ok(())
    }
}

pub fn is_setting(names: &[String]) -> bool {
    names.iter().any(|name| SHARD_SETTINGS.contains(&name.as_str()) || KEY_SETTINGS.contains(&name.as_str()))
}

impl Session {
    /// Where the statement runs, once any hint has had its say.
    #[inline]
    pub(super) fn hinted_destination(&mut self, route: &Route, arguments: &Arguments<'_>) -> Result<Destination> {
        let destination = self.destination(route, arguments)?;
        let destination = self.follow_hint(route, destination, arguments)?;
        self.txn.expect_draws(&route.effects, route.colos > 0);
        // A distributed statement may come here twice, so it is judged when its run is planned.
        if destination != Destination::Distributed {
            self.guard_colos(route.colos)?;
        }
        Ok(destination)
    }

    #[inline]
    fn follow_hint(
        &mut self,
        route: &Route,
        destination: Destination,
        arguments: &Arguments<'_>,
    ) -> Result<Destination> {
        // A statement that only changes settings may be the one that takes a bad hint back.
        if route.only_settings {
            return Ok(destination);
        }
        if self.hints.fingerprint != self.txn.settings().fingerprint {
            self.read_hint_settings()?;
        }
        let Some(hint) = self.hints.commented.as_ref().or(self.hints.set.as_ref()) else { return Ok(destination) };
        self.check_hint(hint)?;
        let (catalog, map) = (self.txn.catalog(), &self.txn.topology().map);
        let search_path = &self.txn.settings().search_path;
        let context = Context { catalog, map, search_path, parameter_types: arguments.types };
        steer::Steering { route, destination, arguments, context }.follow(hint)
    }

    /// As in PgDog, a hint that is set in a transaction block ends with it, even without `LOCAL`. It replaces any other.
    pub(super) async fn set_hint(&mut self, statement: &Statement<'_>, names: &[String], scope: Scope) -> Result<()> {
        let scope = if self.txn.block() == Block::Explicit { Scope::Local } else { scope };
        let set = if scope == Scope::Local { "SET LOCAL" } else { "SET" };
        let name = if statement.is_any(1, "local session") { 2 } else { 1 };
        self.txn.set(&format!("{set} {}", statement.slice(name..statement.tokens.len())), names, scope).await?;
        let in_force = SHARD_SETTINGS.into_iter().chain(KEY_SETTINGS).filter(|name| self.hint_setting(name).is_some());
        let (own, others): (Vec<_>, Vec<_>) = in_force.map(String::from).partition(|name| names.contains(name));
        for other in others.into_iter().filter(|_| !own.is_empty()) {
            self.txn.set(&format!("{set} {other} = ''"), &[other], scope).await?;
        }
        self.read_hint_settings()?;
        self.hints.set.iter().try_for_each(|hint| self.check_hint(hint))
    }

    fn hint_setting(&self, name: &str) -> Option<&str> {
        self.txn.settings().get(name).filter(|text| !text.is_empty())
    }

    fn read_hint_settings(&mut self) -> Result<()> {
        let value = |names: [&str; 2]| names.iter().find_map(|name| self.hint_setting(name));
        self.hints.set = match value(SHARD_SETTINGS) {
            Some(number) => Some(Hint::shard(number)?),
            None => value(KEY_SETTINGS).map(|key| Hint::Key(key.into())),
        };
        self.hints.fingerprint = self.txn.settings().fingerprint;
        Ok(())
    }

    fn check_hint(&self, hint: &Hint) -> Result<()> {
        let count = self.txn.topology().map.shard_count();
        match hint {
            Hint::Shard(shard) if shard.index() >= count => Err(Error::new(
                sqlstate::INVALID_PARAMETER_VALUE,
                format!("the routing hint names shard {shard}, which does not exist"),
            )
            .with_hint(format!("Shards are numbered from 0 to {}.", count - 1))),
            _ => Ok(()),
        }
    }
}
