//! The options of a `COPY` that decide how its bytes are read or written.
//!
//! The shards get the user's own option text and validate it before any data flows. So values are read leniently
//! here, but an option that is not known is never ignored.

use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_sql::utility::CopyArgument;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    #[default]
    Text,
    Csv,
    Binary,
}

/// The columns that a `FORCE_…` option applies to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Columns {
    All,
    Named(Vec<String>),
}

impl Columns {
    pub fn contains(&self, column: &str) -> bool {
        match self {
            Self::All => true,
            Self::Named(names) => names.iter().any(|name| name == column),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Options {
    pub format: Format,
    pub delimiter: u8,
    pub quote: u8,
    pub escape: u8,
    pub null: Vec<u8>,
    pub default: Option<Vec<u8>>,
    pub header: bool,
    pub force_quote: Columns,
    pub force_null: Columns,
    pub force_not_null: Columns,
    /// `None` is UTF-8.
    pub encoding: Option<String>,
    /// `ON_ERROR ignore`.
    pub skips_bad_rows: bool,
    /// An option that is exact only when one server sees every row.
    pub needs_one_server: Option<&'static str>,
}

impl Options {
    pub fn of(format: Format) -> Self {
        let csv = format == Format::Csv;
        Self {
            format,
            delimiter: if csv { b',' } else { b'\t' },
            quote: b'"',
            escape: b'"',
            null: if csv { Vec::new() } else { b"\\N".to_vec() },
            default: None,
            header: false,
            force_quote: Columns::Named(Vec::new()),
            force_null: Columns::Named(Vec::new()),
            force_not_null: Columns::Named(Vec::new()),
            encoding: None,
            skips_bad_rows: false,
            needs_one_server: None,
        }
    }

    pub fn new(list: &[(String, CopyArgument)]) -> Result<Self> {
        let given = |wanted: &str| list.iter().find(|(name, _)| name == wanted).map(|(_, argument)| argument);
        let mut options = Self::of(given("format").map_or(Ok(Format::Text), format_named)?);
        for (name, argument) in list {
            options.set(name, argument)?;
        }
        if given("escape").is_none() {
            options.escape = options.quote;
        }
        if matches!(options.quote, b'\r' | b'\n') {
            options.needs_one_server = Some("a line break as QUOTE");
        }
        Ok(options)
    }

    fn set(&mut self, name: &str, argument: &CopyArgument) -> Result<()> {
        let text = text_of(argument);
        let byte = text.bytes().next().unwrap_or_default();
        match name {
            "format" | "freeze" => {}
            "delimiter" => self.delimiter = byte,
            "quote" => self.quote = byte,
            "escape" => self.escape = byte,
            "null" => self.null = text.into_bytes(),
            "default" => self.default = Some(text.into_bytes()),
            "header" => self.header = has_header(argument)?,
            "force_quote" => self.force_quote = columns_of(argument),
            "force_null" => self.force_null = columns_of(argument),
            "force_not_null" => self.force_not_null = columns_of(argument),
            "encoding" => self.set_encoding(&text),
            "on_error" => self.skips_bad_rows = !text.eq_ignore_ascii_case("stop"),
            "log_verbosity" if !text.eq_ignore_ascii_case("verbose") => {}
            "log_verbosity" => self.needs_one_server = Some("LOG_VERBOSITY verbose"),
            "reject_limit" => self.needs_one_server = Some("REJECT_LIMIT"),
            "convert_selectively" => self.needs_one_server = Some("CONVERT_SELECTIVELY"),
            _ => return Err(Error::new(sqlstate::SYNTAX_ERROR, format!("option \"{name}\" not recognized"))),
        }
        Ok(())
    }

    fn set_encoding(&mut self, name: &str) {
        let plain: String = name.chars().filter(char::is_ascii_alphanumeric).map(|c| c.to_ascii_lowercase()).collect();
        if matches!(&*plain, "utf8" | "unicode" | "sqlascii") {
            return;
        }
        if ENCODINGS_THAT_EMBED_ASCII.contains(&&*plain) {
            self.needs_one_server = Some("an ENCODING whose characters contain ASCII bytes");
        }
        self.encoding = Some(name.to_owned());
    }
}

/// In these, a byte that looks like a delimiter or a backslash may be half of a character. Aliases included.
const ENCODINGS_THAT_EMBED_ASCII: [&str; 17] = [
    "sjis",
    "shiftjis",
    "mskanji",
    "win932",
    "windows932",
    "shiftjis2004",
    "big5",
    "win950",
    "windows950",
    "gbk",
    "win936",
    "windows936",
    "uhc",
    "win949",
    "windows949",
    "gb18030",
    "johab",
];

fn text_of(argument: &CopyArgument) -> String {
    match argument {
        CopyArgument::Absent => String::new(),
        CopyArgument::Text(text) => text.clone(),
        CopyArgument::Star => "*".into(),
        CopyArgument::Names(names) => names.join("."),
    }
}

fn columns_of(argument: &CopyArgument) -> Columns {
    match argument {
        CopyArgument::Star => Columns::All,
        CopyArgument::Names(names) => Columns::Named(names.clone()),
        CopyArgument::Absent | CopyArgument::Text(_) => Columns::Named(Vec::new()),
    }
}

fn format_named(argument: &CopyArgument) -> Result<Format> {
    match &*text_of(argument) {
        "text" => Ok(Format::Text),
        "csv" => Ok(Format::Csv),
        "binary" => Ok(Format::Binary),
        _ if *argument == CopyArgument::Absent => {
            Err(Error::new(sqlstate::SYNTAX_ERROR, "format requires a parameter"))
        }
        other => Err(Error::new(sqlstate::INVALID_PARAMETER_VALUE, format!("COPY format \"{other}\" not recognized"))),
    }
}

fn has_header(argument: &CopyArgument) -> Result<bool> {
    match &*text_of(argument).to_ascii_lowercase() {
        "" | "1" | "true" | "on" | "match" => Ok(true),
        "0" | "false" | "off" => Ok(false),
        _ => Err(Error::new(sqlstate::SYNTAX_ERROR, "header requires a Boolean value or \"match\"")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use shardwire_sql::lexer::OwnedStatement;

    fn options(sql: &str) -> Result<Options> {
        Options::new(&super::super::parse(&OwnedStatement::new(sql)?.statement()).unwrap().options)
    }

    #[test]
    fn old_and_new_syntax_mean_the_same() {
        let expected = Options {
            delimiter: b'\t',
            null: b"NA".to_vec(),
            header: true,
            quote: b'\'',
            escape: b'\'',
            force_not_null: Columns::Named(vec!["a".into(), "B".into()]),
            ..Options::of(Format::Csv)
        };
        for sql in [
            r#"COPY t FROM STDIN (DELIMITER E'\t', FORMAT 'csv', NULL "NA", HEADER +1,
                QUOTE '''', FORCE_NOT_NULL (A, 'B'))"#,
            r#"copy t from stdin with delimiter as E'\t' null 'NA' csv header quote $$'$$
                force not null a, "B" freeze"#,
            r#"COPY t FROM STDIN USING DELIMITERS E'\t' CSV HEADER FORCE NOT NULL a, "B" NULL 'NA' QUOTE '''' WHERE a"#,
        ] {
            assert_eq!(options(sql).unwrap(), expected, "{sql}");
        }
        assert_eq!(options("COPY BINARY t FROM STDIN").unwrap(), Options::of(Format::Binary));
        assert_eq!(options("COPY t TO STDIN WITH (FORMAT binary, FREEZE on)").unwrap(), Options::of(Format::Binary));
    }

    #[test]
    fn an_unknown_option_is_not_ignored() {
        assert_eq!(options("COPY t FROM STDIN (turbo)").unwrap_err().code(), "42601");
    }
}
