//! `COPY` between a client and several shards: streamed, in bounded memory, and all or nothing.

mod binary;
mod encode;
mod fields;
mod line_map;
mod lines;
mod load;
mod lookup;
mod row_router;
mod rows;
mod sinks;
mod stream;
mod unload;

pub use self::encode::put_field;
pub use self::fields::{CopyField, FieldReader};
pub use self::lines::EndMarker;
pub(crate) use self::load::load;
pub use self::rows::{NextRow, Splitter};
pub use self::stream::{CopyStream, unless_gone};
pub(crate) use self::unload::unload;
