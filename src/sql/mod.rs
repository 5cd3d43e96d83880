//! The lexer, parser glue and text splicing. No I/O.

pub mod command;
pub mod digest;
pub mod lexer;
pub mod parse;
pub mod quote;
