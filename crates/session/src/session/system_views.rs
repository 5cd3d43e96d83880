//! Finds out what the stand-ins for system views and functions read. The shards are asked as the client's role, so they
//! show only what that may see.

use std::sync::Weak;

use foldhash::HashMap;
use futures_util::future::try_join_all;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Purpose, Session};
use crate::activity::listing::{Listing, Rights, Row};
use crate::startup::MAINTENANCE_DATABASE;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::sqlstate;
use shardwire_base::wire::Parameters;
use shardwire_cluster::connection::{Reply, Request};
use shardwire_cluster::database::Database;
use shardwire_cluster::shard::Health;
use shardwire_engine::planning;
use shardwire_planner::system_views::{DatabaseNames, Fact, StandIns};
use shardwire_sql::lexer::Statement;
use shardwire_sql::quote;

/// The other databases get OIDs from here on, which no shard is likely to reach.
const FIRST_LISTED_OID: u32 = 4_200_000_000;

/// A row of `pg_database`.
pub struct ListedDatabase {
    pub name: String,
    pub may_use: bool,
    /// Dangling for the stand-in for `postgres`.
    pub database: Weak<Database>,
}

impl Session {
    /// The statement's stand-ins, and the value of each of their facts.
    pub(super) async fn system_views(
        &mut self,
        statement: &Statement<'_>,
        parameters: &Parameters,
        types: &[u32],
    ) -> Result<(StandIns, Vec<String>)> {
        let configured = self.txn.database().name();
        let asked = if self.databases.purpose == Purpose::Maintenance { MAINTENANCE_DATABASE } else { configured };
        let differs = self.txn.topology().shards.iter().any(|shard| shard.url().database != asked);
        let names = (differs || asked != configured).then_some(DatabaseNames { asked, configured });
        let stand_ins = StandIns::find(statement, parameters, names, &planning::context(&self.txn, types));

        let (facts, own) = (stand_ins.facts(), self.socket.client_handle().pid);
        let mut listing = Listing { reports: Vec::new(), backends: Vec::new() };
        if facts.iter().any(|fact| matches!(fact, Fact::Activity | Fact::Blockers | Fact::SignalRights)) {
            listing = self.listing(facts.contains(&&Fact::Blockers)).await?;
        } else if facts.contains(&&Fact::Holders) {
            // Job queues look for their own locks all the time, so other routers are not asked for this alone.
            listing.reports.push(self.service.activity.own_report(self.txn.database()));
        }
        let mut values = Vec::new();
        for fact in facts {
            values.push(match fact {
                Fact::ClientPid => own.to_string(),
                Fact::FromShards { home, others } => self.items_of_shards(home, others).await?,
                Fact::Databases { with_sizes } => self.listed_databases(*with_sizes).await?.to_string(),
                Fact::Holders => listing.holders_at_home(own).to_string(),
                Fact::Blockers => listing.blockers().to_string(),
                Fact::Activity => {
                    let rights = self.rights_over(&listing).await?;
                    listing.rows(self.txn.database().name(), own, &rights).to_string()
                }
                Fact::SignalRights => {
                    let rights = self.rights_over(&listing).await?;
                    self.expect_signals(&listing, &rights).to_string()
                }
            });
        }
        Ok((stand_ins, values))
    }

    /// The one value that a shard gives for a query.
    pub(super) async fn ask_shard(&mut self, shard: ShardId, sql: &str) -> Result<Option<String>> {
        let asking = self.txn.ask_shard(shard, |connection| connection.send(&Request::new(sql)));
        let replies = self.socket.unless_gone(asking).await.map_err(|error| error.without_field(b'P'))?;
        Ok(Reply::text_rows(&replies)?.into_iter().flatten().next().flatten())
    }

    async fn items_of_shards(&mut self, home: &str, others: &str) -> Result<String> {
        let mut arrays = Vec::new();
        for shard in self.txn.topology().map.all_shards().clone().iter() {
            arrays.extend(self.ask_shard(shard, if shard == ShardId::HOME { home } else { others }).await?);
        }
        let items = arrays.iter().filter_map(|array| array.strip_prefix('[')?.strip_suffix(']'));
        Ok(format!("[{}]", items.filter(|items| !items.is_empty()).collect::<Vec<_>>().join(", ")))
    }

    /// Operators need this most when something is down, so what does not answer is left out with a warning.
    async fn listing(&mut self, with_blockers: bool) -> Result<Listing> {
        let (mut backends, mut failures) = (Vec::new(), Vec::new());
        for shard in self.txn.topology().shards.clone() {
            let is_held = self.txn.held().contains(shard.id);
            let sql = format!("SELECT shardwire.backends({}, {with_blockers})", shard.id == ShardId::HOME);
            let answer = match shard.health() {
                Health::Down(error) | Health::Hung(error) if !is_held => Err(error),
                _ => self.ask_shard(shard.id, &sql).await,
            };
            let rows: Vec<Row> = match answer {
                Err(error) if !is_held && !error.is_fatal() && error.code().starts_with("08") => {
                    failures.push(error);
                    continue;
                }
                answer => parse(answer?)?,
            };
            let pid = |row: &Row| i32::try_from(row.get("pid")?.as_i64()?).ok();
            backends.extend(rows.into_iter().filter_map(|row| Some(((shard.id.0, pid(&row)?), row))));
        }
        let asking = self.txn.cancel_handle().unless_cancelled(self.service.activity.reports(self.txn.database()));
        let (reports, failure) = self.socket.unless_gone(asking).await?;
        for failure in failures.iter().chain(&failure) {
            let warning =
                Error::new(sqlstate::WARNING, format!("some processes are not listed: {}", failure.message()));
            self.socket.warn(warning, self.txn.settings());
        }
        Ok(Listing { reports, backends })
    }

    async fn rights_over(&mut self, listing: &Listing) -> Result<HashMap<String, Rights>> {
        let mut roles: Vec<_> = listing.processes().map(|(.., role)| quote::literal(role)).collect();
        roles.sort_unstable();
        roles.dedup();
        let sql = format!("SELECT shardwire.rights_over(ARRAY[{}]::pg_catalog.text[])", roles.join(", "));
        // Clients know roles by the home shard's OIDs.
        let is_home_up = self.txn.topology().home()?.health() == Health::Up;
        let shard = if is_home_up { ShardId::HOME } else { self.txn.any_shard() };
        parse(self.ask_shard(shard, &sql).await?)
    }

    async fn listed_databases(&mut self, with_sizes: bool) -> Result<Value> {
        let mut items = Vec::new();
        for (listed, oid) in self.databases.listed.iter().zip(FIRST_LISTED_OID..) {
            let mut item = json!({"datname": listed.name, "may_use": listed.may_use});
            if listed.name != self.txn.database().name() {
                item["oid"] = json!(oid);
            }
            if with_sizes {
                let measuring = self.txn.cancel_handle().unless_cancelled(size_of_database(listed));
                // An error counts only if the statement asks for this database's size.
                match self.socket.unless_gone(measuring).await? {
                    Ok(size) => item["size"] = json!(size),
                    Err(error) => (item["code"], item["message"]) = (json!(error.code()), json!(error.message())),
                }
            }
            items.push(item);
        }
        Ok(items.into())
    }
}

async fn size_of_database(listed: &ListedDatabase) -> Result<i64> {
    if !listed.may_use {
        let message = format!("permission denied for database {}", listed.name);
        return Err(Error::new(sqlstate::INSUFFICIENT_PRIVILEGE, message));
    }
    let shards = listed.database.upgrade().map(|database| database.topology().shards.clone()).unwrap_or_default();
    let sizes = shards.into_iter().map(|shard| async move {
        let row = shard.control().await?.query_typed_one("SELECT pg_database_size(current_database())", &[]).await;
        row.and_then(|row| row.try_get::<_, i64>(0)).map_err(|error| shard.tag_error(error))
    });
    Ok(try_join_all(sizes).await?.into_iter().sum())
}

fn parse<T: DeserializeOwned + Default>(json: Option<String>) -> Result<T> {
    let parsed = json.map(|json| serde_json::from_str(&json)).transpose();
    Ok(parsed.map_err(|error| Error::internal(format!("cannot read a shard's answer: {error}")))?.unwrap_or_default())
}
