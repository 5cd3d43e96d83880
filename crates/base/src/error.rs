//! The one error type that a client may see: the fields of a Postgres `ErrorResponse`.

use std::borrow::Cow;
use std::fmt;

use crate::sqlstate;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error made by the router, or a shard's own with every field kept.
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Box<Response>);

/// Boxed in [`Error`], so that a `Result` on the path of a single-shard query stays in registers.
#[derive(Clone, Default, PartialEq, Eq)]
struct Response {
    fields: Vec<(u8, Vec<u8>)>,
    is_from_postgres: bool,
}

impl Error {
    #[cold]
    pub fn new(code: &str, message: impl Into<String>) -> Self {
        Self(Box::default()).with_severity("ERROR").with_field(b'C', code).with_field(b'M', message)
    }

    /// Refuses a statement that the router does not support. `message` names the construct, and `hint` says what to
    /// write instead.
    pub fn refused(message: impl Into<String>, hint: impl Into<String>) -> Self {
        Self::new(sqlstate::FEATURE_NOT_SUPPORTED, message).with_hint(hint)
    }

    /// A peer broke the wire protocol.
    pub fn protocol(message: impl Into<String>) -> Self {
        Self::new(sqlstate::PROTOCOL_VIOLATION, message)
    }

    /// A broken invariant of the router's own, reported instead of a panic.
    pub fn internal(message: impl Into<String>) -> Self {
        Self::new(sqlstate::INTERNAL_ERROR, message)
    }

    /// Reads the body of an `ErrorResponse` or `NoticeResponse`.
    pub fn from_body(body: &[u8]) -> Self {
        let fields = body
            .split(|&byte| byte == 0)
            .filter_map(|field| field.split_first())
            .map(|(&tag, value)| (tag, value.to_vec()))
            .collect();
        Self(Box::new(Response { fields, is_from_postgres: true }))
    }

    /// Marks an error as copied from Postgres, so that it is not mistaken for one that the router raised.
    pub fn on_behalf_of_postgres(mut self) -> Self {
        self.0.is_from_postgres = true;
        self
    }

    pub fn is_from_postgres(&self) -> bool {
        self.0.is_from_postgres
    }

    pub fn with_hint(self, hint: impl Into<String>) -> Self {
        self.with_field(b'H', hint)
    }

    pub fn with_detail(self, detail: impl Into<String>) -> Self {
        self.with_field(b'D', detail)
    }

    pub fn with_severity(self, severity: &str) -> Self {
        self.with_field(b'S', severity).with_field(b'V', severity)
    }

    /// Sets the field with this protocol tag, replacing any earlier value.
    pub fn with_field(mut self, tag: u8, value: impl Into<String>) -> Self {
        let mut value = value.into().into_bytes();
        // A zero byte would end the field early and let the rest pose as other fields.
        value.retain(|&byte| byte != 0);
        match self.0.fields.iter_mut().find(|field| field.0 == tag) {
            Some(field) => field.1 = value,
            None => self.0.fields.push((tag, value)),
        }
        self
    }

    pub fn without_field(mut self, tag: u8) -> Self {
        self.0.fields.retain(|field| field.0 != tag);
        self
    }

    pub fn field(&self, tag: u8) -> Option<Cow<'_, str>> {
        let (_, value) = self.0.fields.iter().find(|field| field.0 == tag)?;
        Some(String::from_utf8_lossy(value))
    }

    pub fn fields(&self) -> impl Iterator<Item = (u8, &[u8])> {
        self.0.fields.iter().map(|(tag, value)| (*tag, &value[..]))
    }

    pub fn code(&self) -> Cow<'_, str> {
        self.field(b'C').unwrap_or_default()
    }

    pub fn message(&self) -> Cow<'_, str> {
        self.field(b'M').unwrap_or_default()
    }

    /// Whether the router refused the statement. Postgres uses the same code for what it does not support itself.
    pub fn is_refusal(&self) -> bool {
        self.code() == sqlstate::FEATURE_NOT_SUPPORTED && !self.is_from_postgres()
    }

    /// Whether the sender closes the connection after this error.
    pub fn is_fatal(&self) -> bool {
        matches!(self.field(b'V').as_deref(), Some("FATAL" | "PANIC"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message())?;
        for (tag, label) in [(b'D', "detail"), (b'H', "hint")] {
            if let Some(text) = self.field(tag) {
                write!(f, "\n{label}: {text}")?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {self}", self.code())
    }
}

impl std::error::Error for Error {}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        let Some(told) = error.as_db_error() else {
            let cause = std::error::Error::source(&error).map(|cause| format!(": {cause}"));
            return Self::new(sqlstate::CONNECTION_FAILURE, format!("{error}{}", cause.unwrap_or_default()));
        };
        [(b'D', told.detail()), (b'H', told.hint()), (b'R', told.routine())]
            .into_iter()
            .filter_map(|(tag, text)| Some((tag, text?)))
            .fold(Self::new(told.code().code(), told.message()), |error, (tag, text)| error.with_field(tag, text))
            .on_behalf_of_postgres()
    }
}
