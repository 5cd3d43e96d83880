//! Takes the replies to a statement that a routine runs, which the session writes as it would for the client.

use bytes::{Bytes, BytesMut};

use shardwire_base::error::Result;
use shardwire_base::wire::frame_length;
use shardwire_engine::budget::Budget;

/// The captures that are open, innermost last. A trigger may run statements in the middle of a routine's.
#[derive(Default)]
pub struct Captures(Vec<Capture>);

pub struct Capture {
    unsorted: BytesMut,
    /// All but the notices.
    pub frames: Vec<Bytes>,
    /// Set if notices are kept from the client too.
    pub notices: Option<Vec<Bytes>>,
    budget: Budget,
}

impl Captures {
    pub fn open(&mut self, holds_notices: bool, budget: Budget) {
        self.0.push(Capture {
            unsorted: BytesMut::new(),
            frames: Vec::new(),
            notices: holds_notices.then(Vec::new),
            budget,
        });
    }

    pub fn close(&mut self) -> Option<Capture> {
        self.0.pop()
    }

    /// Where replies are queued while a capture is open.
    #[inline]
    pub fn out(&mut self) -> Option<&mut BytesMut> {
        self.0.last_mut().map(|capture| &mut capture.unsorted)
    }

    /// Keeps the frames that have been queued, and moves the notices among them to the client's `outbox`.
    #[inline]
    pub fn sort(&mut self, outbox: &mut BytesMut) -> Result<()> {
        while let Some(capture) = self.0.last_mut()
            && let Some(length) = frame_length(&capture.unsorted)?.filter(|&length| length <= capture.unsorted.len())
        {
            let frame = capture.unsorted.split_to(length).freeze();
            let bytes = length + size_of::<Bytes>();
            if frame[0] != b'N' {
                capture.frames.push(frame);
                capture.budget.charge(bytes)?;
            } else if let Some(holder) = self.0.iter_mut().rfind(|capture| capture.notices.is_some()) {
                holder.notices.get_or_insert_default().push(frame);
                holder.budget.charge(bytes)?;
            } else {
                outbox.extend_from_slice(&frame);
            }
        }
        Ok(())
    }
}
