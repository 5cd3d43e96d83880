//! Routing hints: a comment or a setting that names a shard, or a key that stands for one. A comment wins over a
//! setting. A statement without either costs only one comparison and one scan for a colon.

mod comment;
mod steer;

use std::sync::Arc;

pub use self::comment::in_comments;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::sqlstate;
use shardwire_engine::planning;
use shardwire_planner::{Arguments, Destination, Route};
use shardwire_sql::lexer::Statement;
use shardwire_txn::block::BlockState;
use shardwire_txn::settings::{SettingScope, Settings};
use shardwire_txn::transaction::Transaction;

const SHARD_SETTINGS: [&str; 2] = ["shardwire.shard", "pgdog.shard"];
const KEY_SETTINGS: [&str; 2] = ["shardwire.sharding_key", "pgdog.sharding_key"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hint {
    Shard(ShardId),
    Key(Arc<str>),
}

#[derive(Default)]
pub struct Hints {
    /// The hint in a comment of the statement that is about to be routed.
    pub commented: Option<Hint>,
    set: Option<Hint>,
    /// The fingerprint of the settings that `set` was read from.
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

    fn check(&self, txn: &Transaction) -> Result<()> {
        let count = txn.topology().map.shard_count();
        match self {
            Self::Shard(shard) if shard.index() >= count => Err(Error::new(
                sqlstate::INVALID_PARAMETER_VALUE,
                format!("the routing hint names shard {shard}, which does not exist"),
            )
            .with_hint(format!("Shards are numbered from 0 to {}.", count - 1))),
            _ => Ok(()),
        }
    }
}

pub fn is_setting(names: &[String]) -> bool {
    names.iter().any(|name| SHARD_SETTINGS.contains(&name.as_str()) || KEY_SETTINGS.contains(&name.as_str()))
}

impl Hints {
    /// Where the statement runs under the hint in force. `destination` is where it would run without one.
    #[inline]
    pub fn follow(
        &mut self,
        route: &Route,
        destination: Destination,
        arguments: &Arguments<'_>,
        txn: &Transaction,
    ) -> Result<Destination> {
        // A statement that only changes settings ignores hints, so that a client can always reset an invalid one.
        if route.only_settings {
            return Ok(destination);
        }
        if self.fingerprint != txn.settings().fingerprint {
            self.read_settings(txn.settings())?;
        }
        let Some(hint) = self.commented.as_ref().or(self.set.as_ref()) else { return Ok(destination) };
        hint.check(txn)?;
        steer::Steering { route, destination, arguments, context: planning::context(txn, arguments.types) }.follow(hint)
    }

    /// Runs the `SET` of a hint, which replaces any other. As in PgDog, one that is set in a transaction block ends
    /// with it, even without `LOCAL`.
    pub async fn set(
        &mut self,
        statement: &Statement<'_>,
        names: &[String],
        scope: SettingScope,
        txn: &mut Transaction,
    ) -> Result<()> {
        let scope = if txn.block() == BlockState::Explicit { SettingScope::Local } else { scope };
        let set = if scope == SettingScope::Local { "SET LOCAL" } else { "SET" };
        let name = if statement.is_any(1, "local session") { 2 } else { 1 };
        txn.set(&format!("{set} {}", statement.slice(name..statement.tokens.len())), names, scope).await?;
        let in_force =
            SHARD_SETTINGS.into_iter().chain(KEY_SETTINGS).filter(|name| value_of(txn.settings(), name).is_some());
        let (own, others): (Vec<_>, Vec<_>) = in_force.map(String::from).partition(|name| names.contains(name));
        for other in others.into_iter().filter(|_| !own.is_empty()) {
            txn.set(&format!("{set} {other} = ''"), &[other], scope).await?;
        }
        self.read_settings(txn.settings())?;
        self.set.iter().try_for_each(|hint| hint.check(txn))
    }

    fn read_settings(&mut self, settings: &Settings) -> Result<()> {
        let value = |names: [&str; 2]| names.iter().find_map(|name| value_of(settings, name));
        self.set = match value(SHARD_SETTINGS) {
            Some(number) => Some(Hint::shard(number)?),
            None => value(KEY_SETTINGS).map(|key| Hint::Key(key.into())),
        };
        self.fingerprint = settings.fingerprint;
        Ok(())
    }
}

fn value_of<'a>(settings: &'a Settings, name: &str) -> Option<&'a str> {
    settings.get(name).filter(|text| !text.is_empty())
}
