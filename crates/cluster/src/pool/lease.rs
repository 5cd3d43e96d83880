//! A lent connection. It goes back to its pool only if it is known to be idle.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::Pool;
use crate::connection::Connection;
use shardwire_base::error::Result;

/// The right to have one connection open.
pub(super) struct PoolSlot {
    pub pool: Arc<Pool>,
    pub connection: Option<Box<Connection>>,
    pub generation: u64,
    pub kind: SlotKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SlotKind {
    Ordinary,
    /// Given to break a deadlock, so its client cannot wait for another if the shard refuses the connection.
    LastResort,
    /// The backend with this pid stays with its client between transactions.
    Pinned(i32),
    /// The pool has taken it back.
    Returned,
}

impl PoolSlot {
    /// Fails with the empty slot if it has no live connection.
    pub fn into_lease(mut self) -> Result<Lease, Self> {
        self.connection.take_if(|connection| !connection.is_silent());
        let Some(connection) = &mut self.connection else { return Err(self) };
        connection.migrate();
        Ok(Lease(self))
    }

    pub fn fill(mut self, connection: Connection) -> Lease {
        self.connection = Some(Box::new(connection));
        Lease(self)
    }
}

impl Drop for PoolSlot {
    fn drop(&mut self) {
        if self.kind == SlotKind::Returned {
            return;
        }
        let mut connection = self.connection.take().filter(|connection| connection.is_reusable());
        connection.iter_mut().for_each(|connection| connection.shrink_buffers());
        let mut state = self.pool.state.lock();
        if let SlotKind::Pinned(pid) = self.kind {
            state.pinned.retain(|&pinned| pinned != pid);
        }
        let is_wanted = self.generation == state.generation && state.open <= state.kept();
        state.take_back(connection.take_if(|_| is_wanted));
        self.pool.serve(&mut state);
    }
}

/// Dropping it gives the connection back, or closes it if it is in the middle of anything.
pub struct Lease(PoolSlot);

impl Lease {
    /// Swaps the connection for an idle one that `suits`, or else for a new one. The old one stays open for other
    /// clients if the pool has room.
    pub async fn exchange(
        self,
        suits: impl Fn(&Connection) -> bool,
        connect: impl Future<Output = Result<Connection>>,
    ) -> Result<Self> {
        let Self(mut slot) = self;
        {
            let (old, mut state) = (slot.connection.take(), slot.pool.state.lock());
            let suited = state.idle.iter().rposition(|idle| suits(idle));
            slot.connection = suited.map(|at| state.idle.remove(at));
            state.open -= usize::from(suited.is_some());
            if slot.generation == state.generation && state.open < state.kept() && state.may_connect() {
                state.open += 1;
                state.take_back(old);
                slot.pool.serve(&mut state);
            }
        }
        let slot = match slot.into_lease() {
            Ok(lease) => return Ok(lease),
            Err(empty) => empty,
        };
        let connection = connect.await?;
        let mut state = slot.pool.state.lock();
        state.remotes.retain(|remote| remote.strong_count() > 0);
        state.remotes.push(Arc::downgrade(connection.remote()));
        drop(state);
        Ok(slot.fill(connection))
    }

    /// Stops counting a pinned connection against the pool's size.
    pub fn set_aside(&mut self) {
        let kind = SlotKind::Pinned(self.pid());
        if std::mem::replace(&mut self.0.kind, kind) != kind {
            let mut state = self.0.pool.state.lock();
            state.pinned.push(self.pid());
            self.0.pool.serve(&mut state);
        }
    }
}

impl Deref for Lease {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        self.0.connection.as_deref().expect("a lease is made only of a slot with a connection")
    }
}

impl DerefMut for Lease {
    fn deref_mut(&mut self) -> &mut Connection {
        self.0.connection.as_deref_mut().expect("a lease is made only of a slot with a connection")
    }
}
