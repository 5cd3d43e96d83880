//! A temporary replication slot. It ends with its connection, so WAL cannot pile up on a source however the command
//! dies.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::JoinSet;

use super::ReshardPlan;
use super::monitor::Monitor;
use super::pgoutput::Lsn;
use super::snapshot::CopySnapshot;
use super::source::PUBLICATION;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_base::wire::{frontend, put_frame};
use shardwire_cluster::control::{APPLICATION_NAME, SETTINGS};
use shardwire_cluster::dial::Dialed;
use shardwire_cluster::shard::Shard;
use shardwire_txn::recovery;

const FEEDBACK_EVERY: Duration = Duration::from_secs(1);
/// How many messages, and how many bytes, may be queued for applying before the source has to wait. A larger message is
/// queued alone.
const BACKLOG: usize = 32;
const BACKLOG_BYTES: usize = 1 << 20;
/// The bytes before the data of an `XLogData` message: its type, two positions and a time.
const WAL_HEADER_BYTES: usize = 25;

/// Begins the names of this process's slots.
pub fn prefix() -> String {
    APPLICATION_NAME.replace(' ', "_")
}

pub struct ReplicationSlot {
    connection: Dialed,
    name: String,
    /// Transactions that commit from here on are in the stream, and all others in the snapshot.
    pub start: Lsn,
}

/// A message with its share of the backlog.
type Waiting = Result<(Bytes, OwnedSemaphorePermit)>;

pub struct Changes {
    messages: mpsc::Receiver<Waiting>,
    confirmed: Arc<AtomicU64>,
    _pump: JoinSet<()>,
}

impl ReplicationSlot {
    /// Creates a slot, and returns it with a snapshot of the source as of the slot's start.
    pub async fn create(plan: &ReshardPlan, source: &Shard, monitor: &Monitor) -> Result<(Self, CopySnapshot)> {
        let startup = [
            ("replication", "database"),
            ("client_encoding", "UTF8"),
            ("application_name", &APPLICATION_NAME),
            ("wal_sender_timeout", "60s"),
        ];
        let mut connection = source.dial(None, &startup.map(|(name, value)| (name.into(), value.into()))).await?;
        let name = format!("{}_{:08x}", prefix(), rand::random::<u32>());
        let create = async {
            connection.ask(SETTINGS).await?;
            connection.ask(&format!("CREATE_REPLICATION_SLOT {name} TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT")).await
        };
        let row = tokio::select! {
            row = create => row.map_err(|error| source.tag_error(error))?,
            never = keep_recovering(plan, source, monitor) => match never {},
        };
        let [_, Some(start), Some(snapshot), ..] = &row[..] else {
            return Err(Error::protocol("a slot has no snapshot"));
        };
        let (start, snapshot) = (Lsn::parse(start)?, CopySnapshot::import(source, snapshot).await?);
        Ok((Self { connection, name, start }, snapshot))
    }

    pub async fn discard(mut self) -> Result<()> {
        self.connection.ask(&format!("DROP_REPLICATION_SLOT {}", self.name)).await.map(drop)
    }

    pub async fn stream(self) -> Result<Changes> {
        let options = format!("proto_version '1', publication_names '{PUBLICATION}', messages 'true'");
        let mut request = BytesMut::new();
        frontend::query(&mut request, &format!("START_REPLICATION SLOT {} LOGICAL 0/0 ({options})", self.name));
        let (reader, mut writer) = tokio::io::split(self.connection.stream);
        writer.write_all(&request).await.map_err(broken)?;

        let (sender, messages) = mpsc::channel(BACKLOG);
        let confirmed = Arc::new(AtomicU64::new(0));
        let position = Arc::clone(&confirmed);
        let mut pump = JoinSet::new();
        pump.spawn(async move {
            let Err(error) = tokio::select! {
                ended = receive(BufReader::with_capacity(1 << 16, reader), &sender) => ended,
                ended = give_feedback(writer, &position) => ended,
            };
            sender.send(Err(error)).await.ok();
        });
        Ok(Changes { messages, confirmed, _pump: pump })
    }
}

/// Runs recovery every second until it is dropped. New slots and table locks wait for prepared transactions, and no
/// router may be running to finish one that is in doubt.
pub async fn keep_recovering(plan: &ReshardPlan, source: &Shard, monitor: &Monitor) -> Infallible {
    let mut seconds = 0u64;
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        recovery::settle(&plan.from, &plan.logins).await.ok();
        seconds += 1;
        if seconds % 30 == 5 {
            monitor.say(&format!("waiting for the transactions that are open on the server of {source}"));
        }
    }
}

impl Changes {
    pub async fn next(&mut self) -> Result<Bytes> {
        self.messages.recv().await.unwrap_or_else(|| Err(broken("it has ended"))).map(|(message, _)| message)
    }

    /// Lets the source recycle the WAL before this position, which its synchronous standbys must have already.
    pub fn confirm(&self, position: Lsn) {
        self.confirmed.fetch_max(position.0, Ordering::Relaxed);
    }
}

fn broken(cause: impl std::fmt::Display) -> Error {
    Error::new(sqlstate::CONNECTION_FAILURE, format!("lost the stream of changes: {cause}"))
}

async fn receive(mut reader: impl AsyncRead + Unpin, sender: &mpsc::Sender<Waiting>) -> Result<Infallible> {
    let backlog = Arc::new(Semaphore::new(BACKLOG_BYTES));
    loop {
        let tag = reader.read_u8().await.map_err(broken)?;
        let length = reader.read_u32().await.map_err(broken)?.saturating_sub(4);
        let share = Arc::clone(&backlog).acquire_many_owned(length.min(BACKLOG_BYTES as u32)).await.map_err(broken)?;
        let mut body = vec![0; length as usize];
        reader.read_exact(&mut body).await.map_err(broken)?;
        match (tag, body.first()) {
            (b'd', Some(b'w')) if body.len() > WAL_HEADER_BYTES => {
                sender.send(Ok((Bytes::from(body).slice(WAL_HEADER_BYTES..), share))).await.map_err(broken)?;
            }
            (b'E', _) => return Err(Error::from_body(&body)),
            (b'c' | b'C' | b'Z', _) => return Err(broken("the server ended it")),
            _ => {}
        }
    }
}

/// Sends status updates even while nothing is read, as during the copy, so that the server keeps the connection.
///
/// Under `synchronous_standby_names = '*'`, any stream that reports a flushed position counts as a standby, yet only
/// such a report advances the slot. So each report names a position that no commit waits for any more, and is withdrawn
/// at once by a report of none.
async fn give_feedback(mut writer: impl AsyncWrite + Unpin, confirmed: &AtomicU64) -> Result<Infallible> {
    let mut reported = 0;
    loop {
        writer.flush().await.map_err(broken)?;
        tokio::time::sleep(FEEDBACK_EVERY).await;
        let (mut frames, position) = (BytesMut::new(), confirmed.load(Ordering::Relaxed));
        if std::mem::replace(&mut reported, position) != position {
            put_status(&mut frames, position);
        }
        put_status(&mut frames, 0);
        writer.write_all(&frames).await.map_err(broken)?;
    }
}

/// A standby status update. Position 0 means none.
fn put_status(frames: &mut BytesMut, flushed: u64) {
    put_frame(frames, b'd', |out| {
        out.put_u8(b'r');
        // Written, flushed and applied; then the time, and whether to reply.
        [0, flushed, 0].into_iter().for_each(|position| out.put_u64(position));
        out.put_bytes(0, 9);
    });
}
