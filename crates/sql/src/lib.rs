//! The lexer, parser glue and text splicing. No I/O.

pub mod command;
pub mod digest;
pub mod lexer;
pub mod parse;
pub mod plpgsql;
pub mod quote;
pub mod redact;
pub mod utility;

/// Over twice what the deepest statement needs in a debug build. Only the part in use takes memory.
pub const STACK_BYTES: usize = 16 << 20;
