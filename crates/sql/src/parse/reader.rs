//! A cursor over sqlparser's parser, with the small steps that every clause is made of.

use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::Token;

use super::dialect::Postgres;
use super::infix::BindingPower;
use super::tokens::{Parenthesis, is_function_only, is_reserved};
use super::tree::{Expr, ExprKind, Name, Span};
use super::{DEEPEST, TALLEST};

pub type Read<T> = Result<T, ParserError>;

pub struct TreeReader<'r, 'p> {
    pub parser: &'r mut Parser<'p>,
    pub dialect: &'r Postgres,
}

/// The unquoted word at a position, or nothing.
pub fn word_at<'p>(parser: &'p Parser, at: usize) -> &'p str {
    match &parser.token_at(at).token {
        Token::Word(word) if word.quote_style.is_none() => &word.value,
        _ => "",
    }
}

pub fn unexpected<T>() -> Read<T> {
    Err(ParserError::ParserError(String::new()))
}

impl<'r, 'p> TreeReader<'r, 'p> {
    pub fn new(parser: &'r mut Parser<'p>, dialect: &'r Postgres) -> Self {
        Self { parser, dialect }
    }

    pub fn at(&self) -> usize {
        self.parser.index()
    }

    pub fn since(&self, start: usize) -> Span {
        Span::new(start, self.at())
    }

    pub fn peek(&self, ahead: usize) -> &Token {
        &self.parser.token_at(self.at() + ahead).token
    }

    pub fn word(&self, ahead: usize) -> &str {
        word_at(self.parser, self.at() + ahead)
    }

    pub fn skip(&mut self, count: usize) {
        (0..count).for_each(|_| self.parser.advance_token());
    }

    /// Takes these space-separated words if they all come next.
    pub fn eat(&mut self, words: &str) -> bool {
        let found = words.split(' ').enumerate().all(|(ahead, word)| self.word(ahead) == word);
        if found {
            self.skip(words.split(' ').count());
        }
        found
    }

    pub fn eat_any(&mut self, choices: &[&str]) -> bool {
        choices.iter().any(|words| self.eat(words))
    }

    pub fn expect(&mut self, words: &str) -> Read<()> {
        if self.eat(words) { Ok(()) } else { unexpected() }
    }

    pub fn take(&mut self, token: Token) -> bool {
        self.parser.consume_token(&token)
    }

    pub fn require(&mut self, token: Token) -> Read<()> {
        if self.take(token) { Ok(()) } else { unexpected() }
    }

    pub fn parenthesis(&self, ahead: usize) -> Option<Parenthesis> {
        self.dialect.parentheses.get(self.at() + ahead).copied().filter(|found| found.close > 0)
    }

    pub fn sees_subquery(&self) -> bool {
        self.parenthesis(0).is_some_and(|found| found.holds_query)
    }

    /// Passes over a parenthesised list that holds no expression that matters, if one comes next.
    pub fn skip_parentheses(&mut self) {
        if let Some(found) = self.parenthesis(0) {
            while self.at() <= found.close {
                self.skip(1);
            }
        }
    }

    pub fn parenthesized<T>(&mut self, read: impl FnOnce(&mut Self) -> Read<T>) -> Read<T> {
        self.require(Token::LParen)?;
        let inside = read(self)?;
        self.require(Token::RParen)?;
        Ok(inside)
    }

    pub fn list<T>(&mut self, mut read: impl FnMut(&mut Self) -> Read<T>) -> Read<Vec<T>> {
        let mut items = vec![read(self)?];
        while self.take(Token::Comma) {
            items.push(read(self)?);
        }
        Ok(items)
    }

    /// Reads a clause if its opening words come next.
    pub fn after<T>(&mut self, words: &str, read: impl FnOnce(&mut Self) -> Read<T>) -> Read<Option<T>> {
        if self.eat(words) { read(self).map(Some) } else { Ok(None) }
    }

    pub fn nested<T>(&mut self, cost: usize, read: impl FnOnce(&mut Self) -> Read<T>) -> Read<T> {
        let depth = self.dialect.depth.get();
        if depth + cost > DEEPEST {
            return Err(ParserError::RecursionLimitExceeded);
        }
        self.dialect.depth.set(depth + cost);
        let result = read(self);
        self.dialect.depth.set(depth);
        result
    }

    /// Any word, reserved or not.
    pub fn label(&mut self) -> Read<String> {
        let Token::Word(word) = self.peek(0) else { return unexpected() };
        let label = word.value.clone();
        self.skip(1);
        Ok(label)
    }

    pub fn sees_name(&self) -> bool {
        matches!(self.peek(0), Token::Word(_)) && !is_reserved(self.word(0)) && !is_function_only(self.word(0))
    }

    pub fn names(&mut self) -> Read<Vec<String>> {
        self.parenthesized(|reader| reader.list(Self::label))
    }

    pub fn qualified_name(&mut self) -> Read<Name> {
        let mut name = Name { schema: None, name: self.label()? };
        while self.take(Token::Period) {
            name = Name { schema: Some(name.name), name: self.label()? };
        }
        Ok(name)
    }

    pub fn expr(&mut self) -> Read<Expr> {
        self.expr_above(BindingPower::None as u8)
    }

    pub fn exprs(&mut self) -> Read<Vec<Expr>> {
        self.list(Self::expr)
    }

    /// An expression whose operators all bind tighter than `level`.
    pub fn expr_above(&mut self, level: u8) -> Read<Expr> {
        self.parser.parse_subexpr(level)?;
        self.last_operand()
    }

    pub fn last_operand(&self) -> Read<Expr> {
        self.dialect.operands.borrow_mut().pop().map_or_else(unexpected, Ok)
    }

    /// Lets sqlparser read a construct, and returns it with the expressions inside, in the order of the text.
    pub fn delegate<T>(&mut self, read: impl FnOnce(&mut Parser<'p>) -> Read<T>) -> Read<(T, Vec<Expr>)> {
        let before = self.dialect.operands.borrow().len();
        let construct = read(self.parser)?;
        let mut operands = self.dialect.operands.borrow_mut();
        let before = before.min(operands.len());
        Ok((construct, operands.split_off(before)))
    }

    pub fn node(&self, start: usize, kind: ExprKind, args: Vec<Expr>) -> Read<Expr> {
        let mut expr = Expr { span: self.since(start), kind, args, height: 0 };
        expr.height = self.grown(expr.children().map(|child| child.height).max().unwrap_or(0) + 1)?;
        Ok(expr)
    }

    /// Records that the tree has reached this height.
    pub fn grown(&self, height: usize) -> Read<usize> {
        if height > TALLEST {
            return Err(ParserError::RecursionLimitExceeded);
        }
        self.dialect.tallest.set(self.dialect.tallest.get().max(height));
        Ok(height)
    }

    /// Runs `read`, and returns its result with the height of that subtree alone. `read` also returns how many levels
    /// it adds.
    pub fn measured<T>(&mut self, read: impl FnOnce(&mut Self) -> Read<(T, usize)>) -> Read<(T, usize)> {
        let beside = self.dialect.tallest.replace(0);
        let (part, levels) = read(self)?;
        let height = self.dialect.tallest.replace(beside) + levels;
        Ok((part, self.grown(height)?))
    }
}
