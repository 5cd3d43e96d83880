//! What a statement that Postgres ran did to the session, which the router must learn afterwards.

use std::sync::Arc;

use super::Session;
use crate::portal::SessionEffects;
use shardwire_base::error::Result;
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_catalog::Effects;
use shardwire_planner::{Arguments, Route};
use shardwire_txn::transaction::{Deferred, Scope};

/// How many words of a statement's values are tried as names of custom settings.
const MOST_GUESSED_NAMES: usize = 200;

impl Session {
    /// Learns what a statement that has run on `shard` did to the session.
    pub(super) async fn follow(&mut self, shard: ShardId, session_effects: &SessionEffects) -> Result<()> {
        self.follow_on(shard, &ShardSet::one(shard), session_effects).await
    }

    /// The same for a statement that may have run on any of the transaction's shards.
    pub(super) async fn follow_distributed(&mut self, session_effects: &SessionEffects) -> Result<()> {
        let Some(first) = self.txn.participants().first().map(|participant| participant.shard) else { return Ok(()) };
        let mut shards = self.txn.shards_in_step();
        if shards.is_empty() {
            shards = ShardSet::one(first);
        }
        self.txn.participants_mut().for_each(|participant| participant.forget_settings());
        self.follow_on(first, &shards, session_effects).await
    }

    async fn follow_on(&mut self, first: ShardId, shards: &ShardSet, session_effects: &SessionEffects) -> Result<()> {
        let (route, calls) = (&session_effects.route, &session_effects.calls);
        if route.effects.temporary && !route.describable {
            self.txn.temporary_objects_changed();
        }
        if route.alters_defaults {
            self.txn.defer(Deferred::Reconnect);
        }
        // No rollback takes a seed back, and it must not reach the next client.
        if calls.iter().any(|(name, _)| name.as_ref().is_some_and(|name| name.eq_ignore_ascii_case("seed"))) {
            self.txn.participants_mut().for_each(|participant| participant.spoil());
        }
        let known: Option<Vec<_>> = calls.iter().map(|(name, local)| name.as_ref().zip(*local)).collect();
        match known.filter(|_| route.only_settings) {
            Some(known) => {
                for (scope, wanted) in [(Scope::Lasting, false), (Scope::Local, true)] {
                    let in_scope = known.iter().filter(|(_, local)| *local == wanted);
                    let names: Vec<_> = in_scope.map(|(name, _)| name.to_ascii_lowercase()).collect();
                    self.txn.follow_settings(first, &names, scope).await?;
                }
            }
            None if changes_settings(&route.effects) => {
                let named = calls.iter().filter_map(|(name, _)| name.as_ref()).chain(&route.effects.settings);
                self.txn.follow_any_settings(shards, &named.cloned().collect::<Vec<_>>()).await?;
            }
            None => {}
        }
        Ok(())
    }
}

fn changes_settings(effects: &Effects) -> bool {
    effects.unknown_settings || !effects.settings.is_empty()
}

impl SessionEffects {
    #[inline]
    pub(super) fn of(route: &Arc<Route>, arguments: &Arguments<'_>) -> Option<Box<Self>> {
        let needed = changes_settings(&route.effects) || (route.effects.temporary && !route.describable);
        (needed || route.alters_defaults).then(|| {
            let mut calls = route.set_config_calls(arguments);
            let has_unread_calls = route.effects.unknown_settings && route.footprint().is_none();
            if has_unread_calls || calls.iter().any(|(name, _)| name.is_none()) {
                calls.extend(dotted_words(arguments).into_iter().map(|name| (Some(name), None)));
            }
            Box::new(Self { route: Arc::clone(route), calls })
        })
    }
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
