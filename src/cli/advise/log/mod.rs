//! The workload from a server log, streamed. Each execution counts once, however many lines tell of it.

mod entries;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use self::entries::{Entries, LogEntry};
use super::Sample;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_sql::lexer::OwnedStatement;

/// A backend that has ended logs nothing more, so once this many statements wait for a duration, all are counted
/// without one.
const MOST_WAITING: usize = 10_000;

pub struct Log {
    name: String,
    entries: Entries,
    /// Each backend's last statement, whose duration may come on a line of its own.
    waiting: HashMap<String, Sample>,
    ready: Vec<Sample>,
    found_any: bool,
}

impl Log {
    pub fn open(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        Self::new(&name, Box::new(BufReader::new(File::open(path).map_err(|error| unreadable(&name, &error))?)))
    }

    fn new(name: &str, input: Box<dyn BufRead + Send>) -> Result<Self> {
        let entries = Entries::new(input).map_err(|error| unreadable(name, &error))?;
        Ok(Self { name: name.into(), entries, waiting: HashMap::new(), ready: Vec::new(), found_any: false })
    }

    pub fn next(&mut self) -> Result<Option<Sample>> {
        while self.ready.is_empty() {
            let entry = self.entries.next().map_err(|error| unreadable(&self.name, &error))?;
            if entry.is_none() || self.waiting.len() > MOST_WAITING {
                self.ready.extend(self.waiting.drain().map(|(_, sample)| sample));
            }
            let Some(entry) = entry else { break };
            self.take(entry);
        }
        if !self.found_any {
            let hint = "Set log_min_duration_statement = 0 and lc_messages = 'C', and give the file uncompressed.";
            return Err(Error::new(sqlstate::INVALID_PARAMETER_VALUE, format!("{} has no statements", self.name))
                .with_hint(hint));
        }
        Ok(self.ready.pop())
    }

    fn take(&mut self, LogEntry { backend, message, detail }: LogEntry) {
        let timed = message.strip_prefix("duration: ").and_then(|rest| rest.split_once(" ms"));
        let (millis, rest) = timed.map_or((0.0, &*message), |(millis, rest)| (millis.parse().unwrap_or(0.0), rest));
        match rest.trim_start() {
            "" => self.ready.extend(self.waiting.remove(&backend).map(|sample| Sample { millis, ..sample })),
            text => {
                let Some(sample) = sample(text, &detail, millis) else { return };
                self.found_any = true;
                self.ready.extend(self.waiting.remove(&backend));
                if timed.is_some() {
                    self.ready.push(sample);
                } else {
                    self.waiting.insert(backend, sample);
                }
            }
        }
    }
}

fn unreadable(name: &str, error: &std::io::Error) -> Error {
    Error::new(sqlstate::IO_ERROR, format!("cannot read {name}: {error}"))
}

/// Reads one logged step. Planning happens in `bind`, so that step's time counts, but it is not a call.
fn sample(text: &str, detail: &str, millis: f64) -> Option<Sample> {
    let (step, sql) = text.split_once(": ")?;
    let calls = match step.split(' ').next()? {
        "execute" if step.starts_with("execute fetch from ") => 0,
        "statement" | "execute" => 1,
        "bind" => 0,
        _ => return None,
    };
    let sql = detail.strip_prefix("prepare: ").unwrap_or(sql);
    Some(Sample { sql: sql.into(), parameters: parameters(detail).unwrap_or_default(), calls, millis })
}

/// Reads `parameters: $1 = 'a', $2 = NULL`.
fn parameters(detail: &str) -> Option<Vec<Option<String>>> {
    let list = detail.strip_prefix("parameters: ").or_else(|| detail.strip_prefix("Parameters: "))?;
    let owned = OwnedStatement::new(list).ok()?;
    let list = owned.statement();
    let value = |at| list.string(at).map(|value| String::from_utf8_lossy(&value).into_owned());
    Some((2..list.tokens.len()).step_by(4).map(value).collect())
}
