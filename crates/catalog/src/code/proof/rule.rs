//! Proves that a rule of a sharded table uses only rows with the key of `NEW` or `OLD`.
//!
//! Postgres joins each action to all the rows of the statement. Shards that each do so for their own rows give the same
//! result, unless the action combines those rows, or has an effect without any.

use super::{Proofs, Unproved, excerpt};
use crate::phrases::Phrases;
use crate::{Relation, rows};
use shardwire_sql::lexer::OwnedStatement;

const COMBINING_WORDS: &str = "distinct group having over limit offset fetch with";

impl<'a> Proofs<'a> {
    pub fn prove_rule(&mut self, table: &'a Relation, rule: &rows::RuleRow) -> Result<(), Unproved> {
        let unreadable = |text: &str| Unproved::Unreadable(format!("\"{}\"", excerpt(text)));
        let definition = rule.definition.as_deref().unwrap_or_default();
        let owned = OwnedStatement::new(definition).map_err(|_| unreadable(definition))?;
        let (code, rows) = (owned.statement(), ["new", "old"]);
        let end = code.tokens.len();
        let keyword = code.find_outer(0..end, |at| code.is_word(at, "do"));
        let condition = code.find_outer(0..keyword, |at| code.is_word(at, "where"));
        if condition < keyword {
            self.prove_for_rows(table, &rows, &format!("SELECT {}", code.slice(condition..keyword)))?;
        }
        let first = code.skip(keyword + 1, "instead");
        let actions = code.inside(first).unwrap_or(first..end);
        let mut start = actions.start;
        while start < actions.end && !code.is_word(start, "nothing") {
            let action = start..code.find_outer(start..actions.end, |at| code.is_symbol(at, ";"));
            // As in `timestamp with time zone` and `IS DISTINCT FROM`.
            let is_other_use = |at: usize| code.is_any(at + 1, "time from");
            let combines = action.clone().any(|at| code.is_any(at, COMBINING_WORDS) && !is_other_use(at));
            let sql = code.slice(action.clone());
            if combines || !code.is_any(start, "insert update delete") {
                return Err(unreadable(sql));
            }
            self.prove_for_rows(table, &rows, sql)?;
            start = action.end + 1;
        }
        Ok(())
    }
}
