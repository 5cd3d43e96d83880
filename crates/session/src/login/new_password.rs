//! Turns the password in `CREATE ROLE` or `ALTER ROLE` into a SCRAM verifier, as psql's `\password` does.
//!
//! Each server would pick a salt of its own, and a client's keys fit only the salt that it logged in with.

use pgwire::api::auth::sasl::scram::SCRAM_ITERATIONS;

use super::verifiers::{ScramVerifier, is_md5_hash};
use shardwire_base::error::{Error, Result};
use shardwire_planner::rewrite;
use shardwire_sql::lexer::{Lexed, OwnedStatement, Statement};
use shardwire_sql::quote;
use shardwire_txn::transaction::Transaction;

/// Any client can ask for this work, even one that may not change a password.
const MOST_ITERATIONS: usize = 1_000_000;

/// `None` if the statement runs as it is.
pub async fn with_verifier(statement: &Statement<'_>, txn: &mut Transaction) -> Result<Option<OwnedStatement>> {
    let Some((at, password)) = plain_password(statement) else { return Ok(None) };
    if txn.database().config().auth_query.is_none() {
        return Ok(None);
    }
    let iterations = txn.settings().given_or_reported("scram_iterations").and_then(|count| count.parse().ok());
    let iterations = iterations.unwrap_or(SCRAM_ITERATIONS);
    if !(1..=MOST_ITERATIONS).contains(&iterations) {
        let message = format!("a plain password with scram_iterations above {MOST_ITERATIONS} is not supported");
        return Err(Error::refused(message, "Give a SCRAM verifier, as psql's \\password does."));
    }
    let salt = rand::random::<[u8; 16]>().to_vec();
    let derived = tokio::task::spawn_blocking(move || ScramVerifier::derive(&password, salt, iterations)).await;
    let verifier = derived.ok().flatten().ok_or_else(|| Error::internal("cannot make a SCRAM verifier"))?;
    let sql = rewrite::replacing(statement, [(at, quote::literal(&verifier.stored_form()))].into_iter());
    OwnedStatement::new(&sql).map(Some)
}

/// The message with its passwords blanked out, and everything else in its place.
pub fn without_passwords(lexed: &Lexed<'_>, text: &str) -> String {
    let (mut blanked, mut copied) = (String::new(), 0);
    for statement in lexed.statements() {
        if let Some((at, _)) = plain_password(&statement) {
            let span = statement.tokens[at].span();
            let blank = " ".repeat(statement.spelling(at).chars().count().saturating_sub(2));
            blanked.extend([&text[copied..span.start], "'", &blank, "'"]);
            copied = span.end;
        }
    }
    blanked + &text[copied..]
}

/// The position and the value of a password that Postgres would hash.
fn plain_password(statement: &Statement<'_>) -> Option<(usize, String)> {
    if !statement.is_any(0, "create alter") || !statement.is_any(1, "role user group") {
        return None;
    }
    // The password of a user mapping stands in parentheses.
    let mut outer = (3..statement.tokens.len()).take_while(|&at| !statement.is_symbol(at, "("));
    let (at, value) =
        outer.find_map(|at| Some((at + 1, statement.string(at + 1).filter(|_| statement.is_word(at, "password"))?)))?;
    let password = String::from_utf8(value.into_owned()).ok().filter(|_| !statement.is_word(at + 1, "uescape"))?;
    let is_plain = !password.is_empty() && !is_md5_hash(&password) && ScramVerifier::parse(&password).is_none();
    is_plain.then_some((at, password))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_roles_plain_password_is_found() {
        for (sql, expected) in [
            ("CREATE ROLE password LOGIN ENCRYPTED PASSWORD E'it\\'s' VALID UNTIL 'infinity'", Some("it's")),
            ("alter user current_user with password $$x$$", Some("x")),
            ("ALTER ROLE a PASSWORD NULL", None),
            ("ALTER ROLE a PASSWORD ''", None),
            ("ALTER ROLE a PASSWORD 'md50123456789abcdef0123456789abcdef'", None),
            ("CREATE USER MAPPING FOR a SERVER s OPTIONS (password 'x')", None),
        ] {
            let found = plain_password(&OwnedStatement::new(sql).unwrap().statement());
            assert_eq!(found.as_ref().map(|(_, password)| &**password), expected, "{sql}");
        }
    }
}
