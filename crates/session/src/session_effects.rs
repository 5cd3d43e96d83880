//! What a statement that Postgres ran did to the session, which the router must learn afterwards.

use std::sync::Arc;

use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_catalog::{Catalog, Effects};
use shardwire_planner::{Arguments, Route};
use shardwire_txn::block::Deferred;
use shardwire_txn::settings::SettingScope;
use shardwire_txn::transaction::Transaction;

/// How many words of a statement's values are tried as names of custom settings.
const MOST_GUESSED_NAMES: usize = 200;

pub struct SessionEffects {
    route: Arc<Route>,
    /// The name of each setting that `set_config` is called on, and whether locally, where those are known.
    calls: Vec<(Option<String>, Option<bool>)>,
}

impl SessionEffects {
    /// `None` for the ordinary statement, which leaves nothing to learn.
    #[inline]
    pub fn of(route: &Arc<Route>, arguments: &Arguments<'_>) -> Option<Box<Self>> {
        let needed = changes_settings(&route.effects) || (route.effects.temporary && !route.describable);
        (needed || route.alters_defaults || route.effects.changes_keys).then(|| {
            let mut calls = route.set_config_calls(arguments);
            // Unless the calls in its text explain the unknown names, they are computed in code.
            if route.effects.unknown_settings && (calls.is_empty() || route.footprint().is_none()) {
                calls.extend(dotted_words(arguments).into_iter().map(|name| (Some(name), None)));
            }
            Box::new(Self { route: Arc::clone(route), calls })
        })
    }

    /// Refuses a cursor on one shard whose query changes settings, since its rows are fetched past the router.
    pub fn check_cursor(route: &Route, catalog: &Catalog) -> Result<()> {
        if !changes_settings(&route.effects) || changes_settings(&catalog.conversion_effects) {
            return Ok(());
        }
        let message = "the query of this cursor may change settings, which would reach only its own shard";
        Err(Error::refused(message, "Change the settings in a statement of its own."))
    }

    pub fn effects(&self) -> &Effects {
        &self.route.effects
    }

    /// Reads back what a statement that has run on `shard` did to the session.
    pub async fn follow(&self, shard: ShardId, txn: &mut Transaction) -> Result<()> {
        self.follow_on(shard, &ShardSet::one(shard), txn).await
    }

    /// Like [`Self::follow`], for a statement that may have run on any of the transaction's shards.
    pub async fn follow_distributed(&self, txn: &mut Transaction) -> Result<()> {
        let Some(first) = txn.participants().first().map(|participant| participant.shard()) else { return Ok(()) };
        let mut shards = txn.shards_with_current_settings();
        if shards.is_empty() {
            shards = ShardSet::one(first);
        }
        if changes_settings(&self.route.effects) {
            txn.participants_mut().for_each(|participant| participant.forget_settings());
        }
        self.follow_on(first, &shards, txn).await
    }

    async fn follow_on(&self, first: ShardId, shards: &ShardSet, txn: &mut Transaction) -> Result<()> {
        let (route, calls) = (&self.route, &self.calls);
        if route.effects.temporary && !route.describable {
            txn.temporary_objects_changed();
        }
        if route.alters_defaults {
            txn.defer(Deferred::Reconnect);
        }
        // No rollback undoes a random seed, so the connections are closed before another client can get them.
        if calls.iter().any(|(name, _)| name.as_ref().is_some_and(|name| name.eq_ignore_ascii_case("seed"))) {
            txn.participants_mut().for_each(|participant| participant.close_after_use());
        }
        let known: Option<Vec<_>> = calls.iter().map(|(name, local)| name.as_ref().zip(*local)).collect();
        match known.filter(|_| route.only_settings) {
            Some(known) => {
                for (scope, wanted) in [(SettingScope::Session, false), (SettingScope::Local, true)] {
                    let in_scope = known.iter().filter(|(_, local)| *local == wanted);
                    let names: Vec<_> = in_scope.map(|(name, _)| name.to_ascii_lowercase()).collect();
                    txn.follow_settings(first, &names, scope).await?;
                }
            }
            None if changes_settings(&route.effects) => {
                let named = calls.iter().filter_map(|(name, _)| name.as_ref()).chain(&route.effects.settings);
                let mut names: Vec<_> = named.cloned().collect();
                if route.needs.setting_names {
                    names.extend(txn.noted_setting_names(shards).await?);
                }
                txn.follow_any_settings(shards, &names).await?;
                if route.access == Access::Write {
                    txn.expect_deferred_settings(shards, &route.effects.settings);
                }
            }
            None => {}
        }
        Ok(())
    }
}

fn changes_settings(effects: &Effects) -> bool {
    effects.unknown_settings || !effects.settings.is_empty()
}

/// Postgres does not list custom settings, so a computed name can only be looked for among the statement's values.
fn dotted_words(arguments: &Arguments<'_>) -> Vec<String> {
    let statement = arguments.statement;
    let literals = (0..statement.tokens.len()).filter_map(|at| statement.string(at));
    let parameters = arguments.parameters.iter().filter_map(|parameter| Some(parameter.value.as_deref()?.into()));
    let mut words = Vec::new();
    for value in literals.chain(parameters) {
        let dotted = (value.split(|byte| !byte.is_ascii_alphanumeric() && !b"_.".contains(byte)))
            .filter(|word| word.contains(&b'.') && !word[0].is_ascii_digit() && !word.starts_with(b"shardwire."));
        words.extend(dotted.take(MOST_GUESSED_NAMES - words.len()).map(|word| word.escape_ascii().to_string()));
    }
    words
}
