//! The `LOG` entries of a server log in any of Postgres's three formats. Whatever else it holds is passed over.

use std::io::{self, BufRead};

use serde::Deserialize;

type LogReader = Box<dyn BufRead + Send>;

/// Positions in a record of `csvlog`.
const CSV_PID: usize = 3;
const CSV_SEVERITY: usize = 11;
const CSV_MESSAGE: usize = 13;
const CSV_DETAIL: usize = 14;

pub struct LogEntry {
    /// Empty if `log_line_prefix` has no `[%p]`.
    pub backend: String,
    pub message: String,
    pub detail: String,
}

pub enum Entries {
    Text { input: LogReader, ahead: Option<LogLine> },
    Csv(csv::ByteRecordsIntoIter<LogReader>),
    Json(LogReader),
}

/// One line of `stderr`, with those that continue it.
pub struct LogLine {
    prefix: String,
    label: String,
    text: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct JsonEntry {
    pid: i64,
    error_severity: String,
    message: String,
    detail: String,
}

fn csv_records<R: io::Read>(input: R) -> csv::ByteRecordsIntoIter<R> {
    csv::ReaderBuilder::new().has_headers(false).flexible(true).from_reader(input).into_byte_records()
}

fn is_label(word: &[u8]) -> bool {
    word.len() > 2 && word.iter().all(|byte| byte.is_ascii_uppercase() || byte.is_ascii_digit())
}

impl Entries {
    pub fn new(mut input: LogReader) -> io::Result<Self> {
        let start = input.fill_buf()?;
        let start = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(start).trim_ascii_start();
        let mut first_records = csv_records(start).take(2).flatten();
        let is_csv =
            first_records.any(|record| record.get(CSV_SEVERITY).is_some_and(is_label) && starts_entry(&record));
        Ok(match start.first() {
            Some(b'{') => Self::Json(input),
            _ if is_csv => Self::Csv(csv_records(input)),
            _ => Self::Text { input, ahead: None },
        })
    }

    pub fn next(&mut self) -> io::Result<Option<LogEntry>> {
        match self {
            Self::Text { input, ahead } => next_of_text(input, ahead),
            Self::Csv(records) => {
                let is_log = |record: &csv::ByteRecord| record.get(CSV_SEVERITY) == Some(b"LOG");
                let record = records.find(|record| record.as_ref().map_or(true, is_log)).transpose()?;
                Ok(record.map(|record| {
                    let field = |at| String::from_utf8_lossy(record.get(at).unwrap_or_default()).into_owned();
                    LogEntry { backend: field(CSV_PID), message: field(CSV_MESSAGE), detail: field(CSV_DETAIL) }
                }))
            }
            Self::Json(input) => loop {
                let Some(line) = read_line(input)? else { return Ok(None) };
                let entry: JsonEntry = serde_json::from_str(line.trim_start_matches('\u{feff}')).unwrap_or_default();
                if entry.error_severity == "LOG" {
                    let JsonEntry { pid, message, detail, .. } = entry;
                    return Ok(Some(LogEntry { backend: pid.to_string(), message, detail }));
                }
            },
        }
    }
}

/// Whether this is a `csvlog` record. A line of `stderr` may have as many commas, but no process id in this field.
fn starts_entry(record: &csv::ByteRecord) -> bool {
    record.get(CSV_PID).is_some_and(|pid| !pid.is_empty() && pid.iter().all(u8::is_ascii_digit))
}

fn read_line(input: &mut LogReader) -> io::Result<Option<String>> {
    let mut bytes = Vec::new();
    input.read_until(b'\n', &mut bytes)?;
    Ok((!bytes.is_empty()).then(|| String::from_utf8_lossy(&bytes).trim_end_matches(['\r', '\n']).to_owned()))
}

fn next_of_text(input: &mut LogReader, ahead: &mut Option<LogLine>) -> io::Result<Option<LogEntry>> {
    loop {
        let Some(line) = ahead.take().map_or_else(|| LogLine::read(input), |line| Ok(Some(line)))? else {
            return Ok(None);
        };
        if line.label != "LOG" {
            continue;
        }
        *ahead = LogLine::read(input)?;
        let detail = ahead.take_if(|next| next.label == "DETAIL").map(|next| next.text).unwrap_or_default();
        let backend = line.prefix.split('[').skip(1).filter_map(|rest| Some(rest.split_once(']')?.0));
        let backend = backend.into_iter().find(|pid| pid.parse::<u32>().is_ok()).unwrap_or_default().to_owned();
        // With `log_error_verbosity = verbose`, the SQLSTATE comes first.
        let message = line.text.strip_prefix("00000: ").unwrap_or(&line.text).to_owned();
        return Ok(Some(LogEntry { backend, message, detail }));
    }
}

impl LogLine {
    fn read(input: &mut LogReader) -> io::Result<Option<Self>> {
        let Some(mut whole) = read_line(input)? else { return Ok(None) };
        while input.fill_buf()?.first() == Some(&b'\t') {
            input.consume(1);
            whole.extend(["\n", &read_line(input)?.unwrap_or_default()]);
        }
        // The prefix can be anything, but the label after it is in capitals, with a colon and two spaces.
        let labelled = whole.match_indices(":  ").find_map(|(colon, _)| {
            let prefix = whole[..colon].trim_end_matches(|c: char| c.is_ascii_uppercase());
            let label = &whole[prefix.len()..colon];
            let known = ["LOG", "DETAIL"].into_iter().find(|known| label.ends_with(known));
            is_label(label.as_bytes()).then(|| (prefix, known.unwrap_or(label), &whole[colon + 3..]))
        });
        let (prefix, label, text) = labelled.unwrap_or_default();
        Ok(Some(Self { prefix: prefix.into(), label: label.into(), text: text.into() }))
    }
}
