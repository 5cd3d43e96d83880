//! Errors in a config file. They give the file and the line, but never quote the line: it may hold a password.

use std::fmt;
use std::path::{Path, PathBuf};

use toml::Spanned;

use shardwire_base::sqlstate;

#[derive(Debug)]
pub struct ConfigError {
    path: PathBuf,
    line: Option<usize>,
    message: String,
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "{}:{line}: {}", self.path.display(), self.message),
            None => write!(f, "{}: {}", self.path.display(), self.message),
        }
    }
}

impl std::error::Error for ConfigError {}

impl From<ConfigError> for shardwire_base::error::Error {
    fn from(error: ConfigError) -> Self {
        Self::new(sqlstate::CONFIG_FILE_ERROR, error.to_string())
    }
}

pub(super) fn read(path: &Path) -> Result<String, ConfigError> {
    std::fs::read_to_string(path).map_err(|error| {
        let message = match error.kind() {
            std::io::ErrorKind::InvalidData => "the file is not UTF-8; save it as UTF-8".into(),
            _ => format!("cannot read the config file: {error}"),
        };
        ConfigError { path: path.into(), line: None, message }
    })
}

/// What is wrong and how to fix it, at a byte offset.
pub(super) struct Problem {
    offset: Option<usize>,
    message: String,
}

impl Problem {
    pub fn of_whole_file(message: &str) -> Self {
        Self { offset: None, message: message.into() }
    }

    pub fn in_file(self, path: &Path, text: &str) -> ConfigError {
        let line = self.offset.map(|offset| 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count());
        let message = match self.offset.and_then(|offset| lookalike(text, offset)) {
            Some(advice) => format!("{}; {advice}", self.message),
            None => self.message,
        };
        ConfigError { path: path.into(), line, message }
    }
}

/// Advice for a line with curly quotes or special spaces, as in text pasted from a web page. Only the part before the
/// line's first string or comment is searched.
fn lookalike(text: &str, offset: usize) -> Option<&'static str> {
    let start = text.get(..offset)?.rfind('\n').map_or(0, |at| at + 1);
    let before_strings = text[start..].split(['\n', '"', '\'', '#']).next()?;
    before_strings.chars().find_map(|character| match character {
        '“' | '”' | '‘' | '’' => Some("the line has curly quotes, so write straight ones"),
        _ if character.is_whitespace() && !character.is_ascii() => Some("the line has a special space, so retype it"),
        _ => None,
    })
}

impl From<toml::de::Error> for Problem {
    fn from(error: toml::de::Error) -> Self {
        let message = error.message().trim();
        // serde quotes the offending string, which is a whole URL when `shards` lacks its brackets.
        let message =
            match message.strip_prefix("invalid type: string ").and_then(|rest| rest.rsplit_once(", expected ")) {
                Some((_, "a sequence")) => "expected a list; write it in brackets, as in [\"one\", \"two\"]".into(),
                Some((_, "i64" | "u16")) => "expected a number, not a string; remove the quotes".into(),
                Some((_, expected)) => format!("expected {expected}, not a string; remove the quotes"),
                None if message == "invalid type: map, expected a sequence" => {
                    "this section can be repeated; write its name in double brackets, as in [[databases]]".into()
                }
                None => message
                    .replace("unknown field", "unknown setting")
                    .replace("unknown variant", "unknown value")
                    .replace("missing field", "this entry needs"),
            };
        Self { offset: error.span().map(|span| span.start), message }
    }
}

pub(super) trait Located {
    fn problem(&self, message: impl Into<String>) -> Problem;
}

impl<T> Located for Spanned<T> {
    fn problem(&self, message: impl Into<String>) -> Problem {
        Problem { offset: Some(self.span().start), message: message.into() }
    }
}

/// Checks a name that Postgres will see.
pub(super) fn name<'a>(value: &'a Spanned<String>, what: &str) -> Result<&'a str, Problem> {
    let name = value.get_ref();
    if name.is_empty() || name.len() > 63 || name.contains(char::is_control) {
        return Err(value.problem(format!("{what} must be 1 to 63 bytes long, without control characters")));
    }
    if name.trim() != name {
        return Err(value.problem(format!("{what} {name:?} starts or ends with a space; remove it")));
    }
    Ok(name)
}
