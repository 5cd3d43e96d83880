//! Sends a statement in one of the protocol's three ways, and keeps what a client can tell from the replies.

use crate::support::frame::{self, BINARY, Column, TEXT};
use crate::support::{Frame, Wire};

const FLOAT4: u32 = 700;
const FLOAT8: u32 = 701;
const RECORD: u32 = 2249;
const RECORD_ARRAY: u32 = 2287;
/// The OIDs of user types differ from one database to the next.
const FIRST_USER_OID: u32 = 16384;

#[derive(Clone, Default)]
pub struct Statement {
    pub sql: String,
    pub parameters: Vec<Option<String>>,
    pub copy_data: String,
}

#[derive(Clone, Copy, Debug)]
pub enum Mode {
    /// Parameters are written into the text.
    Simple,
    /// The unnamed statement, with text values.
    Extended,
    /// A named statement, described first, with binary values.
    Binary,
}

pub const MODES: [Mode; 3] = [Mode::Simple, Mode::Extended, Mode::Binary];

/// How much of two sets of rows must agree.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Compare {
    InOrder,
    AnyOrder,
    Count,
}

#[derive(Default)]
pub struct Answer {
    /// Columns, parameter types, command tags, the SQLSTATE and the transaction status.
    pub outline: Vec<String>,
    pub rows: Vec<String>,
    pub error: Option<Frame>,
}

/// A client of the router or of plain Postgres.
pub struct Session {
    wire: Wire,
    /// A Postgres with the same type OIDs, which turns text parameters into binary ones.
    encoder_url: String,
    /// Most sessions never need it, so it is opened at its first use.
    encoder: Option<Wire>,
}

impl Statement {
    pub fn new(sql: &str) -> Self {
        Self { sql: sql.to_owned(), ..Self::default() }
    }

    /// The text with its parameters written as literals.
    pub fn inlined(&self) -> String {
        self.parameters.iter().enumerate().rev().fold(self.sql.clone(), |sql, (index, value)| {
            let literal = value.as_ref().map_or("NULL".to_owned(), |text| format!("'{}'", text.replace('\'', "''")));
            sql.replace(&format!("${}", index + 1), &literal)
        })
    }

    /// Whether `ORDER BY` stands outside all parentheses.
    pub fn is_ordered(&self) -> bool {
        let sql = self.sql.to_uppercase();
        sql.match_indices("ORDER BY").any(|(at, _)| sql[..at].matches('(').count() == sql[..at].matches(')').count())
    }
}

impl Session {
    pub async fn open(url: &str, encoder_url: &str) -> Self {
        Self { wire: Wire::connect(url).await, encoder_url: encoder_url.to_owned(), encoder: None }
    }

    async fn encoder(&mut self) -> &mut Wire {
        let encoder = match self.encoder.take() {
            Some(encoder) => encoder,
            None => Wire::connect(&self.encoder_url).await,
        };
        self.encoder.insert(encoder)
    }

    pub async fn ask(&mut self, statement: &Statement, mode: Mode) -> Answer {
        let mut frames = Vec::new();
        let request = match mode {
            Mode::Simple => vec![frame::query(&statement.inlined())],
            Mode::Extended => {
                let values: Vec<_> = statement.parameters.iter().map(|v| v.as_deref().map(str::as_bytes)).collect();
                let bind = frame::bind_with("", "", &[], &values, &[]);
                [vec![frame::parse("", &statement.sql, &[])], run_portal(bind)].concat()
            }
            Mode::Binary => {
                let (close, describe) = (frame::close_statement("s"), frame::describe_statement("s"));
                let parse = frame::parse("s", &statement.sql, &[]);
                frames = self.wire.exchange(&[close, parse, describe, frame::sync()]).await;
                if frame::error_code(&frames).is_some() {
                    return Answer::read(&frames, false);
                }
                run_portal(self.binary_bind(statement, &frames).await)
            }
        };
        self.wire.send(&request).await;
        frames.extend(self.wire.until("GZ").await);
        if frames.last().is_some_and(|frame| frame.tag == b'G') {
            // The server skipped the Sync that came before the data.
            let mut data = vec![frame::copy_data(statement.copy_data.as_bytes()), frame::copy_done()];
            data.extend(request.last().filter(|last| **last == frame::sync()).cloned());
            frames.extend(self.wire.exchange(&data).await);
        }
        Answer::read(&frames, self.has_unstable_modifiers(statement).await)
    }

    /// Postgres 18 may run `INTERSECT` or `EXCEPT` with one input's type modifiers, although it describes the statement
    /// without them. So only the statement's description is compared in that respect.
    async fn has_unstable_modifiers(&mut self, statement: &Statement) -> bool {
        let is_18 = "SELECT current_setting('server_version_num')::int >= 180000";
        ["INTERSECT", "EXCEPT"].iter().any(|word| statement.sql.contains(word))
            && frame::rows(&self.encoder().await.query(is_18).await) == ["t"]
    }

    async fn binary_bind(&mut self, statement: &Statement, description: &[Frame]) -> Frame {
        let with_tag = |tag| description.iter().filter(move |frame| frame.tag == tag);
        let types = with_tag(b't').flat_map(Frame::parameter_types);
        let (mut formats, mut values) = (Vec::new(), Vec::new());
        for (text, type_oid) in statement.parameters.iter().zip(types.collect::<Vec<_>>()) {
            let binary = self.encode(text.as_deref(), type_oid).await;
            formats.push(if binary.is_some() { BINARY } else { TEXT });
            values.push(binary.or(text.clone().map(String::into_bytes)));
        }
        // The binary form of these may hold OIDs.
        let format = |column: Column| match column.type_oid {
            RECORD | RECORD_ARRAY | FIRST_USER_OID.. => TEXT,
            _ => BINARY,
        };
        let results: Vec<_> = with_tag(b'T').flat_map(Frame::columns).map(format).collect();
        frame::bind_with("", "s", &formats, &values.iter().map(Option::as_deref).collect::<Vec<_>>(), &results)
    }

    /// None for NULL, and for text that is not a value of the type.
    async fn encode(&mut self, text: Option<&str>, type_oid: u32) -> Option<Vec<u8>> {
        let bind = frame::bind_with("", "", &[], &[Some(text?.as_bytes())], &[BINARY]);
        let request = [vec![frame::parse("", "SELECT $1", &[type_oid])], run_portal(bind)].concat();
        let replies = self.encoder().await.exchange(&request).await;
        Some(replies.iter().find(|frame| frame.tag == b'D')?.values()[0]?.to_vec())
    }
}

fn run_portal(bind: Frame) -> Vec<Frame> {
    vec![bind, frame::describe_portal(""), frame::execute("", 0), frame::sync()]
}

impl Answer {
    fn read(frames: &[Frame], has_unstable_modifiers: bool) -> Self {
        let mut answer = Self::default();
        let mut columns = Vec::new();
        for (at, frame) in frames.iter().enumerate() {
            match frame.tag {
                b'T' => {
                    columns = frame.columns();
                    let describes_statement = at > 0 && frames[at - 1].tag == b't';
                    let modifier =
                        |c: &Column| (describes_statement || !has_unstable_modifiers).then_some(c.type_modifier);
                    let show = |c: &Column| (c.name.clone(), c.type_oid.min(FIRST_USER_OID), modifier(c), c.format);
                    answer.outline.push(format!("columns {:?}", columns.iter().map(show).collect::<Vec<_>>()));
                }
                b't' => {
                    let types = frame.parameter_types().into_iter().map(|oid| oid.min(FIRST_USER_OID));
                    answer.outline.push(format!("parameters {:?}", types.collect::<Vec<_>>()));
                }
                b'D' => {
                    let values = frame.values();
                    assert_eq!(values.len(), columns.len(), "a row does not fit its description: {frame:?}");
                    let shown = values.iter().zip(&columns).map(|(value, column)| show_value(*value, column));
                    answer.rows.push(shown.collect::<Vec<_>>().join("|"));
                }
                b'd' => answer.rows.push(frame.body.escape_ascii().to_string()),
                b'C' => answer.outline.extend(frame.strings()),
                b'E' => {
                    // How much was sent before an error is up to the plan, in one Postgres too.
                    answer.rows.clear();
                    answer.outline = vec![format!("error {}", frame.field(b'C').unwrap_or_default())];
                    answer.error = Some(frame.clone());
                }
                b'Z' => answer.outline.push(format!("status {}", frame.body.escape_ascii())),
                _ => {}
            }
        }
        answer
    }

    pub fn is_refusal(&self) -> bool {
        let is_refusal = |error: &Frame| error.field(b'C').as_deref() == Some("0A000") && error.field(b'H').is_some();
        self.error.as_ref().is_some_and(is_refusal)
    }

    pub fn error_message(&self) -> Option<String> {
        let error = self.error.as_ref()?;
        Some(format!("{}: {}", error.field(b'C')?, error.field(b'M')?))
    }

    /// Says how this answer differs from plain Postgres's.
    pub fn check_against(&self, expected: &Self, compare: Compare) -> Result<(), String> {
        if let (Some(message), None) = (self.error_message(), &expected.error) {
            return Err(format!("only the router failed, with {message}"));
        }
        if compare != Compare::Count {
            check_rows(&self.rows, &expected.rows, compare)?;
        }
        if self.outline != expected.outline || self.rows.len() != expected.rows.len() {
            let [found, expected] = [self, expected].map(|a| (&a.outline, a.error_message().unwrap_or_default()));
            return Err(format!("the router answered {found:?}\nPostgres answered   {expected:?}"));
        }
        Ok(())
    }
}

pub fn check_rows(found: &[String], expected: &[String], compare: Compare) -> Result<(), String> {
    let [mut found, mut expected] = [found, expected].map(|rows| rows.iter().collect::<Vec<_>>());
    if compare == Compare::AnyOrder {
        found.sort();
        expected.sort();
    }
    match (0..found.len().max(expected.len())).find(|&row| found.get(row) != expected.get(row)) {
        None => Ok(()),
        Some(row) => Err(format!(
            "{} rows where Postgres has {}; row {} is {:?} where Postgres has {:?}",
            found.len(),
            expected.len(),
            row + 1,
            found.get(row),
            expected.get(row)
        )),
    }
}

/// Floats lose their last digits, which depend on the order of adding.
fn show_value(value: Option<&[u8]>, column: &Column) -> String {
    let Some(bytes) = value else { return r"\N".to_owned() };
    let float = match (column.type_oid, column.format) {
        (FLOAT4 | FLOAT8, TEXT) => String::from_utf8_lossy(bytes).parse().ok(),
        (FLOAT4, BINARY) => bytes.try_into().ok().map(|bytes| f32::from_be_bytes(bytes).into()),
        (FLOAT8, BINARY) => bytes.try_into().ok().map(f64::from_be_bytes),
        _ => None,
    };
    let digits = if column.type_oid == FLOAT4 { 5 } else { 10 };
    float.map_or_else(|| bytes.escape_ascii().to_string(), |float: f64| format!("{float:.digits$e}"))
}
