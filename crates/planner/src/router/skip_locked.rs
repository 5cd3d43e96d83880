//! Recognises the statement by which a queue's worker claims rows, which needs no common snapshot of its shards.

use crate::Context;
use shardwire_sql::lexer::Statement;

/// Whether it has `SKIP LOCKED`, and names one relation. It may name that again, to write the rows that it finds.
pub(super) fn only_claims_rows(statement: &Statement, context: &Context) -> bool {
    let relation = |at: usize| {
        let is_name = !statement.is_symbol(at + 1, ".") && !statement.is_word(at.wrapping_sub(1), "of");
        let schema = statement.qualifier(at);
        context.catalog.relation(schema.as_deref(), &statement.name(at).filter(|_| is_name)?, context.search_path)
    };
    statement.skips_locked()
        && (0..statement.tokens.len()).filter_map(relation).count() <= 1 + usize::from(!statement.is_word(0, "select"))
}
