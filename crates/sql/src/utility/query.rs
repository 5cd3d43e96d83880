//! Queries that make a relation, or that do nothing but call one function.

use squawk_parser::SyntaxKind::*;

use super::Created;
use super::syntax::Node;
use crate::parse::{Name, Span};

/// `CREATE TABLE AS` or `CREATE MATERIALIZED VIEW`.
#[derive(Debug)]
pub struct CreateAs {
    pub is_view: bool,
    pub query: Span,
    /// The query is an `EXECUTE`.
    pub is_prepared: bool,
    pub with_data: bool,
}

#[derive(Debug)]
pub struct SelectInto {
    pub clause: Span,
    /// Such as `TEMPORARY` or `UNLOGGED`.
    pub persistence: Span,
    pub name: Span,
}

#[derive(Debug, Default)]
pub struct Select {
    /// The only item of the select list, if it is a call.
    pub item: Option<LoneCall>,
    /// The function, if the whole query is `SELECT f(..)` or `SELECT * FROM f(..)`.
    pub only_calls: Option<Name>,
    /// The first item of `FROM`, if it is a relation.
    pub table: Option<(Name, Span)>,
    /// The second item of `FROM`, if it is a call.
    pub joined_call: Option<LoneCall>,
    /// It has a `FROM`, or a subquery has.
    pub reads_tables: bool,
}

#[derive(Debug)]
pub struct LoneCall {
    pub function: Name,
    pub arguments: Vec<Span>,
    /// With its alias.
    pub span: Span,
}

pub(super) fn create_as(create: Node) -> Option<CreateAs> {
    let query = create.after(AS_KW)?;
    Some(CreateAs {
        is_view: create.kind() == CREATE_MATERIALIZED_VIEW,
        query: query.span(),
        is_prepared: query.kind() == EXECUTE,
        with_data: !create.has(WITH_NO_DATA),
    })
}

/// Postgres takes `INTO` only in the first `SELECT` of a set operation.
pub(super) fn select_into(mut query: Node) -> Option<(SelectInto, Created)> {
    while query.kind() != SELECT_INTO {
        let is_wrapper = matches!(query.kind(), COMPOUND_SELECT | PAREN_SELECT | PAREN_EXPR);
        query = query.children().find(|child| is_wrapper && !matches!(child.kind(), WITH_CLAUSE | L_PAREN))?;
    }
    let clause = query.child(INTO_CLAUSE)?;
    let name = clause.child(TABLE_NAME)?;
    let persistence = clause.child(TEMP).or(clause.child(UNLOGGED)).map(Node::span).unwrap_or_default();
    let created = Created { name: name.name()?, is_temporary: clause.has(TEMP) };
    Some((SelectInto { clause: clause.span(), persistence, name: name.span() }, created))
}

pub(super) fn select(query: Node) -> Select {
    let list = query.child(SELECT_CLAUSE).filter(|list| !list.has(DISTINCT_CLAUSE) && !query.has(WITH_CLAUSE));
    let Some(list) = list.and_then(|list| list.child(TARGET_LIST)) else { return Select::default() };
    let only = list.children().next().filter(|_| !list.has(COMMA));
    let from = query.child(FROM_CLAUSE);
    let first = from.and_then(|from| from.after(FROM_KW));
    let call = match (only, first) {
        (Some(star), Some(source)) if star.has(STAR) => Some(source),
        _ => only,
    };
    let table = first.and_then(|first| first.find(&[RELATION_NAME_REF]).next().filter(|name| starts(first, *name)));
    Select {
        item: only.and_then(lone_call),
        only_calls: call.and_then(lone_call).filter(|call| call.span.end == query.span().end).map(|call| call.function),
        table: table.and_then(|table| Some((table.name()?, table.span()))),
        joined_call: from.and_then(|from| from.after(COMMA)).and_then(lone_call),
        reads_tables: query.contains(&[FROM_CLAUSE, TABLE]),
    }
}

fn starts(outer: Node, inner: Node) -> bool {
    outer.span().start == inner.span().start
}

/// For an item of a select list or of `FROM`.
fn lone_call(item: Node) -> Option<LoneCall> {
    let call = item.child(CALL_EXPR)?;
    let list = call.children().last().filter(|last| last.kind() == ARG_LIST)?;
    let arguments = list.find(&[ARG]).map(Node::span).collect();
    Some(LoneCall { function: called(call)?, arguments, span: item.span() })
}

/// The function, if the node is a call.
pub(super) fn called(node: Node) -> Option<Name> {
    let callee = node.children().next().filter(|_| node.kind() == CALL_EXPR)?;
    callee.name().filter(|_| matches!(callee.kind(), NAME_REF | FIELD_EXPR))
}
