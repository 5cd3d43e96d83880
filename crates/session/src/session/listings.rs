//! The client's own rows for `pg_prepared_statements`, `pg_cursors` and `pg_listening_channels()`. Those of a shard
//! connection are of many clients, or of the router.

use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};

use super::Session;
use crate::portal::{Portal, PortalState};
use shardwire_base::placement::ShardId;
use shardwire_planner::rewrite::Listings;

fn seconds(time: SystemTime) -> f64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

impl Session {
    /// Each as a JSON array.
    pub(super) fn listings(&self) -> Listings {
        let statements = self.statements.named().map(|(name, prepared)| {
            let columns = prepared.description().and_then(|told| told.columns.as_ref());
            json!({
                "name": String::from_utf8_lossy(name),
                "statement": prepared.sql_prepare.get().map_or(prepared.statement().text, String::as_str),
                "seconds": prepared.created.map(seconds),
                "parameter_types": prepared.types(),
                "result_types": columns.map(|columns| Vec::from_iter(columns.iter().map(|column| column.type_oid))),
                "from_sql": prepared.sql_prepare.get().is_some(),
                "generic_plans": 0,
                "custom_plans": 0,
            })
        });
        // The home shard lists its own.
        let is_elsewhere =
            |portal: &Portal| !matches!(&portal.state, PortalState::Relayed(it) if it.shard == ShardId::HOME);
        let cursors = self.portals.declared().filter(|(portal, _)| is_elsewhere(portal)).map(|(_, cursor)| {
            json!({
                "name": cursor.declare.name,
                "statement": cursor.text,
                "is_holdable": cursor.declare.hold,
                "is_binary": cursor.declare.binary,
                "is_scrollable": cursor.declare.scroll != Some(false),
                "seconds": seconds(cursor.created),
            })
        });
        Listings {
            statements: Value::from_iter(statements).to_string(),
            cursors: Value::from_iter(cursors).to_string(),
            channels: Value::from_iter(self.listener.channels()).to_string(),
        }
    }
}
