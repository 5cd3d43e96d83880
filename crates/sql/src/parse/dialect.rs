//! The hooks through which sqlparser hands over each expression as it reads it.
//!
//! Every operand is pushed on a stack as a node of our tree, and sqlparser gets a placeholder. Its own tree therefore
//! stays one level deep, however long a chain of operators is.

use std::any::TypeId;
use std::cell::{Cell, RefCell};

use sqlparser::ast;
use sqlparser::dialect::{Dialect, PostgreSqlDialect, Precedence};
use sqlparser::parser::{Parser, ParserError};

use super::infix::{self, BindingPower};
use super::reader::{Read, TreeReader};
use super::tokens::Parenthesis;
use super::tree::Expr;

#[derive(Debug, Default)]
pub struct Postgres {
    pub parentheses: Vec<Parenthesis>,
    pub operands: RefCell<Vec<Expr>>,
    pub depth: Cell<usize>,
    /// The height of the tallest node of the query that is being read.
    pub tallest: Cell<usize>,
    /// Set to leave the next operator to sqlparser.
    pub delegates: Cell<bool>,
}

impl Postgres {
    pub fn new(parentheses: Vec<Parenthesis>) -> Self {
        Self { parentheses, ..Self::default() }
    }

    fn keep(&self, operand: Read<Expr>) -> Read<ast::Expr> {
        let operand = operand?;
        self.operands.borrow_mut().push(operand);
        Ok(stand_in())
    }
}

pub fn stand_in() -> ast::Expr {
    ast::Expr::value(ast::Value::Null)
}

impl Dialect for Postgres {
    fn dialect(&self) -> TypeId {
        TypeId::of::<PostgreSqlDialect>()
    }

    fn is_identifier_start(&self, ch: char) -> bool {
        PostgreSqlDialect {}.is_identifier_start(ch)
    }

    fn is_identifier_part(&self, ch: char) -> bool {
        PostgreSqlDialect {}.is_identifier_part(ch)
    }

    fn parse_prefix(&self, parser: &mut Parser) -> Option<Result<ast::Expr, ParserError>> {
        Some(self.keep(TreeReader::new(parser, self).nested(1, TreeReader::operand)))
    }

    fn parse_infix(&self, parser: &mut Parser, _: &ast::Expr, level: u8) -> Option<Result<ast::Expr, ParserError>> {
        if self.delegates.take() {
            return None;
        }
        Some(self.keep(TreeReader::new(parser, self).nested(1, |reader| reader.infix(level))))
    }

    fn get_next_precedence(&self, parser: &Parser) -> Option<Result<u8, ParserError>> {
        Some(Ok(infix::next_level(parser) as u8))
    }

    /// sqlparser asks only for the operands of `BETWEEN`, `LIKE` and `POSITION`.
    fn prec_value(&self, _: Precedence) -> u8 {
        BindingPower::Pattern as u8
    }

    fn supports_filter_during_aggregation(&self) -> bool {
        true
    }

    fn supports_interval_options(&self) -> bool {
        true
    }

    fn supports_comma_separated_trim(&self) -> bool {
        true
    }

    fn allow_extract_custom(&self) -> bool {
        true
    }

    fn allow_extract_single_quotes(&self) -> bool {
        true
    }

    fn is_interval_qualifier(&self, keyword: sqlparser::keywords::Keyword) -> bool {
        PostgreSqlDialect {}.is_interval_qualifier(keyword)
    }
}
