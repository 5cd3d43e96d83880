//! Lists the SQL that each part of a body holds.

use super::{Command, CursorArgument, Declaration, Declared, Loop, Selector, StepKind};

/// A piece of SQL in a body.
#[derive(Clone, Copy)]
pub enum Code<'a> {
    /// It may be a list, and it may have the clauses of a `SELECT`.
    Expression(&'a str),
    Statement(&'a str),
    /// The expression that gives the text of an `EXECUTE`.
    Dynamic(&'a str),
}

impl Declaration {
    pub fn code(&self) -> Option<Code<'_>> {
        match &self.kind {
            Declared::Variable { default, .. } => default.as_deref().map(Code::Expression),
            Declared::Cursor(cursor) => Some(Code::Statement(&cursor.query)),
            Declared::Alias(_) => None,
        }
    }
}

impl Command {
    /// The command itself comes first.
    fn code(&self) -> Vec<Code<'_>> {
        match self {
            Self::Static(sql) => vec![Code::Statement(sql)],
            Self::Dynamic { text, using } => [vec![Code::Dynamic(text)], expressions(using)].concat(),
        }
    }
}

impl StepKind {
    /// Leaves out the steps inside this one. What gives the step its value or its rows comes first.
    pub fn code(&self) -> Vec<Code<'_>> {
        match self {
            Self::Assign { selectors, value, .. } => {
                let bounds = selectors.iter().flat_map(|selector| match selector {
                    Selector::Field(_) => [None, None],
                    Selector::Index(index) => [Some(index), None],
                    Selector::Slice(lower, upper) => [lower.as_ref(), upper.as_ref()],
                });
                expressions([value].into_iter().chain(bounds.flatten()))
            }
            Self::If { arms, .. } => expressions(arms.iter().map(|arm| &arm.condition)),
            Self::Case { subject, arms, .. } => {
                expressions(subject.iter().chain(arms.iter().map(|arm| &arm.condition)))
            }
            Self::Loop { kind, .. } => match kind {
                Loop::Forever => Vec::new(),
                Loop::While(only) | Loop::Array { array: only, .. } => expressions([only]),
                Loop::Range { first, last, step, .. } => expressions([first, last].into_iter().chain(step)),
                Loop::Rows { command, .. } => command.code(),
                Loop::Cursor { arguments, .. } => values(arguments),
            },
            Self::Exit { condition: only, .. }
            | Self::Return(only)
            | Self::ReturnNext(only)
            | Self::Fetch { count: only, .. } => expressions(only),
            Self::ReturnQuery(command) | Self::Run { command, .. } => command.code(),
            Self::Raise(raise) => {
                expressions(raise.arguments.iter().chain(raise.options.iter().map(|(_, value)| value)))
            }
            Self::Assert { condition, message } => expressions([condition].into_iter().chain(message)),
            Self::Perform(sql) | Self::Call(sql) => vec![Code::Statement(sql)],
            Self::Open { command, arguments, .. } => command.as_ref().map_or_else(|| values(arguments), Command::code),
            Self::Block(_) | Self::Diagnostics { .. } | Self::Close(_) | Self::EndTransaction { .. } | Self::Null => {
                Vec::new()
            }
        }
    }
}

fn expressions<'a>(texts: impl IntoIterator<Item = &'a String>) -> Vec<Code<'a>> {
    texts.into_iter().map(|text| Code::Expression(text)).collect()
}

fn values(arguments: &[CursorArgument]) -> Vec<Code<'_>> {
    expressions(arguments.iter().map(|argument| &argument.value))
}
