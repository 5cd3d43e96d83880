//! Schema changes that the parser reads only in part. It lacks some valid forms, such as `ADD COLUMN .. COMPRESSION`.
//!
//! Most changes run on every shard whatever their details, and are judged by the catalog that they leave. Each detail
//! that matters before then needs a keyword, so the unread part can be proved not to hold one. Postgres then says
//! whether the statement is valid.

use squawk_parser::SyntaxKind::*;

use super::syntax::Node;
use super::{Kind, Level, Utility};

/// `None` if what follows the error at this token could change where or how the statement must run.
pub(super) fn salvage(mut utility: Utility, root: Node, error: usize) -> Option<Utility> {
    let statement = root.statement();
    let end = statement.tokens.len();
    // The clause that holds the error is not trusted either.
    let unread = root.children().map(|clause| clause.span().start).take_while(|&start| start <= error).last()?;
    let lacks = |words: &str| !(unread..end).any(|at| statement.is_any(at, words));
    let is_proved = match (root.kind(), &utility.level) {
        _ if !statement.is_any(0, "create alter drop comment") => false,
        (ALTER_TABLE, _) => lacks("alter detach foreign"),
        (CREATE_TABLE, _) => !has_outer_as(root),
        // `mapping` may be the name of a role.
        (CREATE_USER_MAPPING | ALTER_USER_MAPPING | DROP_USER_MAPPING, _) => statement.is_word(3, "for"),
        (ALTER_ROLE | ALTER_USER | ALTER_DATABASE, _) => lacks("database rename tablespace"),
        (kind, level) => kind != ERROR && *level == Level::InDatabase,
    };
    match utility.kind {
        _ if !is_proved => return None,
        Kind::AlterTable(_)
        | Kind::CreateView
        | Kind::DefineType
        | Kind::SetDefault
        | Kind::Server(_)
        | Kind::Other => {}
        _ => return None,
    }
    utility.unproved_names = (0..end).filter_map(|at| statement.name(at)).map(String::from).collect();
    Some(utility)
}

/// As `CREATE TABLE AS` has.
fn has_outer_as(root: Node) -> bool {
    let (statement, mut depth) = (root.statement(), 0_isize);
    (0..statement.tokens.len()).any(|at| {
        depth += isize::from(statement.is_symbol(at, "(")) - isize::from(statement.is_symbol(at, ")"));
        depth == 0 && statement.is_word(at, "as")
    })
}
