//! Runs Squawk's parser within bounds, and keeps its tree as one flat list, so that nothing recurses over it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use squawk_parser::{EntryPoint, LexedStr, StrStep, SyntaxKind};

use super::input;
use crate::STACK_BYTES;
use crate::lexer::{Kind, Statement};
use crate::parse::{Name, Span, Unreadable};

const MOST_TOKENS: usize = 2_000_000;
/// The deepest nesting of brackets, `CASE` and prefix operators.
const DEEPEST: usize = 1000;
/// The parser looks ahead over the contents of each bracket, so its time grows with the depths of all tokens together.
const MOST_TOTAL_DEPTH: usize = 20_000_000;
/// The parser has no limit on depth, and can recurse in more ways than [`DEEPEST`] counts. But each level takes a token,
/// and a debug build needs less than half of this for it.
const STACK_BYTES_PER_TOKEN: usize = 8 << 10;

pub struct Tree<'a> {
    statement: &'a Statement<'a>,
    /// Each node and token, followed by those inside it.
    entries: Vec<Entry>,
    /// The position at which the parser first failed. What comes before is read as if nothing followed.
    pub error: Option<usize>,
}

struct Entry {
    kind: SyntaxKind,
    start: u32,
    end: u32,
    /// The index of the first entry that is not inside this one.
    next: u32,
}

#[derive(Clone, Copy)]
pub struct Node<'a> {
    tree: &'a Tree<'a>,
    index: usize,
}

impl<'a> Tree<'a> {
    pub fn parse(statement: &'a Statement<'a>) -> Result<Self, Unreadable> {
        if statement.tokens.len() > MOST_TOKENS || is_too_deep(statement) {
            return Err(Unreadable::TooDeep);
        }
        let text = input::text(statement);
        let stack = statement.tokens.len() * STACK_BYTES_PER_TOKEN;
        // The parser asserts what it expects of its input.
        let outcome = if stack <= STACK_BYTES / 4 {
            catch_unwind(AssertUnwindSafe(|| entries(&text)))
        } else {
            thread::scope(|scope| {
                let parser = thread::Builder::new().stack_size(stack).spawn_scoped(scope, || entries(&text));
                parser.map(|parser| parser.join()).map_err(|_| Unreadable::TooDeep)
            })?
        };
        let (entries, offset) = outcome.map_err(|_| Unreadable::Syntax(0))?;
        let error = offset.map(|offset| text.bytes().take(offset).filter(|&byte| byte == b' ').count());
        Ok(Self { statement, entries, error })
    }

    /// The statement's node.
    pub fn root(&'a self) -> Option<Node<'a>> {
        let first = Node { tree: self, index: 0 }.children().next()?;
        (self.error.is_some() || first.entry().next as usize == self.entries.len()).then_some(first)
    }
}

fn is_too_deep(statement: &Statement) -> bool {
    let (mut depth, mut prefixes, mut total) = (0_usize, 0, 0);
    (0..statement.tokens.len()).any(|at| {
        let is_keyword = |word| statement.is_word(at, word) && !statement.is_symbol(at.wrapping_sub(1), ".");
        if matches!(statement.spelling(at), "(" | "[") || is_keyword("case") {
            depth += 1;
        } else if matches!(statement.spelling(at), ")" | "]") || is_keyword("end") {
            depth = depth.saturating_sub(1);
        }
        prefixes = if statement.kind(at) == Some(Kind::Operator) || is_keyword("not") { prefixes + 1 } else { 0 };
        total += depth;
        depth + prefixes > DEEPEST || total > MOST_TOTAL_DEPTH
    })
}

/// Also gives the offset of the first error.
fn entries(text: &str) -> (Vec<Entry>, Option<usize>) {
    let lexed = LexedStr::new(text);
    let output = EntryPoint::SourceFile.parse(&lexed.to_input());
    let (mut entries, mut open) = (Vec::<Entry>::new(), Vec::new());
    let (mut at, mut end) = (0, 0);
    let mut error = lexed.errors().next().map(|(range, _)| range.start as usize);
    lexed.intersperse_trivia(&output, &mut |step| {
        let next = entries.len() as u32;
        match step {
            StrStep::Token { kind: SyntaxKind::WHITESPACE, text } => at += text.len() as u32,
            StrStep::Token { kind, .. } => {
                end = at + 1;
                entries.push(Entry { kind, start: at, end, next: next + 1 });
            }
            StrStep::Enter { kind } => {
                open.push(entries.len());
                entries.push(Entry { kind, start: at, end: at, next });
            }
            StrStep::Exit => {
                if let Some(entry) = open.pop().and_then(|index| entries.get_mut(index)) {
                    (entry.end, entry.next) = (end.max(entry.start), next);
                }
            }
            StrStep::Error { pos, .. } => error = Some(error.map_or(pos, |first| first.min(pos))),
        }
    });
    (entries, error)
}

impl<'a> Node<'a> {
    fn entry(self) -> &'a Entry {
        &self.tree.entries[self.index]
    }

    pub fn statement(self) -> &'a Statement<'a> {
        self.tree.statement
    }

    pub fn kind(self) -> SyntaxKind {
        self.entry().kind
    }

    pub fn span(self) -> Span {
        Span::new(self.entry().start as usize, self.entry().end as usize)
    }

    /// The nodes inside this one, in the order of the text, without entering those for which `is_closed` holds.
    fn walk(self, is_closed: impl Fn(Self) -> bool) -> impl Iterator<Item = Self> {
        let at = move |index| (index < self.entry().next as usize).then_some(Self { index, ..self });
        std::iter::successors(at(self.index + 1), move |&node| {
            at(if is_closed(node) { node.entry().next as usize } else { node.index + 1 })
        })
    }

    pub fn children(self) -> impl Iterator<Item = Self> {
        self.walk(|_| true)
    }

    pub fn descendants(self) -> impl Iterator<Item = Self> {
        self.walk(|_| false)
    }

    /// The outermost nodes of these kinds, at any depth.
    pub fn find(self, kinds: &[SyntaxKind]) -> impl Iterator<Item = Self> {
        let is_wanted = |node: Self| kinds.contains(&node.kind());
        self.walk(is_wanted).filter(move |&node| is_wanted(node))
    }

    pub fn contains(self, kinds: &[SyntaxKind]) -> bool {
        self.find(kinds).next().is_some()
    }

    pub fn child(self, kind: SyntaxKind) -> Option<Self> {
        self.children().find(|child| child.kind() == kind)
    }

    pub fn has(self, kind: SyntaxKind) -> bool {
        self.child(kind).is_some()
    }

    /// The node that follows a keyword or another child.
    pub fn after(self, kind: SyntaxKind) -> Option<Self> {
        self.children().skip_while(|child| child.kind() != kind).nth(1)
    }

    /// The name that its first token stands for.
    pub fn identifier(self) -> Option<String> {
        self.statement().name(self.span().start).map(String::from)
    }

    /// The value of its first token, which is a string or a name.
    pub fn word(self) -> Option<String> {
        match self.statement().string(self.span().start) {
            Some(bytes) => String::from_utf8(bytes.into_owned()).ok(),
            None => self.identifier(),
        }
    }

    /// For `name`, `schema.name` or `database.schema.name`.
    pub fn name(self) -> Option<Name> {
        let (Span { start, end }, statement) = (self.span(), self.statement());
        let schema = (end >= start + 3).then(|| statement.name(end - 3)).flatten().map(String::from);
        Some(Name { schema, name: statement.name(end.checked_sub(1)?)?.into_owned() })
    }

    pub fn column_names(self) -> Option<Vec<String>> {
        self.find(&[SyntaxKind::COLUMN_NAME_REF]).map(Self::identifier).collect()
    }
}
