//! A client's latest statement, which `pg_stat_activity` and the admin console show.

use std::time::Instant;

use shardwire_sql::lexer::Lexed;
use shardwire_sql::redact;

/// As Postgres's `track_activity_query_size` is by default.
const LONGEST_TEXT: usize = 1023;

#[derive(Clone, Default)]
pub struct Progress {
    /// The start of the message that holds the statement.
    text: String,
    pub statement_started: Option<Instant>,
    pub transaction_started: Option<Instant>,
    /// The statement has left its transaction block failed.
    pub has_failed: bool,
    pub application: String,
}

impl Progress {
    pub fn new(application: String) -> Self {
        Self { application, ..Self::default() }
    }

    #[inline]
    pub(crate) fn start(&mut self, text: &str, started: Option<Instant>, transaction_started: Option<Instant>) {
        self.text.clear();
        self.text.push_str(&text[..text.floor_char_boundary(LONGEST_TEXT)]);
        self.transaction_started = transaction_started.or(started);
        (self.statement_started, self.has_failed) = (started, false);
    }

    /// The text with `?` for each value, and without comments.
    pub fn without_values(&self) -> String {
        let mut text = self.text.as_str();
        loop {
            if let Ok(lexed) = Lexed::new(text) {
                return lexed.statements().map(|it| redact::without_values(&it)).collect::<Vec<_>>().join("; ");
            }
            // The text was cut inside a string or a comment, which starts at one of these.
            text = &text[..text.rfind(['\'', '"', '$', '/']).unwrap_or(0)];
        }
    }

    /// The text as the client sent it, unless it may hold a password.
    pub fn without_passwords(&self) -> String {
        let is_suspect = self.text.to_ascii_lowercase().contains("password");
        if is_suspect { self.without_values() } else { self.text.clone() }
    }
}
