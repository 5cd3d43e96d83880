//! `ALTER TABLE` and `CREATE INDEX`.

use squawk_parser::SyntaxKind::*;

use super::syntax::Node;
use crate::parse::{Name, Span};

/// The parts of an `ALTER TABLE` that do more than its result shows.
#[derive(Debug)]
pub enum TableAction {
    AddForeignKey {
        target: Name,
        /// Where `NOT VALID` could go. A new column's `REFERENCES` cannot have it.
        end: Option<usize>,
        is_valid: bool,
    },
    ValidateConstraint(String),
    SetType {
        column: String,
        to: CastType,
        using: Option<Span>,
        /// Set if `USING` is the column itself under these casts.
        casts: Option<Vec<CastType>>,
    },
    /// It changes the range of an identity column's sequence.
    MoveSequenceLimits,
    DetachConcurrently(Name),
}

#[derive(Debug, PartialEq, Eq)]
pub enum CastType {
    /// With its length. One that is not written in plain digits counts as 0.
    Varchar(Option<usize>),
    Named(Name),
    Other,
}

#[derive(Debug)]
pub struct CreateIndex {
    pub name: Option<String>,
    pub table: Span,
    pub is_unique: bool,
    pub is_concurrent: bool,
}

pub(super) fn actions(alter: Node) -> Option<Vec<TableAction>> {
    let mut actions = Vec::new();
    for action in alter.children() {
        if let Some(key) = action.child(FOREIGN_KEY_CONSTRAINT) {
            let (target, end) = (key.child(TABLE_NAME_REF)?.name()?, Some(action.span().end));
            actions.push(TableAction::AddForeignKey { target, end, is_valid: !action.contains(&[NOT_VALID]) });
        } else if let Some(key) = action.find(&[REFERENCES_CONSTRAINT]).next() {
            let target = key.child(TABLE_NAME_REF)?.name()?;
            actions.push(TableAction::AddForeignKey { target, end: None, is_valid: true });
        } else if action.kind() == VALIDATE_CONSTRAINT {
            let name = action.statement().name(action.span().end.checked_sub(1)?)?;
            actions.push(TableAction::ValidateConstraint(name.into_owned()));
        } else if let Some(set) = action.child(SET_TYPE) {
            let column = action.child(COLUMN_NAME_REF)?.identifier()?;
            let using = set.child(USING_EXPR).and_then(|using| using.after(USING_KW));
            let casts = using.and_then(|using| casts_of(using, &column));
            let to = cast_type(set.after(TYPE_KW)?);
            actions.push(TableAction::SetType { column, to, using: using.map(Node::span), casts });
        } else if action.has(DETACH_CONCURRENTLY) {
            actions.push(TableAction::DetachConcurrently(action.child(TABLE_NAME_REF)?.name()?));
        } else if moves_sequence_limits(action) {
            actions.push(TableAction::MoveSequenceLimits);
        }
    }
    Some(actions)
}

pub(super) fn moves_sequence_limits(node: Node) -> bool {
    node.contains(&[OPTION_AS_TYPE, OPTION_MAX_VALUE, OPTION_MIN_VALUE, OPTION_NO_MAX_VALUE, OPTION_NO_MIN_VALUE])
}

fn casts_of(mut expr: Node, column: &str) -> Option<Vec<CastType>> {
    let mut casts = Vec::new();
    loop {
        expr = match expr.kind() {
            NAME_REF => return (expr.identifier()? == column).then_some(casts),
            PAREN_EXPR => expr.after(L_PAREN)?,
            CAST_EXPR => {
                casts.push(cast_type(expr.after(COLON_COLON).or(expr.after(AS_KW))?));
                expr.after(L_PAREN).or(expr.children().next())?
            }
            _ => return None,
        };
    }
}

fn cast_type(node: Node) -> CastType {
    let digits = node.child(ARG_LIST).and_then(|list| list.child(ARG));
    let length = digits.map(|digits| node.statement().slice(digits.span().range()).parse().unwrap_or(0));
    match (node.kind(), node.child(PATH_REF).and_then(Node::name)) {
        (VARCHAR_TYPE, _) => CastType::Varchar(length),
        (PATH_TYPE, Some(name)) if name.is_built_in("varchar") => CastType::Varchar(length),
        (PATH_TYPE, Some(name)) if length.is_none() => CastType::Named(name),
        _ => CastType::Other,
    }
}

pub(super) fn create_index(create: Node) -> Option<CreateIndex> {
    Some(CreateIndex {
        name: create.child(INDEX).and_then(Node::identifier),
        table: create.child(TABLE_RELATION_NAME)?.child(TABLE_NAME_REF)?.span(),
        is_unique: create.has(UNIQUE_KW),
        is_concurrent: create.has(CONCURRENTLY_KW),
    })
}
