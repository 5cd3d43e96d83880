//! `SET`, `RESET` and `set_config`. Postgres makes each change and is then asked for the value, so the router never
//! interprets one.

use std::sync::Arc;

use super::Transaction;
use crate::client_state::ClientState;
use crate::participant::Participant;
use crate::settings::encoding::{self, Encodings};
use crate::settings::{
    self, AUTHORIZATION, Baseline, MODES, ROLE, SUPERUSER, SettingScope, SettingValues, TIMEOUT_NAMES, is_custom,
    note_defined,
};
use crate::snapshot::Isolation;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_cluster::connection::{Connection, Reply, Request};
use shardwire_cluster::restricted_roles;
use shardwire_sql::quote;

/// Puts a connection back to UTF-8.
const RESET_ENCODING: &str = "RESET client_encoding";

/// The defaults of the role and the database for the settings that the router follows by itself, weakest first. A
/// connection does not show them, since it is opened with values of its own.
const OWN_DEFAULTS: &str = "SELECT 'default', pg_catalog.lower(option_name), option_value \
    FROM pg_catalog.pg_db_role_setting, pg_catalog.pg_options_to_table(setconfig) \
    WHERE setdatabase IN (0, (SELECT oid FROM pg_catalog.pg_database WHERE datname = pg_catalog.current_database())) \
    AND (setrole = 0 OR pg_catalog.pg_get_userbyid(setrole) = SESSION_USER) \
    AND option_name ~* '^(client_encoding|shardwire[.](consistent_reads|replica_reads|multi_shard|multi_colo))$' \
    ORDER BY setrole <> 0, setdatabase <> 0";

/// Adds the settings that Postgres changes along with those in `names`.
fn with_companions(names: &[String]) -> Vec<&str> {
    let mut names: Vec<_> = names.iter().map(String::as_str).collect();
    if names.contains(&AUTHORIZATION) {
        names.push(ROLE);
    }
    if names.contains(&ROLE) {
        names.push(SUPERUSER);
    }
    names
}

/// Queues a `SHOW` for each name. Unlike `SELECT` it takes no snapshot, so `SET TRANSACTION` may still follow.
fn show(connection: &mut Connection, names: &[&str]) {
    names.iter().for_each(|name| connection.send(&Request::new(&format!("SHOW {}", quote::name(name)))));
}

impl Transaction {
    /// Tries a new client's startup settings on a shard, and learns what the server reports under them.
    pub async fn log_in(&mut self, user: &str, mut startup: SettingValues, encodings: Arc<Encodings>) -> Result<()> {
        startup.iter().try_for_each(|(name, value)| settings::check(name, value))?;
        self.client = ClientState::new(Baseline {
            startup: startup.clone(),
            encodings: Arc::clone(&encodings),
            ..Baseline::default()
        });
        let replay = self.settings().replay();
        let is_url_role = self.topology().shards.iter().all(|shard| shard.url().login.role == user);
        let role_check =
            (self.participants.login().is_none() && !is_url_role).then(|| restricted_roles::query(&[user]));
        let replies = self.try_on_any_settings(|connection| {
            // The role may have been created since the config was loaded.
            if let Some(sql) = &role_check {
                connection.run("RESET SESSION AUTHORIZATION");
                connection.send(&Request::new(sql));
            }
            replay.iter().for_each(|sql| connection.run(sql));
            note_defined(connection, startup.keys().map(String::as_str));
            let names = connection.reported().iter().map(String::as_str).chain(TIMEOUT_NAMES);
            let names = names.map(quote::literal).collect::<Vec<_>>().join(", ");
            let reported = format!(
                "SELECT n, pg_catalog.current_setting(n, true) FROM pg_catalog.unnest(ARRAY[{names}]::text[]) n"
            );
            connection.send(&Request::new("SELECT pg_catalog.current_setting('search_path'), SESSION_USER"));
            connection.send(&Request::new("SELECT '', pg_catalog.current_setting('default_transaction_isolation')"));
            connection.send(&Request::new(&reported));
            connection.send(&Request::new(OWN_DEFAULTS));
        });
        let rows = Reply::text_rows(&replies.await?)?;
        // Only the check of the role gives rows with one column.
        if rows.first().is_some_and(|row| row.len() == 1) {
            return Err(restricted_roles::refusal(user));
        }
        for row in rows.iter().rev() {
            if let [_, Some(name), Some(value)] = &row[..]
                && settings::check(name, value).is_ok()
            {
                startup.entry(name.clone()).or_insert_with(|| value.clone());
            }
        }
        let rows = rows.into_iter().filter_map(|row| <[_; 2]>::try_from(row).ok());
        let mut pairs = rows.filter_map(|[first, second]| first.zip(second));
        let (search_path, login_role) = pairs.next().unwrap_or_default();
        let default_isolation = pairs.next().map(|(_, level)| level);
        let (timeouts, mut reported): (Vec<_>, Vec<_>) =
            pairs.partition(|(name, _)| TIMEOUT_NAMES.contains(&name.as_str()));
        if let Some(given) = startup.get_mut(encoding::SETTING).filter(|given| *given != "UTF8") {
            *given = self.name_encoding(given).await?;
            reported.iter_mut().filter(|(name, _)| name == encoding::SETTING).for_each(|(_, to)| to.clone_from(given));
        }
        self.client = ClientState::new(Baseline {
            startup,
            default_isolation,
            reported,
            timeouts: timeouts.into_iter().collect(),
            search_path,
            login_role,
            encodings,
            ..Baseline::default()
        });
        Ok(())
    }

    /// Postgres's own name for an encoding, whose tables are then at hand.
    async fn name_encoding(&mut self, given: &str) -> Result<String> {
        let replies = self.try_on_any_settings(|connection| {
            connection.run(&format!("SET LOCAL client_encoding = {}", quote::literal(given)));
            show(connection, &[encoding::SETTING]);
        });
        let name = Reply::text_rows(&replies.await?)?.into_iter().flatten().flatten().next().unwrap_or_default();
        self.load_encoding(&name).await.map(|()| name)
    }

    async fn load_encoding(&mut self, name: &str) -> Result<()> {
        self.settings().encodings().load(name, self.topology().shard(self.any_shard())?).await
    }

    /// Runs the client's `SET` of these names.
    pub async fn set(&mut self, sql: &str, names: &[String], scope: SettingScope) -> Result<()> {
        let names = with_companions(names);
        let values = self.try_setting(sql, &names, true).await?;
        self.record(names.into_iter().zip(values).collect(), scope).await?;
        if let Some(participant) = self.participants.first_mut() {
            participant.applied = Some(self.client.settings().fingerprint);
        }
        Ok(())
    }

    /// Runs the client's `RESET` of these names, or of all. The values go back to the client's own at login.
    pub async fn reset(&mut self, sql: &str, names: Option<&[String]>, scope: SettingScope) -> Result<()> {
        let names = names.map(with_companions);
        if let Some(names) = &names {
            self.try_setting(sql, names, false).await?;
            self.define(names.iter().copied());
            self.participants.iter_mut().take(1).for_each(|participant| participant.forget_settings());
        }
        self.client.edit_settings(scope, |values| match &names {
            Some(names) => values.retain(|name, _| !names.contains(&name.as_str())),
            None => values.retain(|name, _| [ROLE, AUTHORIZATION, SUPERUSER].contains(&name.as_str())),
        });
        Ok(())
    }

    /// Says whether the statement that is about to join its shard only changes settings. For any other, this returns
    /// whether a connection that was taken for such a statement must be given back first.
    #[inline]
    pub fn expect_only_settings(&mut self, only_sets: bool) -> bool {
        self.client.only_sets = only_sets;
        self.client.has_run_query |= only_sets;
        let is_unsuited = |participant: &Participant| !self.client.settings().suit(participant);
        !only_sets && self.participants.are_incidental() && self.participants.iter().any(is_unsuited)
    }

    pub fn discard_settings(&mut self) {
        self.client.edit_settings(SettingScope::Session, SettingValues::clear);
    }

    async fn try_setting(&mut self, sql: &str, names: &[&str], shows: bool) -> Result<Vec<Option<String>>> {
        self.client.only_sets = true;
        self.participants.open_blocks();
        self.participants.iter_mut().take(1).for_each(|participant| participant.settings = None);
        let replies = self.try_out(|connection| {
            connection.run(sql);
            note_defined(connection, names.iter().copied());
            show(connection, if shows { names } else { &[] });
            if names.contains(&encoding::SETTING) {
                connection.run(RESET_ENCODING);
            }
        });
        Ok(Reply::text_rows(&replies.await?)?.into_iter().flatten().collect())
    }

    /// Reads back the values from `set_config` calls whose names and scope are known, after their statement has run on
    /// `shard`.
    pub async fn follow_settings(&mut self, shard: ShardId, names: &[String], scope: SettingScope) -> Result<()> {
        if names.is_empty() {
            return Ok(());
        }
        let names = with_companions(names);
        let calls: Vec<_> = names.iter().map(|name| current_setting(name)).collect();
        let answer = self.query(shard, &format!("SELECT {}", calls.join(", ")), &[]).await?;
        if names.contains(&encoding::SETTING) {
            self.query(shard, RESET_ENCODING, &[]).await?;
        }
        let (modes, values): (Vec<_>, Vec<_>) =
            names.into_iter().zip(answer.rows.into_iter().flatten()).partition(|(name, _)| MODES.contains(name));
        let made = values.iter().filter(|(_, value)| value.is_some()).map(|(name, _)| *name);
        self.participants.get(shard)?.confirm_settings(made);
        self.record(values, scope).await?;
        self.participants.get(shard)?.applied = Some(self.client.settings().fingerprint);
        for (name, value) in modes.into_iter().filter_map(|(name, value)| Some((name, value?))) {
            let isolation = (name == "transaction_isolation").then(|| Isolation::named(&value));
            self.set_mode(&format!("SET LOCAL {name} = {}", quote::literal(&value)), isolation).await?;
        }
        Ok(())
    }

    /// The shards whose connections were given the client's current settings, so that any difference found there was
    /// made by a statement.
    pub fn shards_with_current_settings(&self) -> ShardSet {
        let current = self
            .participants
            .iter()
            .filter(|participant| participant.applied == Some(self.client.settings().fingerprint));
        current.map(|participant| participant.shard()).collect()
    }

    /// Reads back the settings after a statement that may have changed any of them, including those in `custom`,
    /// locally or for the session.
    ///
    /// If shards changed one setting to different values, the first shard's value wins.
    pub async fn follow_any_settings(&mut self, shards: &ShardSet, custom: &[String]) -> Result<()> {
        let sql = self.changed_settings_query(custom.iter());
        let before = self.client.settings().changed().clone();
        let (mut merged, mut found_by_shard) = (before.clone(), Vec::new());
        for shard in shards.iter() {
            let rows = self.query(shard, &sql, &[]).await?.rows;
            rows.iter().try_for_each(|row| check_encoding_kept(row))?;
            let existing =
                rows.iter().filter_map(|row| row.first()?.as_deref().filter(|_| row.iter().all(Option::is_some)));
            self.participants.get(shard)?.confirm_settings(existing.clone());
            self.define(
                existing.filter(|name| is_custom(name) && custom.iter().any(|own| own.eq_ignore_ascii_case(name))),
            );
            let mut found = self.changed_among(rows);
            if let Some(name) = before.get(encoding::SETTING) {
                found.entry(encoding::SETTING.into()).or_insert_with(|| name.clone());
            }
            found.iter().try_for_each(|(name, value)| settings::check(name, value))?;
            for name in found.keys().chain(before.keys()) {
                if found.get(name) != before.get(name) && merged.get(name) == before.get(name) {
                    match found.get(name) {
                        Some(value) => merged.insert(name.clone(), value.clone()),
                        None => merged.remove(name),
                    };
                    self.client.unsure_settings.push((shard, name.clone()));
                }
            }
            found_by_shard.push((shard, found));
        }
        self.define(merged.keys().map(String::as_str));
        self.client.edit_settings(SettingScope::Local, |values| values.clone_from(&merged));
        for (shard, found) in found_by_shard {
            self.participant(shard)?.applied = (found == merged).then_some(self.client.settings().fingerprint);
        }
        Ok(())
    }

    /// The names that `shardwire.set_config` has noted on these shards. Such a note ends with its transaction.
    pub async fn noted_setting_names(&mut self, shards: &ShardSet) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for shard in shards.iter() {
            let noted = self.query(shard, &format!("SELECT {}", current_setting("shardwire.set_names")), &[]).await?;
            names.extend(noted.value().unwrap_or_default().split_whitespace().map(str::to_owned));
        }
        Ok(names)
    }

    /// Has these settings read back after the commit too, since a deferred trigger may change them.
    pub fn expect_deferred_settings(&mut self, shards: &ShardSet, names: &[String]) {
        for pair in shards.iter().flat_map(|shard| names.iter().map(move |name| (shard, name.to_ascii_lowercase()))) {
            if !self.client.deferred_settings.contains(&pair) {
                self.client.deferred_settings.push(pair);
            }
        }
    }

    /// Reads back, after the commit, the settings that functions changed. A change that is still in force was not
    /// `LOCAL`.
    pub(super) async fn keep_lasting_settings(&mut self) -> Result<()> {
        let unsure = std::mem::take(&mut self.client.unsure_settings);
        let deferred = std::mem::take(&mut self.client.deferred_settings);
        let sql = self.changed_settings_query(unsure.iter().chain(&deferred).map(|(_, name)| name));
        for shard in unsure.iter().chain(&deferred).map(|(shard, _)| *shard).collect::<ShardSet>().iter() {
            let rows = self.participant(shard)?.ask_between_transactions(&sql).await?;
            let found = self.changed_among(rows);
            note_defined(self.participants.get(shard)?, found.keys().map(String::as_str));
            self.define(found.keys().map(String::as_str));
            // The connection may still show a value that the router replayed there.
            let known = [self.client.settings(), self.client.lasting_settings(), self.client.settings_at_begin()];
            let is_new =
                |(_, name): &&(_, String)| known.iter().all(|known| known.changed().get(name) != found.get(name));
            let changed: Vec<_> = unsure.iter().chain(deferred.iter().filter(is_new)).collect();
            self.client.edit_settings(SettingScope::Session, |values| {
                for (_, name) in changed.iter().filter(|(on, _)| *on == shard) {
                    match found.get(name) {
                        Some(value) => values.insert(name.clone(), value.clone()),
                        None => values.remove(name),
                    };
                }
            });
        }
        Ok(())
    }

    /// `pg_settings` lists neither the role nor custom settings, so those are asked for by name.
    fn changed_settings_query<'a>(&'a self, extra: impl Iterator<Item = &'a String>) -> String {
        let custom = extra.chain(self.client.settings().given_names()).filter(|name| name.contains('.'));
        let by_name =
            custom.map(|name| name.to_ascii_lowercase()).chain([ROLE, AUTHORIZATION, SUPERUSER].map(String::from));
        let listed = "SELECT pg_catalog.lower(name), pg_catalog.current_setting(name) FROM pg_catalog.pg_settings \
            WHERE source = 'session'";
        by_name.fold(listed.to_owned(), |sql, name| {
            format!("{sql} UNION ALL SELECT {}, {}", quote::literal(&name), current_setting(&name))
        })
    }

    /// Reads the rows of [`Self::changed_settings_query`], leaving out the values that the client has had since login.
    fn changed_among(&self, rows: Vec<Vec<Option<String>>>) -> SettingValues {
        let pairs = rows.into_iter().filter_map(|row| <[_; 2]>::try_from(row).ok());
        let pairs = pairs.filter_map(|[name, value]| name.zip(value));
        pairs
            .filter(|(name, value)| {
                !MODES.contains(&name.as_str()) && !self.client.settings().is_as_at_login(name, value)
            })
            .collect()
    }

    async fn record(&mut self, values: Vec<(&str, Option<String>)>, scope: SettingScope) -> Result<()> {
        let values: Vec<_> = values.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect();
        values.iter().try_for_each(|(name, value)| settings::check(name, value))?;
        if let Some((_, name)) = values.iter().find(|(name, _)| name == encoding::SETTING) {
            self.load_encoding(name).await?;
        }
        self.define(values.iter().map(|(name, _)| name.as_str()));
        self.client.edit_settings(scope, |changed| changed.extend(values.iter().cloned()));
        Ok(())
    }

    fn define<'a>(&mut self, names: impl Iterator<Item = &'a str>) {
        self.client.define_settings(names, self.block.saved_states());
    }
}

/// A statement that changes its connection's encoding while it runs may already have sent rows in that.
fn check_encoding_kept(setting: &[Option<String>]) -> Result<()> {
    match setting {
        [Some(name), Some(value)] if name == encoding::SETTING && !encoding::needs_no_conversion(value) => Err(
            Error::refused("a statement that also does other work cannot change client_encoding", "Use SET for it."),
        ),
        _ => Ok(()),
    }
}

fn current_setting(name: &str) -> String {
    format!("pg_catalog.current_setting({}, true)", quote::literal(name))
}
