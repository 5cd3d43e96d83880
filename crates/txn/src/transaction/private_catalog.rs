//! Keeps the schema that only this client can see: the shared one, with its temporary objects and its uncommitted
//! schema changes.

use std::sync::Arc;

use futures_util::future::try_join_all;

use super::Transaction;
use crate::participant::{Participant, PinLevel};
use crate::settings::SettingsSync;
use shardwire_base::access::Access;
use shardwire_base::error::Result;
use shardwire_base::placement::ShardId;
use shardwire_base::type_oid;
use shardwire_base::wire::Parameter;
use shardwire_catalog::queries::{COUNTERS, OwnChanges, Query, oid_array};
use shardwire_cluster::connection::Request;
use shardwire_cluster::pool::Lane;
use shardwire_cluster::refresh_catalog::{CatalogSource, Suspects, refresh};

/// The home shard's counts of writes to its catalogs, from before a schema change.
pub struct CatalogCounters(String);

/// The client's own connections.
struct SessionSource<'a> {
    home: &'a mut Participant,
    others: &'a mut [Participant],
}

impl Transaction {
    /// Has the next statement refresh the private catalog, if the home shard may hold temporary objects.
    pub fn temporary_objects_changed(&mut self) {
        if self.participants.get(ShardId::HOME).is_ok_and(|home| home.pin_level == PinLevel::MaybePinned) {
            self.client.invalidate_catalog(self.cluster.catalog());
        }
    }

    /// To be read before a statement that may change functions or types. The home shard must have joined.
    pub async fn catalog_counters(&mut self) -> Result<CatalogCounters> {
        let answer = self.query(ShardId::HOME, &format!("SELECT {COUNTERS}"), &[]).await?;
        Ok(CatalogCounters(answer.value().unwrap_or_default().to_owned()))
    }

    /// Makes a schema change that is not yet committed visible to this transaction's later statements.
    pub async fn schema_changed(&mut self, before: Option<&CatalogCounters>) -> Result<()> {
        self.client.note_schema_change();
        self.refresh_private_catalog(&[], before).await
    }

    pub fn changed_schema(&self) -> bool {
        self.client.changed_schema()
    }

    /// Brings the catalog up to date, for a statement that has these names and may use one which the catalog lacks.
    pub async fn refresh_catalog(&mut self, names: &[String]) -> Result<()> {
        if self.client.has_private_catalog() || self.participants.first().is_some_and(Participant::is_pinned) {
            return Box::pin(self.refresh_private_catalog(names, None)).await;
        }
        Box::pin(self.cluster.refresh_catalog(names)).await
    }

    /// Brings the private catalog up to date, starting one if there is none.
    pub async fn refresh_private_catalog(&mut self, names: &[String], before: Option<&CatalogCounters>) -> Result<()> {
        let backlog = self.cluster.catalog_backlog().await?;
        let (shared, topology) = (Arc::clone(self.cluster.catalog()), Arc::clone(self.topology()));
        let (start, own_objects) = self.client.private_changes(&shared);
        let suspects = Suspects {
            objects: backlog.map(|backlog| [backlog, own_objects].concat()),
            names,
            own: Some(OwnChanges { counters: before.map(|counters| counters.0.as_str()) }),
        };
        let catalog = if self.participants.is_empty() {
            // The catalog is read in a transaction of its own, so that the coming statement is still the first in the
            // client's.
            let mut home = self.take_connection(ShardId::HOME.into(), Lane::Main, SettingsSync::Current).await?;
            let mut source = SessionSource { home: &mut home, others: &mut [] };
            let catalog = refresh(&start, suspects, &mut source, &topology).await;
            home.sync();
            home.roll_back().await;
            self.participants.park_or_release(home).and(catalog)?
        } else {
            self.join_one(ShardId::HOME, Access::Read).await?;
            let asked = if self.client.changed_schema() { self.participants.len() } else { 1 };
            let (home, others) = self.participants[..asked].split_at_mut(1);
            refresh(&start, suspects, &mut SessionSource { home: &mut home[0], others }, &topology).await?
        };
        let catalog = Arc::new(catalog);
        self.participants.iter_mut().for_each(|participant| participant.translate_by(&catalog));
        self.client.set_private_catalog(catalog, shared);
        Ok(())
    }
}

impl CatalogSource for SessionSource<'_> {
    async fn ask_home(&mut self, query: &Query) -> Result<String> {
        ask(self.home, query).await.map(|(_, answer)| answer)
    }

    async fn ask_others(&mut self, query: &Query) -> Result<Vec<(ShardId, String)>> {
        try_join_all(self.others.iter_mut().map(|participant| ask(participant, query)).collect::<Vec<_>>()).await
    }
}

async fn ask(participant: &mut Participant, query: &Query) -> Result<(ShardId, String)> {
    let parameters = [Parameter::text(&query.argument), Parameter::text(oid_array(&query.oids))];
    let request =
        Request { types: &[type_oid::TEXT, type_oid::OID_ARRAY], parameters: &parameters, ..Request::new(&query.sql) };
    let answer = participant.read_catalog(&request).await?;
    Ok((participant.shard(), answer.value().unwrap_or_default().to_owned()))
}
