//! Loads the schema that only this client can see: its temporary tables, and its uncommitted schema changes.

use std::sync::Arc;

use futures_util::future::try_join_all;

use super::Transaction;
use crate::participant::{Participant, PinLevel};
use crate::settings::SettingsSync;
use shardwire_base::access::Access;
use shardwire_base::error::Result;
use shardwire_base::placement::ShardId;
use shardwire_base::wire::Parameter;
use shardwire_catalog as catalog;
use shardwire_cluster::connection::Request;
use shardwire_cluster::pool::Lane;

impl Transaction {
    /// Has the next statement reload the private catalog, if the home shard may hold temporary objects.
    pub fn temporary_objects_changed(&mut self) {
        if self.participants.get(ShardId::HOME).is_ok_and(|home| home.pin_level == PinLevel::MaybePinned) {
            self.client.invalidate_catalog(self.cluster.catalog());
        }
    }

    /// Makes a schema change that is not yet committed visible to this transaction's later statements.
    pub async fn schema_changed(&mut self) -> Result<()> {
        self.client.note_schema_change();
        self.load_private_catalog().await
    }

    pub fn changed_schema(&self) -> bool {
        self.client.changed_schema()
    }

    /// Reloads the catalog, for a statement that uses a name which it lacks.
    pub async fn reload_catalog(&mut self) -> Result<()> {
        if self.client.has_private_catalog() || self.participants.first().is_some_and(Participant::is_pinned) {
            return self.load_private_catalog().await;
        }
        self.cluster.reload_catalog().await
    }

    pub(super) async fn load_private_catalog(&mut self) -> Result<()> {
        let changed_schema = self.client.changed_schema();
        let previous = Arc::clone(if changed_schema { self.catalog() } else { self.cluster.catalog() });
        let parameters = [Parameter::text(previous.query_argument())];
        let request = Request { parameters: &parameters, ..Request::new(catalog::QUERY) };
        let mut oids = vec![None; self.topology().shards.len()];
        let home = if self.participants.is_empty() {
            // The catalog is read in a transaction of its own, so that the coming statement is still the first in the
            // client's.
            let mut participant = self.take_connection(ShardId::HOME.into(), Lane::Main, SettingsSync::Current).await?;
            let answer = participant.read_catalog(&request).await;
            participant.sync();
            participant.roll_back().await;
            self.participants.park_or_release(participant).and(answer)?
        } else {
            self.join_one(ShardId::HOME, Access::Read).await?;
            let asked = if changed_schema { self.participants.len() } else { 1 };
            let (participants, oids_request) = (&mut self.participants[..asked], Request::new(catalog::OIDS_QUERY));
            let requests = std::iter::once(&request).chain(std::iter::repeat(&oids_request));
            let reads: Vec<_> = participants
                .iter_mut()
                .zip(requests)
                .map(|(participant, request)| participant.read_catalog(request))
                .collect();
            let mut answers = try_join_all(reads).await?;
            for (participant, answer) in participants.iter().zip(&answers).skip(1) {
                oids[participant.shard().index()] = answer.value().map(str::to_owned);
            }
            answers.swap_remove(0)
        };
        let topology = self.topology();
        let catalog =
            Arc::new(previous.rebuild(home.value().unwrap_or_default(), &oids, &topology.rules, &topology.map)?);
        self.participants.iter_mut().for_each(|participant| participant.translate_by(&catalog));
        self.client.set_private_catalog(catalog, self.cluster.catalog());
        Ok(())
    }
}
