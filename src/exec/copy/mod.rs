//! `COPY` between a client and several shards: streamed, in bounded memory, and all or nothing.

mod binary;
mod dealer;
mod encode;
mod fields;
mod line_map;
mod lines;
mod load;
mod lookup;
mod rows;
mod sinks;
mod unload;

pub use self::load::load;
pub use self::unload::unload;
#[cfg(fuzzing)]
pub use self::{
    encode::put_field,
    fields::{Field, FieldReader},
    lines::EndMarker,
    rows::{Splitter, Step},
};
