//! The statements about a session, which the router carries out itself: transactions, settings, cursors and so on.

mod cursor;
mod words;

#[cfg(test)]
mod tests;

use std::ops::Range;

pub use self::cursor::{Declare, Direction};
use self::words::Words;
use super::lexer::{Kind, Statement};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Command {
    /// `isolation` is the first word of the level.
    Begin {
        isolation: Option<String>,
        tag: &'static str,
    },
    Commit {
        chain: bool,
    },
    Rollback {
        chain: bool,
    },
    Savepoint(String),
    Release(String),
    RollbackTo(String),
    /// `PREPARE TRANSACTION`, `COMMIT PREPARED` or `ROLLBACK PREPARED`.
    TwoPhase,
    SetMode {
        isolation: Option<String>,
    },
    SetSnapshot(String),
    SetConstraints,
    Set {
        names: Vec<String>,
        local: bool,
    },
    /// `RESET`, or `SET … TO DEFAULT`. A `name` of `None` means `RESET ALL`.
    Reset {
        name: Option<String>,
        local: bool,
        tag: &'static str,
    },
    Show,
    Discard(Discard),
    /// The ranges are of tokens: the parenthesised types or arguments, and the statement.
    Prepare {
        name: String,
        types: Range<usize>,
        body: Range<usize>,
    },
    Execute {
        name: String,
        arguments: Range<usize>,
        /// `EXPLAIN` and its options, `CREATE TABLE .. AS`, both, or nothing.
        before: Range<usize>,
        /// It lacks `WITH NO DATA`.
        has_data: bool,
    },
    Deallocate(Option<String>),
    Declare(Declare),
    Fetch {
        cursor: String,
        direction: Direction,
        returns_rows: bool,
    },
    Close(Option<String>),
    Listen(String),
    Unlisten(Option<String>),
    Notify {
        payload_bytes: usize,
    },
    /// It starts like one of the other commands but does not parse. Postgres supplies the syntax error.
    Malformed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Discard {
    All,
    Plans,
    Sequences,
    Temporary,
}

type Parser = fn(&mut Words<'_>) -> Option<Command>;

const PARSERS: [(&str, Parser); 22] = [
    ("begin", |words| begin(words.noise(), "BEGIN")),
    ("commit", |words| end(words, true)),
    ("end", |words| end(words, true)),
    ("rollback", |words| end(words, false)),
    ("abort", |words| end(words, false)),
    ("start", |words| begin(words.expect("transaction")?, "START TRANSACTION")),
    ("savepoint", |words| words.name().map(Command::Savepoint)),
    ("release", |words| words.optional_before_name("savepoint").name().map(Command::Release)),
    ("set", set),
    ("reset", reset),
    ("show", |words| Some(words.skip_rest(Command::Show))),
    ("discard", discard),
    ("prepare", prepare),
    ("execute", execute),
    ("deallocate", |words| words.optional_before_name("prepare").name_or_all().map(Command::Deallocate)),
    ("declare", cursor::declare),
    ("fetch", |words| cursor::fetch(words, true)),
    ("move", |words| cursor::fetch(words, false)),
    ("close", |words| words.name_or_all().map(Command::Close)),
    ("listen", |words| words.name().map(Command::Listen)),
    ("unlisten", |words| Some(Command::Unlisten(if words.symbol("*") { None } else { Some(words.name()?) }))),
    ("notify", notify),
];

impl Command {
    /// `None` for a statement that is not a session command, and so goes to the planner.
    #[inline]
    pub fn parse(statement: &Statement<'_>) -> Option<Self> {
        let first = statement.spelling(0);
        if first.eq_ignore_ascii_case("select") {
            return None;
        }
        let mut words = Words { statement: *statement, at: 1 };
        let parser = match PARSERS.iter().find(|(word, _)| first.eq_ignore_ascii_case(word)) {
            Some((_, parser)) => *parser,
            None if first.eq_ignore_ascii_case("explain") && explains_execute(&mut words) => execute,
            None if first.eq_ignore_ascii_case("create") && creates_from_execute(&mut words) => execute,
            None => return None,
        };
        Some(parser(&mut words).filter(|_| words.is_done()).unwrap_or(Self::Malformed))
    }

    /// Whether only Postgres can tell its parameters, its columns or its syntax error.
    pub fn needs_postgres_to_parse(&self) -> bool {
        match self {
            Self::Execute { before, .. } => !before.is_empty(),
            _ => matches!(self, Self::Show | Self::Declare(_) | Self::Malformed),
        }
    }

    /// Whether it may run in a transaction that has failed.
    pub fn leaves_failure(&self) -> bool {
        matches!(self, Self::Commit { .. } | Self::Rollback { .. } | Self::RollbackTo(_))
    }
}

fn begin(words: &mut Words<'_>, tag: &'static str) -> Option<Command> {
    Some(Command::Begin { isolation: modes(words)?.isolation, tag })
}

#[derive(Default)]
struct ParsedModes {
    isolation: Option<String>,
    /// The last word of each setting that the modes change.
    settings: Vec<&'static str>,
}

fn modes(words: &mut Words<'_>) -> Option<ParsedModes> {
    let mut modes = ParsedModes::default();
    while !words.is_done() {
        if !modes.settings.is_empty() {
            words.symbol(",");
        }
        modes.settings.push(if words.phrase(&["isolation", "level"]) {
            let levels: [&[&str]; 4] =
                [&["serializable"], &["repeatable", "read"], &["read", "committed"], &["read", "uncommitted"]];
            modes.isolation = Some(levels.into_iter().find(|level| words.phrase(level))?[0].to_owned());
            "isolation"
        } else if words.phrase(&["read", "only"]) || words.phrase(&["read", "write"]) {
            "read_only"
        } else {
            words.word("not");
            words.expect("deferrable").map(|_| "deferrable")?
        });
    }
    Some(modes)
}

fn end(words: &mut Words<'_>, commit: bool) -> Option<Command> {
    if words.word("prepared") {
        return Some(words.skip_rest(Command::TwoPhase));
    }
    if words.noise().statement.is_word(0, "rollback") && words.word("to") {
        return words.optional_before_name("savepoint").name().map(Command::RollbackTo);
    }
    let chain = !words.phrase(&["and", "no", "chain"]) && words.phrase(&["and", "chain"]);
    Some(if commit { Command::Commit { chain } } else { Command::Rollback { chain } })
}

/// Reads the name of a setting, including those with their own syntax, such as `TIME ZONE`.
fn setting_name(words: &mut Words<'_>) -> Option<String> {
    const SPELLINGS: [(&[&str], &str); 7] = [
        (&["time", "zone"], "timezone"),
        (&["session", "authorization"], "session_authorization"),
        (&["transaction", "isolation", "level"], "transaction_isolation"),
        (&["xml", "option"], "xmloption"),
        (&["schema"], "search_path"),
        (&["names"], "client_encoding"),
        (&["role"], "role"),
    ];
    if !words.statement.is_symbol(words.at + 1, ".")
        && let Some((_, name)) = SPELLINGS.iter().find(|(phrase, _)| words.phrase(phrase))
    {
        return Some((*name).to_owned());
    }
    let mut name = words.name()?;
    while words.symbol(".") {
        name.extend([".", &words.name()?]);
    }
    Some(name.to_ascii_lowercase())
}

fn set(words: &mut Words<'_>) -> Option<Command> {
    let (statement, at) = (words.statement, words.at);
    let is_scope = !statement.is_any(at + 1, "authorization characteristics to")
        && matches!(statement.kind(at + 1), Some(Kind::Word | Kind::QuotedName));
    let local = is_scope && !words.word("session") && words.word("local");
    if words.phrase(&["session", "characteristics", "as", "transaction"]) {
        let names = modes(words)?.settings.iter().map(|name| format!("default_transaction_{name}")).collect();
        return Some(Command::Set { names, local });
    }
    if words.phrase(&["transaction", "snapshot"]) {
        let id = String::from_utf8(statement.string(words.at)?.into_owned()).ok()?;
        words.at += 1;
        return Some(Command::SetSnapshot(id));
    }
    if words.word("transaction") {
        return Some(Command::SetMode { isolation: modes(words)?.isolation });
    }
    if !statement.is_symbol(words.at + 1, ".") && words.word("constraints") {
        return Some(words.skip_rest(Command::SetConstraints));
    }
    let name = setting_name(words)?;
    let assigns = words.word("to") || words.symbol("=");
    let to_default = words.word("default") || (!assigns && name == "timezone" && words.word("local"));
    let value = statement.string(words.at).map(|value| String::from_utf8_lossy(&value).into_owned());
    let value = value.or_else(|| statement.name(words.at).map(String::from));
    Some(match name.as_str() {
        "transaction_isolation" => words.skip_rest(Command::SetMode { isolation: value }),
        "transaction_read_only" | "transaction_deferrable" => words.skip_rest(Command::SetMode { isolation: None }),
        _ if to_default => Command::Reset { name: Some(name), local, tag: "SET" },
        _ => words.skip_rest(Command::Set { names: vec![name], local }),
    })
}

fn reset(words: &mut Words<'_>) -> Option<Command> {
    let name = if words.word("all") { None } else { Some(setting_name(words)?) };
    Some(Command::Reset { name, local: false, tag: "RESET" })
}

fn discard(words: &mut Words<'_>) -> Option<Command> {
    let kinds = [
        ("all", Discard::All),
        ("plans", Discard::Plans),
        ("sequences", Discard::Sequences),
        ("temp", Discard::Temporary),
        ("temporary", Discard::Temporary),
    ];
    kinds.into_iter().find(|(word, _)| words.word(word)).map(|(_, kind)| Command::Discard(kind))
}

fn prepare(words: &mut Words<'_>) -> Option<Command> {
    if words.statement.kind(2) == Some(Kind::String) && words.word("transaction") {
        return Some(words.skip_rest(Command::TwoPhase));
    }
    let (name, types) = (words.name()?, words.parenthesised()?);
    Some(Command::Prepare { name, types, body: words.expect("as")?.rest()? })
}

fn explains_execute(words: &mut Words<'_>) -> bool {
    _ = words.word("analyze") || words.word("analyse");
    words.word("verbose");
    words.parenthesised().is_some() && (words.word("execute") || words.word("create") && creates_from_execute(words))
}

/// Reads from after `CREATE` through `AS EXECUTE`.
fn creates_from_execute(words: &mut Words<'_>) -> bool {
    while ["global", "local", "temp", "temporary", "unlogged"].iter().any(|word| words.word(word)) {}
    if !words.word("table") {
        return false;
    }
    while !words.is_done() && !words.word("as") {
        words.at += usize::from(words.parenthesised().is_some_and(|list| list.is_empty()));
    }
    words.word("execute")
}

fn execute(words: &mut Words<'_>) -> Option<Command> {
    let (before, name, arguments) = (0..words.at - 1, words.name()?, words.parenthesised()?);
    let creates = words.statement.is_word(before.end.wrapping_sub(1), "as");
    let has_data = !creates || words.phrase(&["with", "data"]) || !words.phrase(&["with", "no", "data"]);
    // Two tokens are an empty `()`, which is a syntax error.
    (arguments.len() != 2).then_some(Command::Execute { name, arguments, before, has_data })
}

fn notify(words: &mut Words<'_>) -> Option<Command> {
    words.name()?;
    if !words.symbol(",") {
        return Some(Command::Notify { payload_bytes: 0 });
    }
    words.at += 1;
    Some(Command::Notify { payload_bytes: words.statement.string(words.at - 1)?.len() })
}
