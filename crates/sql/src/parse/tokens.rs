//! Translates our tokens to sqlparser's, one for one, so that both have the same positions. The values of literals are
//! left out.

use sqlparser::keywords::Keyword;
use sqlparser::tokenizer::{Token, TokenWithSpan, Word};

use crate::lexer::{Kind, Statement};

/// What is known of an opening parenthesis.
#[derive(Clone, Copy, Debug, Default)]
pub struct Parenthesis {
    /// The position of its partner.
    pub close: usize,
    /// Whether it holds a query, as `((SELECT 1) LIMIT 1)` does and `((SELECT 1) + 1)` does not.
    pub holds_query: bool,
}

pub fn translate(statement: &Statement) -> Vec<TokenWithSpan> {
    (0..statement.tokens.len()).map(|at| TokenWithSpan::wrap(token(statement, at))).collect()
}

fn token(statement: &Statement, at: usize) -> Token {
    let follows_period = statement.is_symbol(at.wrapping_sub(1), ".");
    let plain = |value: String, quote_style| Token::Word(Word { value, quote_style, keyword: Keyword::NoKeyword });
    let name = || statement.name(at).unwrap_or_default().into_owned();
    match statement.kind(at) {
        Some(Kind::QuotedName) => plain(name(), Some('"')),
        Some(Kind::Word) if follows_period => plain(name(), Some('"')),
        // Not marked as a keyword, or sqlparser would apply it to the nearest operand without calling the dialect.
        Some(Kind::Word) if statement.is_word(at, "collate") => plain(name(), None),
        // Not marked as a keyword, or among a call's arguments sqlparser would read a type after it, with no limit on
        // depth.
        Some(Kind::Word) if statement.is_word(at, "returning") => plain(name(), None),
        // Not marked as a keyword, or sqlparser would read the window, of whose frames it knows only some.
        Some(Kind::Word) if statement.is_word(at, "over") => plain(name(), None),
        Some(Kind::Word) => Token::make_word(&name(), None),
        Some(Kind::String | Kind::BitString) => Token::SingleQuotedString(String::new()),
        Some(Kind::Integer | Kind::Decimal) => Token::Number("1".into(), false),
        Some(Kind::Parameter) => Token::Placeholder(String::new()),
        _ => match statement.spelling(at) {
            // As a word, the `*` of `f(t.*)` reaches the dialect like any other column.
            "*" if follows_period => plain("*".into(), None),
            "*" => Token::Mul,
            "(" => Token::LParen,
            ")" => Token::RParen,
            "[" => Token::LBracket,
            "]" => Token::RBracket,
            "," => Token::Comma,
            "." => Token::Period,
            ":" => Token::Colon,
            "::" => Token::DoubleColon,
            ":=" | "=>" => Token::RArrow,
            symbol if statement.kind(at) == Some(Kind::Operator) => Token::CustomBinaryOperator(symbol.into()),
            _ => Token::SemiColon,
        },
    }
}

/// One entry for each token; only those of opening parentheses mean anything.
pub fn parentheses(statement: &Statement) -> Vec<Parenthesis> {
    let mut found = vec![Parenthesis::default(); statement.tokens.len()];
    let mut open = Vec::new();
    for at in 0..found.len() {
        if statement.is_symbol(at, "(") {
            open.push(at);
        } else if let Some(start) = open.pop_if(|_| statement.is_symbol(at, ")")) {
            let inner = found[start + 1];
            let continues_query = statement.is_symbol(inner.close + 1, ")")
                || statement.is_any(inner.close + 1, "union intersect except order limit offset fetch for");
            let holds_query = statement.is_any(start + 1, "select with table")
                || (statement.is_word(start + 1, "values") && statement.is_symbol(start + 2, "("))
                || (inner.holds_query && continues_query);
            found[start] = Parenthesis { close: at, holds_query };
        }
    }
    found
}

/// Words that cannot name a table or a column.
pub fn is_reserved(word: &str) -> bool {
    #[rustfmt::skip]
    const SORTED: &[&str] = &[
        "all", "analyse", "analyze", "and", "any", "array", "as", "asc", "asymmetric", "both", "case", "cast", "check",
        "collate", "column", "constraint", "create", "current_catalog", "current_date", "current_role", "current_time",
        "current_timestamp", "current_user", "default", "deferrable", "desc", "distinct", "do", "else", "end", "except",
        "false", "fetch", "for", "foreign", "from", "grant", "group", "having", "in", "initially", "intersect", "into",
        "lateral", "leading", "limit", "localtime", "localtimestamp", "not", "null", "offset", "on", "only", "or",
        "order", "placing", "primary", "references", "returning", "select", "session_user", "some", "symmetric",
        "table", "then", "to", "trailing", "true", "union", "unique", "user", "using", "variadic", "when", "where",
        "window", "with",
    ];
    SORTED.binary_search(&word).is_ok()
}

/// Words that can name a function but not a table or a column.
pub fn is_function_only(word: &str) -> bool {
    #[rustfmt::skip]
    const SORTED: &[&str] = &[
        "authorization", "binary", "collation", "concurrently", "cross", "current_schema", "freeze", "full", "ilike",
        "inner", "is", "isnull", "join", "left", "like", "natural", "notnull", "outer", "overlaps", "right", "similar",
        "tablesample", "verbose",
    ];
    SORTED.binary_search(&word).is_ok()
}

/// Words that end a select list, and so label a column only after `AS`.
pub fn ends_select_list(word: &str) -> bool {
    #[rustfmt::skip]
    const SORTED: &[&str] = &[
        "except", "fetch", "for", "from", "group", "having", "intersect", "into", "limit", "offset", "on", "order",
        "returning", "union", "where", "window", "with",
    ];
    SORTED.binary_search(&word).is_ok()
}
