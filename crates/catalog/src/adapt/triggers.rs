//! Changes the function of a trigger that cannot run on its shard as it is. See `9_triggers.sql` for what it then calls.

use super::{Edit, built_in_name_start, escaped, literal, quotable, spliced};
use crate::rows::TriggerRow;
use crate::triggers::{Timing, TriggerSite};
use crate::{Catalog, Oid, Relation};
use shardwire_base::placement::Distribution;
use shardwire_sql::lexer::{Lexed, Statement};

const CLOCK: &str = "shardwire.now()";
const CLOCK_KEYWORDS: [(&str, &str); 5] = [
    ("current_timestamp", "timestamptz"),
    ("localtimestamp", "timestamp"),
    ("current_date", "date"),
    ("current_time", "timetz"),
    ("localtime", "time"),
];
const FIRING: &str = "CURRENT_USER, TG_RELID, TG_NAME, TG_OP";
const ROWS: &str = "shardwire.portable_text(OLD), shardwire.portable_text(NEW)";

pub(super) fn edits(catalog: &Catalog, function: Oid, body: &Lexed) -> Vec<Edit> {
    let (mut branches, mut shares_clock) = (String::new(), false);
    for (trigger, table, site) in catalog.placed_triggers().filter(|(trigger, ..)| trigger.function == function) {
        match site {
            TriggerSite::Router => branches += &branch(trigger, table, body),
            TriggerSite::EachCopy => shares_clock = true,
        }
    }
    let mut edits = if shares_clock { clock_readings(body, CLOCK) } else { Vec::new() };
    edits.extend(around(body, &branches).into_iter().flatten());
    edits
}

/// Makes the body an inner block, so that the branches come before the initial values of its variables.
fn around(body: &Lexed, branches: &str) -> Option<[Edit; 2]> {
    let first = body.statements().next().filter(|_| !branches.is_empty())?;
    // Options such as `#variable_conflict` must stay in front.
    let block = (0..first.tokens.len()).step_by(3).find(|&at| !first.is_symbol(at, "#"))?;
    let (start, end) = (first.tokens[block].span().start, body.statements().last()?.tokens.last()?.span().end);
    Some([(start..start, format!("BEGIN {branches}")), (end..end, "; END".into())])
}

fn condition(trigger: &TriggerRow, table: &Relation) -> String {
    let names = [&table.schema, &table.name, &trigger.name].map(|name| literal(name)).join(", ");
    format!("(TG_TABLE_SCHEMA, TG_TABLE_NAME, TG_NAME) OPERATOR(pg_catalog.=) ({names})")
}

fn branch(trigger: &TriggerRow, table: &Relation, body: &Lexed) -> String {
    let action = if !trigger.is_for_each_row() {
        let [old, new] =
            trigger.transition_tables.each_ref().map(|name| name.as_deref().map_or("NULL".into(), as_json));
        format!("PERFORM shardwire.note_firing({FIRING}, {old}, {new}); RETURN NULL;")
    } else if trigger.timing() == Timing::After {
        format!("PERFORM shardwire.note_firing({FIRING}, {ROWS}); RETURN NULL;")
    } else {
        format!(
            "DECLARE result pg_catalog.text := shardwire.trigger_result({FIRING}, {ROWS}, {}); BEGIN \
             IF result IS NULL THEN RETURN NULL; ELSIF TG_OP OPERATOR(pg_catalog.=) 'DELETE' THEN RETURN OLD; \
             ELSIF result OPERATOR(pg_catalog.<>) '' THEN NEW := result; END IF; RETURN NEW; END;",
            line_of(body, assigns_new_row).is_some()
        )
    };
    format!("IF {} THEN {action} END IF; ", condition(trigger, table))
}

fn as_json(transition_table: &str) -> String {
    let name = escaped(transition_table, |code| format!("\\{code:04x}"));
    format!("(SELECT pg_catalog.json_agg(shardwire.portable_text(\"#\".*))::pg_catalog.text FROM U&\"{name}\" \"#\")")
}

/// Where the function that the shards store makes the trigger run, if not simply on its row's shard.
pub fn installed_site(catalog: &Catalog, trigger: &TriggerRow) -> Option<TriggerSite> {
    let stored = catalog.function_row(trigger.function)?.stored_source.as_deref()?;
    let table = catalog.relation_by_oid(trigger.relation)?;
    if stored.contains(&condition(trigger, table)) {
        return Some(TriggerSite::Router);
    }
    (table.distribution == Distribution::Reference && stored.contains(CLOCK)).then_some(TriggerSite::EachCopy)
}

/// The body with a constant wherever it reads the transaction's time.
pub fn without_clock(body: &str) -> Option<String> {
    Some(spliced(body, clock_readings(&Lexed::new(body).ok()?, "NULL")))
}

fn clock_readings(body: &Lexed, time: &str) -> Vec<Edit> {
    let reading = |code: &Statement, at: usize| {
        let has_list = code.is_symbol(at + 1, "(");
        if code.is_any(at, "now transaction_timestamp") && has_list && code.is_symbol(at + 2, ")") {
            return Some((quotable(code, built_in_name_start(code, at)?..at + 3)?, time.to_owned()));
        }
        let (_, of) = CLOCK_KEYWORDS.iter().find(|(word, _)| code.is_word(at, word))?;
        let is_label = code.is_symbol(at.wrapping_sub(1), ".") || code.is_word(at.wrapping_sub(1), "as");
        let (precision, end) =
            if has_list { (format!("({})", code.spelling(at + 2)), at + 4) } else { (String::new(), at + 1) };
        Some((quotable(code, at..end).filter(|_| !is_label)?, format!("CAST({time} AS pg_catalog.{of}{precision})")))
    };
    body.statements().flat_map(|code| (0..code.tokens.len()).filter_map(move |at| reading(&code, at))).collect()
}

/// The line of the first token for which the test holds, counted as Postgres does in a function.
pub fn line_of(body: &Lexed, test: impl Fn(&Statement, usize) -> bool) -> Option<usize> {
    body.statements().find_map(|code| {
        let at = (0..code.tokens.len()).find(|&at| test(&code, at))?;
        Some(code.text[..code.tokens[at].span().start].matches('\n').count() + 1)
    })
}

/// Whether `NEW` or one of its fields is plainly assigned here. There are other ways to change the row.
pub fn assigns_new_row(code: &Statement, at: usize) -> bool {
    let (before, after) = (at.wrapping_sub(1), if code.is_symbol(at + 1, ".") { at + 3 } else { at + 1 });
    let starts_statement = at == 0 || code.is_any(before, "begin then else loop");
    code.is_word(at, "new")
        && (code.is_any(before, "into strict") || starts_statement && matches!(code.spelling(after), ":=" | "="))
}
