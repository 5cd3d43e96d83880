//! Reads the options of an `EXPLAIN`, and finds the statement after them.

use shardwire_catalog::phrases::Phrases;
use shardwire_sql::lexer::Statement;

#[derive(Clone, Copy, Debug)]
pub struct ExplainOptions {
    /// How many tokens come before the explained statement.
    pub length: usize,
    /// How many come after it.
    trailing: usize,
    pub analyzes: bool,
    /// `None` for one that the router cannot write.
    pub format: Option<ExplainFormat>,
    pub is_verbose: bool,
    pub shows_costs: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExplainFormat {
    Text,
    Json,
}

impl ExplainOptions {
    /// `None` for any other statement.
    pub fn read(statement: &Statement) -> Option<Self> {
        if !statement.is_word(0, "explain") {
            return None;
        }
        let is_query = statement.is_any(2, "select with values table") || statement.is_symbol(2, "(");
        let length = if statement.is_symbol(1, "(") && !is_query {
            (2..statement.tokens.len()).find(|&at| statement.is_symbol(at, ")"))? + 1
        } else {
            (1..).find(|&at| !statement.is_any(at, "analyze analyse verbose"))?
        };
        let value = |at: usize| statement.spelling(at + 1).trim_matches(['\'', '"']).to_ascii_lowercase();
        let last = |words: &str| (1..length).rfind(|&at| statement.is_any(at, words));
        let is_on = |at| !matches!(&*value(at), "false" | "off" | "0");
        let analyzes = last("analyze analyse").is_some_and(is_on);
        let (query, trailing) = inner_query(statement, length, analyzes).unwrap_or((length, 0));
        Some(Self {
            length: query,
            trailing,
            analyzes,
            is_verbose: last("verbose").is_some_and(is_on),
            shows_costs: last("costs").is_none_or(is_on),
            format: match last("format").map(value).as_deref() {
                None | Some("text") => Some(ExplainFormat::Text),
                Some("json") => Some(ExplainFormat::Json),
                Some(_) => None,
            },
        })
    }

    pub fn explained<'a>(&self, statement: &Statement<'a>) -> Statement<'a> {
        let end = statement.tokens.len().saturating_sub(self.trailing);
        Statement { tokens: statement.tokens.get(self.length..end).unwrap_or_default(), ..*statement }
    }
}

/// The plan of `DECLARE` is that of its query, and so is the plan of a `CREATE .. AS` that does not run. Returns the
/// numbers of tokens before and after the query.
fn inner_query(statement: &Statement, start: usize, analyzes: bool) -> Option<(usize, usize)> {
    let (end, declares) = (statement.tokens.len(), statement.is_word(start, "declare"));
    if !declares && (analyzes || !statement.is_word(start, "create")) {
        return None;
    }
    let keyword = statement.find_outer(start..end, |at| statement.is_word(at, if declares { "for" } else { "as" }));
    let mut options = [(2, "with data"), (3, "with no data")].into_iter();
    let trailing = options.find(|&(length, words)| statement.after(end.saturating_sub(length), words).is_some());
    (keyword < end).then_some((keyword + 1, trailing.map_or(0, |(length, _)| length)))
}
