//! Finds the locking clauses of a fragment. They may stand at any depth of it, in text that the client or a view gave.

use std::ops::Range;

use shardwire_planner::read::{Fragment, Part, Sql};
use shardwire_sql::lexer::{OwnedStatement, Statement};

pub struct RowLocks {
    /// Whether a clause has neither `NOWAIT` nor `SKIP LOCKED`.
    pub waits: bool,
    /// The same query, but it locks nothing.
    pub unlocked: Fragment,
}

impl RowLocks {
    pub fn of(fragment: &Fragment) -> Option<Self> {
        let has_for = |text: &String| text.as_bytes().windows(3).any(|word| word.eq_ignore_ascii_case(b"for"));
        if !fragment.sql.parts().iter().any(|part| matches!(part, Part::Text(text) if has_for(text))) {
            return None;
        }
        let (mut sql, mut found, mut waits) = (Sql::default(), false, false);
        for part in fragment.sql.parts() {
            let Part::Text(text) = part else {
                sql.push(part.clone());
                continue;
            };
            let Ok(owned) = OwnedStatement::new(text) else {
                sql.push(text);
                continue;
            };
            let (words, mut copied) = (owned.statement(), 0);
            for clause in (0..words.tokens.len()).filter_map(|at| clause_at(&words, at)) {
                found = true;
                waits |= !words.is_any(clause.end - 1, "nowait locked");
                sql.push(words.text.get(copied..words.tokens[clause.start].span().start)?);
                copied = words.tokens[clause.end - 1].span().end;
            }
            sql.push(words.text.get(copied..)?);
        }
        let Fragment { extent, role, .. } = fragment;
        let unlocked = Fragment { sql, extent: extent.clone(), merge: None, role: role.clone(), ..*fragment };
        found.then_some(Self { waits, unlocked })
    }
}

/// The tokens of `FOR strength [OF tables] [NOWAIT | SKIP LOCKED]`.
fn clause_at(words: &Statement<'_>, start: usize) -> Option<Range<usize>> {
    let after =
        |at: usize, phrase: &str| phrase.split(' ').try_fold(at, |at, word| words.is_word(at, word).then_some(at + 1));
    let strength = after(start, "for")?;
    let mut end = ["update", "no key update", "share", "key share"].iter().find_map(|words| after(strength, words))?;
    let mut has_table = words.is_word(end, "of");
    while has_table && words.name(end + 1).is_some() {
        end += 2;
        has_table = words.is_symbol(end, ",");
    }
    Some(start..after(end, "nowait").or_else(|| after(end, "skip locked")).unwrap_or(end))
}
