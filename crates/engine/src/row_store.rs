//! Rows that the router holds for later: those of a cursor that can scroll, and those that a write returns or passes
//! on. The first are kept in memory, as far as the router can spare it, and the rest in a temporary file that has no
//! name and so vanishes with them.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;

use crate::budget::Budget;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_base::wire::frame_length;
use shardwire_txn::row_usage::RowUsage;
use shardwire_txn::transaction::Transaction;

/// Rows are stored and read back in blocks of up to this size. A larger row is a block by itself.
const BLOCK_BYTES: usize = 32 << 10;
const MOST_MEMORY_BYTES: usize = 4 << 20;
/// Leaves file descriptors for clients and shards.
const MOST_FILES: usize = 1000;

pub struct RowStore {
    blocks: Vec<Chunk>,
    /// Whole `DataRow` frames that are not in a block yet.
    unsealed: Vec<u8>,
    rows: usize,
    bytes: usize,
    /// How many rows [`Self::next`] has given.
    taken: usize,
    /// The block that was read last, and the offsets between its rows.
    recent: Option<(usize, Bytes, Vec<usize>)>,
    budget: Budget,
    file: TempFile,
}

struct Chunk {
    /// How many rows this block and the earlier ones hold.
    rows_through: usize,
    place: ChunkLocation,
}

enum ChunkLocation {
    Memory(Bytes),
    File { offset: usize, length: usize },
}

/// The file is created at the first write.
struct TempFile {
    file: Option<Arc<File>>,
    length: usize,
    usage: Arc<RowUsage>,
    limit: usize,
}

impl RowStore {
    pub fn new(txn: &Transaction) -> Self {
        let (usage, limit) = (Arc::clone(txn.row_usage()), txn.database().server().temp_file_bytes);
        let (budget, file) = (Budget::new(txn), TempFile { file: None, length: 0, usage, limit });
        Self { blocks: Vec::new(), unsealed: Vec::new(), rows: 0, bytes: 0, taken: 0, recent: None, budget, file }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn row_count(&self) -> usize {
        self.rows
    }

    /// Adds a whole `DataRow` frame, which can be read after the next [`Self::seal`].
    pub async fn push(&mut self, row: &[u8]) -> Result<()> {
        if self.unsealed.len() + row.len() > BLOCK_BYTES {
            self.seal().await?;
        }
        self.unsealed.extend_from_slice(row);
        (self.rows, self.bytes) = (self.rows + 1, self.bytes + row.len());
        Ok(())
    }

    pub async fn seal(&mut self) -> Result<()> {
        let block = Bytes::from(std::mem::take(&mut self.unsealed).into_boxed_slice());
        let place = match block.len() {
            0 => return Ok(()),
            length if self.budget.charge_if_spare(length, MOST_MEMORY_BYTES) => ChunkLocation::Memory(block),
            length => ChunkLocation::File { offset: self.file.append(block).await?, length },
        };
        self.blocks.push(Chunk { rows_through: self.rows, place });
        Ok(())
    }

    /// Gives each row once, in order.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        self.seal().await?;
        let row = self.get(self.taken).await?;
        self.taken += usize::from(row.is_some());
        Ok(row)
    }

    /// Rows are counted from 0.
    pub async fn get(&mut self, row: usize) -> Result<Option<Bytes>> {
        let at = self.blocks.partition_point(|block| block.rows_through <= row);
        let Some(block) = self.blocks.get(at) else { return Ok(None) };
        let (bytes, ends) = match self.recent.take() {
            Some((recent, bytes, ends)) if recent == at => (bytes, ends),
            _ => {
                let bytes = match block.place {
                    ChunkLocation::Memory(ref bytes) => bytes.clone(),
                    ChunkLocation::File { offset, length } => self.file.read(offset, length).await?,
                };
                let next = |&end: &usize| Some(end + frame_length(bytes.get(end..)?).ok()??);
                let ends = std::iter::successors(Some(0), next).collect();
                (bytes, ends)
            }
        };
        let within = row - at.checked_sub(1).map_or(0, |before| self.blocks[before].rows_through);
        let found = ends.get(within..within + 2).and_then(|ends| bytes.get(ends[0]..ends[1]));
        let found = bytes.slice_ref(found.ok_or_else(|| Error::internal("stored rows were lost"))?);
        self.recent = (bytes.len() <= BLOCK_BYTES).then_some((at, bytes, ends));
        Ok(Some(found))
    }
}

impl TempFile {
    /// Returns where the bytes start.
    async fn append(&mut self, bytes: Bytes) -> Result<usize> {
        let offset = self.length;
        self.length += bytes.len();
        let all_bytes = self.usage.file_bytes.fetch_add(bytes.len(), Relaxed) + bytes.len();
        if offset == 0 && self.usage.files.fetch_add(1, Relaxed) >= MOST_FILES {
            let error = Error::new(
                sqlstate::CONFIGURATION_LIMIT_EXCEEDED,
                format!("{MOST_FILES} cursors and writes already keep rows in temporary files"),
            );
            return Err(error.with_hint("Close some cursors, or declare them without SCROLL and WITH HOLD."));
        }
        if all_bytes > self.limit {
            let error = Error::new(
                sqlstate::CONFIGURATION_LIMIT_EXCEEDED,
                format!("the rows of cursors and writes exceed temp_file_bytes ({})", self.limit),
            );
            return Err(error.with_hint(
                "Close some cursors, write fewer rows at a time, or raise temp_file_bytes under [server].",
            ));
        }
        let file = self.file.clone();
        let write = move || {
            let file = file.map_or_else(|| tempfile::tempfile().map(Arc::new), Ok)?;
            file.write_all_at(&bytes, offset as u64).map(|()| file)
        };
        self.file = Some(off_the_worker(write).await?);
        Ok(offset)
    }

    async fn read(&self, offset: usize, length: usize) -> Result<Bytes> {
        let file = self.file.clone();
        let read = move || {
            let mut bytes = vec![0; length];
            file.ok_or(io::ErrorKind::NotFound)?.read_exact_at(&mut bytes, offset as u64).map(|()| bytes.into())
        };
        off_the_worker(read).await
    }
}

impl Drop for TempFile {
    fn drop(&mut self) {
        self.usage.files.fetch_sub(usize::from(self.length > 0), Relaxed);
        self.usage.file_bytes.fetch_sub(self.length, Relaxed);
    }
}

/// Runs file I/O on a blocking thread, so that a slow disk does not hold up the worker's other clients.
async fn off_the_worker<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| Err(error.into())).map_err(|error| {
        Error::new(sqlstate::IO_ERROR, format!("the router cannot keep rows in a temporary file: {error}"))
            .with_hint("Give the router a TMPDIR that it can write, with enough room.")
    })
}
