//! Tracks which of a shard's hosts is its primary. A promotion starts a higher timeline, so a writable host on a lower
//! one is a former primary that has come back, without the latest rows.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Weak};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::{Credential, DialRoute, Endpoint, Stream, failed};
use crate::config::{Host, Login, ShardUrl};
use shardwire_base::error::Result;

/// A WAL file's name starts with its timeline, in eight hexadecimal digits.
const TIMELINE: &str = "SELECT pg_catalog.left(pg_catalog.pg_walfile_name(pg_catalog.pg_current_wal_lsn()), 8)";

/// A connection that has logged in.
pub trait Opened {
    /// The value of a query that returns one text.
    fn text(&mut self, sql: &str) -> impl Future<Output = Result<String>> + Send;
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Primary {
    /// The host's position in the URL's list of hosts.
    pub position: usize,
    pub timeline: u32,
}

impl Primary {
    pub async fn at(position: usize, connection: &mut impl Opened) -> Result<Self> {
        let timeline = u32::from_str_radix(&connection.text(TIMELINE).await?, 16).map_err(failed)?;
        Ok(Self { position, timeline })
    }
}

/// The primary, as far as is known: the host that last accepted a connection.
#[derive(Default)]
pub struct Current(watch::Sender<Option<Primary>>);

/// A database's hosts and name.
type Address = (Vec<Host>, String);

impl Current {
    /// Shared by all endpoints with the same hosts and database, so that the known primary survives a reload or a new
    /// map.
    pub fn of(url: &ShardUrl) -> Arc<Self> {
        static KNOWN: LazyLock<Mutex<HashMap<Address, Weak<Current>>>> = LazyLock::new(Mutex::default);
        let mut known = KNOWN.lock();
        known.retain(|_, current| current.strong_count() > 0);
        let entry = known.entry((url.hosts.clone(), url.database.clone())).or_default();
        let current = entry.upgrade().unwrap_or_default();
        *entry = Arc::downgrade(&current);
        current
    }

    pub fn get(&self) -> Option<Primary> {
        *self.0.borrow()
    }

    /// Records `found` as the primary, unless it is another host on a lower timeline. The same host may go back to a
    /// lower timeline, as after `pg_upgrade`.
    pub fn accept(&self, found: Primary) -> Result<()> {
        let mut outcome = Ok(());
        self.0.send_if_modified(|current| match *current {
            Some(Primary { position, timeline }) if position != found.position && timeline > found.timeline => {
                let message = format!("it is a former primary, on timeline {} and not {timeline}", found.timeline);
                outcome = Err(failed(message));
                false
            }
            _ => current.replace(found) != Some(found),
        });
        outcome
    }
}

impl Endpoint {
    /// The primary's timeline. It is known only if the URL lists several hosts, and one of them has accepted a
    /// connection.
    pub fn timeline(&self) -> Option<u32> {
        self.current.get().map(|primary| primary.timeline)
    }

    /// Returns once the primary is not on this timeline.
    pub async fn leaves_timeline(&self, timeline: Option<u32>) {
        _ = self.current.0.subscribe().wait_for(|now| now.map(|primary| primary.timeline) != timeline).await;
    }

    /// The host at this position of the list, if another one is known to be the primary.
    pub fn other_host(&self, position: usize) -> Option<&Host> {
        self.current.get().filter(|primary| primary.position != position).and(self.url.hosts.get(position))
    }

    /// Connects to this host, whether or not it is the primary.
    pub async fn connect_to_host<T, F>(
        &self,
        host: &Host,
        login: &Login,
        start: impl Fn(Stream, DialRoute, Credential) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        self.in_time(self.connect_to(host, login, &start)).await
    }

    /// Makes a writable host the primary, if it was promoted after the present one.
    pub async fn adopt_if_promoted(&self, position: usize, connection: &mut impl Opened) -> Result<()> {
        let found = Primary::at(position, connection).await?;
        self.current.0.send_if_modified(|current| {
            current
                .as_mut()
                .filter(|current| current.timeline < found.timeline)
                .map(|current| *current = found)
                .is_some()
        });
        Ok(())
    }
}
