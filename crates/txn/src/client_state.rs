//! What a client carries from one connection and one transaction to the next, and what a rollback undoes of it.

use std::sync::Arc;

use super::clock::Clock;
use super::participant::Participant;
use super::sequence_values::SequenceValues;
use super::settings::{Baseline, SettingScope, SettingValues, Settings, SettingsSync};
use shardwire_base::placement::ShardId;
use shardwire_catalog::{Catalog, Oid};

pub struct ClientState {
    current: Revertible,
    /// The state as of the last commit, which a rollback restores.
    committed: Revertible,
    /// Settings that a function changed, each with the shard that it ran on. Whether a change was `LOCAL` can be seen
    /// only after the commit.
    pub unsure_settings: Vec<(ShardId, String)>,
    /// Settings that a deferred trigger may yet change, each with its shard.
    pub deferred_settings: Vec<(ShardId, String)>,
    /// The running statement only changes settings, so it cannot tell which others its connection knows.
    pub only_sets: bool,
    /// The transaction has called `set_config`, on a connection that it may no longer have.
    pub has_run_query: bool,
    pub listened_channels: Vec<String>,
    pub sequences: SequenceValues,
    pub clock: Clock,
}

/// The part of a client's state that a rollback undoes. Each savepoint keeps a copy.
#[derive(Clone)]
pub struct Revertible {
    /// The settings that will hold after the commit.
    lasting: Arc<Settings>,
    /// The settings in force now: `lasting` with `SET LOCAL` applied on top.
    effective: Arc<Settings>,
    private_catalog: Option<PrivateCatalog>,
    changed_schema: bool,
}

/// The schema with the client's temporary tables and uncommitted schema changes.
#[derive(Clone)]
struct PrivateCatalog {
    catalog: Arc<Catalog>,
    /// The shared catalog that it was built on.
    base: Arc<Catalog>,
    is_outdated: bool,
}

impl Revertible {
    fn at_login(baseline: Baseline) -> Self {
        let settings = Settings::new(Arc::new(baseline), SettingValues::new());
        Self { lasting: Arc::clone(&settings), effective: settings, private_catalog: None, changed_schema: false }
    }
}

impl ClientState {
    pub fn new(baseline: Baseline) -> Self {
        let current = Revertible::at_login(baseline);
        Self {
            committed: current.clone(),
            current,
            unsure_settings: Vec::new(),
            deferred_settings: Vec::new(),
            only_sets: false,
            has_run_query: false,
            listened_channels: Vec::new(),
            sequences: SequenceValues::new(),
            clock: Clock::default(),
        }
    }

    #[inline]
    pub fn end_statement(&mut self) {
        self.only_sets = false;
        self.sequences.end_statement();
        self.clock.end_statement();
    }

    /// Readies a connection for the running statement's use of sequences.
    #[inline]
    pub fn prepare_sequences(&mut self, participant: &mut Participant, shared: &Arc<Catalog>) {
        if self.sequences.are_in_use() {
            let catalog = Arc::clone(self.catalog(shared));
            self.sequences.prepare(participant, &catalog);
        }
    }

    /// The settings that will be in force after the commit.
    pub fn lasting_settings(&self) -> &Settings {
        &self.current.lasting
    }

    /// The settings that are in force.
    #[inline]
    pub fn settings(&self) -> &Arc<Settings> {
        &self.current.effective
    }

    /// The settings that were in force when the transaction began.
    pub fn settings_at_begin(&self) -> &Settings {
        &self.committed.effective
    }

    /// The settings to give a connection. A change of the default transaction modes must apply only from the next
    /// transaction on, so a connection that is about to run `BEGIN` gets the settings from before such a change.
    #[inline]
    pub fn settings_for(&self, sync: SettingsSync) -> &Settings {
        let (now, before) = (&self.current.effective, &self.committed.effective);
        let is_current =
            now.fingerprint == before.fingerprint || sync != SettingsSync::ToBegin || now.begins_like(before);
        if is_current { now } else { before }
    }

    pub fn edit_settings(&mut self, scope: SettingScope, edit: impl Fn(&mut SettingValues)) {
        self.current.effective = self.current.effective.edited(&edit);
        if scope == SettingScope::Session {
            self.current.lasting = self.current.lasting.edited(&edit);
        }
    }

    /// Records that the custom settings among `names` exist. In Postgres no rollback undoes that, so the savepoints'
    /// states in `saved` are changed too.
    pub fn define_settings<'a, 'b>(
        &'b mut self,
        names: impl Iterator<Item = &'a str>,
        saved: impl Iterator<Item = &'b mut Revertible>,
    ) {
        let Some(baseline) = self.current.effective.defining(names) else { return };
        for state in saved.chain([&mut self.committed, &mut self.current]) {
            (state.lasting, state.effective) = (state.lasting.over(&baseline), state.effective.over(&baseline));
        }
    }

    /// The client's private catalog if it has one, or else `shared`.
    #[inline]
    pub fn catalog<'a>(&'a self, shared: &'a Arc<Catalog>) -> &'a Arc<Catalog> {
        self.current.private_catalog.as_ref().map_or(shared, |private| &private.catalog)
    }

    #[inline]
    pub fn has_private_catalog(&self) -> bool {
        self.current.private_catalog.is_some()
    }

    #[inline]
    pub fn has_outdated_catalog(&self, shared: &Catalog) -> bool {
        self.current
            .private_catalog
            .as_ref()
            .is_some_and(|private| private.is_outdated || private.base.generation != shared.generation)
    }

    pub fn set_private_catalog(&mut self, catalog: Arc<Catalog>, base: Arc<Catalog>) {
        self.current.private_catalog = Some(PrivateCatalog { catalog, base, is_outdated: false });
    }

    /// The catalog from which to refresh the private one, and the objects in which the client's schema has differed from
    /// the shared one. If that has changed, they are read again on top of it.
    pub fn private_changes(&self, shared: &Arc<Catalog>) -> (Arc<Catalog>, Vec<Oid>) {
        let Some(PrivateCatalog { catalog, base, .. }) = &self.current.private_catalog else {
            return (Arc::clone(shared), Vec::new());
        };
        let start = if base.generation == shared.generation { catalog } else { shared };
        (Arc::clone(start), catalog.objects_changed_since(base))
    }

    /// Has the next statement refresh the private catalog.
    pub fn invalidate_catalog(&mut self, shared: &Arc<Catalog>) {
        let start = || PrivateCatalog { catalog: Arc::clone(shared), base: Arc::clone(shared), is_outdated: true };
        self.current.private_catalog.get_or_insert_with(start).is_outdated = true;
    }

    pub fn drop_private_catalog(&mut self) {
        self.current.private_catalog = None;
    }

    #[inline]
    pub fn changed_schema(&self) -> bool {
        self.current.changed_schema
    }

    pub fn note_schema_change(&mut self) {
        self.current.changed_schema = true;
    }

    /// Drops this transaction's schema change from the private catalog after the commit, since the shared catalog will
    /// hold it. Returns the objects that changed, if there was a change.
    pub fn publish_schema_change(&mut self) -> Option<Vec<Oid>> {
        if !std::mem::take(&mut self.current.changed_schema) {
            return None;
        }
        let private = std::mem::replace(&mut self.current.private_catalog, self.committed.private_catalog.clone());
        // The transaction may have changed temporary objects too.
        self.current.private_catalog.iter_mut().for_each(|private| private.is_outdated = true);
        Some(private.map(|private| private.catalog.objects_changed_since(&private.base)).unwrap_or_default())
    }

    pub fn save(&self) -> Revertible {
        self.current.clone()
    }

    pub fn restore(&mut self, saved: Revertible) {
        self.current = saved;
    }

    pub fn roll_back(&mut self) {
        self.current = self.committed.clone();
    }

    /// Drops the local settings, and makes what is left the state that the next rollback returns to.
    #[inline]
    pub fn end_transaction(&mut self) {
        let (current, committed) = (&mut self.current, &mut self.committed);
        self.unsure_settings.clear();
        self.deferred_settings.clear();
        (self.clock, self.has_run_query) = (Clock::default(), false);
        // Comparing pointers first saves an ordinary transaction from updating reference counts.
        if !Arc::ptr_eq(&current.effective, &current.lasting) {
            current.effective = Arc::clone(&current.lasting);
        }
        if !Arc::ptr_eq(&current.lasting, &committed.lasting)
            || current.private_catalog.is_some()
            || committed.private_catalog.is_some()
        {
            *committed = current.clone();
        }
    }
}
