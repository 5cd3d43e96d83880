//! Writes users' text into SQL so that it stays text.

/// A quoted identifier.
pub fn name(text: &str) -> String {
    postgres_protocol::escape::escape_identifier(text)
}

/// A string literal that reads the same whatever `standard_conforming_strings` is.
pub fn literal(text: &str) -> String {
    postgres_protocol::escape::escape_literal(text)
}
