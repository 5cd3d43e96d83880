//! `ALTER TABLE` and `CREATE INDEX`.

use squawk_parser::SyntaxKind::*;

use super::syntax::Node;
use crate::parse::{Name, Span};

/// The parts of an `ALTER TABLE` that do more than its result shows.
#[derive(Debug)]
pub enum TableAction {
    AddForeignKey(AddForeignKey),
    ValidateConstraint(String, Span),
    SetType {
        column: String,
        to: CastType,
        using: Option<Span>,
        /// Set if `USING` is the column itself under these casts.
        casts: Option<Vec<CastType>>,
    },
    /// It changes the range of an identity column's sequence.
    MoveSequenceLimits,
    AttachPartition,
    DetachConcurrently(Name),
}

#[derive(Debug)]
pub struct AddForeignKey {
    pub name: Option<String>,
    pub target: Name,
    pub is_valid: bool,
    /// The whole `ADD ..`, and the constraint in it with its name and options.
    pub action: Span,
    pub clause: Span,
    /// The token that names the new column, if the key is one of that column's constraints.
    pub column: Option<usize>,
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
        if action.contains(&[FOREIGN_KEY_CONSTRAINT, REFERENCES_CONSTRAINT]) {
            for key in action.find(&[FOREIGN_KEY_CONSTRAINT, REFERENCES_CONSTRAINT]) {
                actions.push(TableAction::AddForeignKey(foreign_key(action, key)?));
            }
        } else if action.kind() == ATTACH_PARTITION {
            actions.push(TableAction::AttachPartition);
        } else if action.kind() == VALIDATE_CONSTRAINT {
            let name = action.statement().name(action.span().end.checked_sub(1)?)?;
            actions.push(TableAction::ValidateConstraint(name.into_owned(), action.span()));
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

fn foreign_key(action: Node, key: Node) -> Option<AddForeignKey> {
    let (statement, whole, Span { mut start, mut end }) = (action.statement(), action.span(), key.span());
    if statement.is_word(start.wrapping_sub(2), "constraint") {
        start -= 2;
    }
    let is_option = |at: usize| statement.is_any(at, "deferrable initially deferred immediate enforced");
    while end < whole.end && (is_option(end) || statement.is_word(end, "not") && is_option(end + 1)) {
        end += 1;
    }
    let mut column = whole.start + 1 + usize::from(statement.is_word(whole.start + 1, "column"));
    if statement.is_word(column, "if") && statement.is_word(column + 1, "not") {
        column += 3;
    }
    Some(AddForeignKey {
        name: statement.name(start + 1).filter(|_| statement.is_word(start, "constraint")).map(Into::into),
        target: key.child(TABLE_NAME_REF)?.name()?,
        is_valid: !action.contains(&[NOT_VALID]),
        action: whole,
        clause: Span::new(start, end),
        column: (key.kind() == REFERENCES_CONSTRAINT).then_some(column),
    })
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
