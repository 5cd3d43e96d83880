//! Whether a statement reads or writes on a shard.

/// A write ranks above a read, so the access of several statements is the greatest of theirs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    #[default]
    Read,
    Write,
}
