//! Operators between and after operands, with Postgres's precedence. Chains are kept flat.

use sqlparser::parser::Parser;
use sqlparser::tokenizer::Token;

use super::dialect::stand_in;
use super::reader::{Read, TreeReader, unexpected, word_at};
use super::tree::{Expr, ExprKind, Sublink};

/// From the loosest to the tightest.
#[derive(Clone, Copy)]
pub enum BindingPower {
    None,
    Or,
    And,
    Not,
    Is,
    Comparison,
    Pattern,
    OtherOperator,
    Sum,
    Product,
    Power,
    Zone,
    Collate,
    Sign,
    Cast,
}

/// Past this height, a chain of operators is flattened into one `ExprKind::Other` node, which the planner treats as
/// opaque.
const LONGEST_CHAIN: usize = 24;

pub fn next_level(parser: &Parser) -> BindingPower {
    let at = parser.index();
    let is_pattern = |word| matches!(word, "in" | "between" | "like" | "ilike" | "similar");
    match &parser.token_at(at).token {
        Token::DoubleColon => BindingPower::Cast,
        Token::Mul => BindingPower::Product,
        Token::CustomBinaryOperator(symbol) => match symbol.as_str() {
            "=" | "<" | ">" | "<=" | ">=" | "<>" | "!=" => BindingPower::Comparison,
            "+" | "-" => BindingPower::Sum,
            "/" | "%" => BindingPower::Product,
            "^" => BindingPower::Power,
            _ => BindingPower::OtherOperator,
        },
        _ => match (word_at(parser, at), word_at(parser, at + 1)) {
            ("or", _) => BindingPower::Or,
            ("and", _) => BindingPower::And,
            ("is" | "isnull" | "notnull", _) => BindingPower::Is,
            // In `SUBSTRING(a SIMILAR b ESCAPE c)`, `SIMILAR` separates arguments and is not an operator.
            ("similar", next) if next != "to" => BindingPower::None,
            ("not", word) | (word, _) if is_pattern(word) => BindingPower::Pattern,
            ("operator", _) if parser.token_at(at + 1).token == Token::LParen => BindingPower::OtherOperator,
            ("at", "time" | "local") | ("overlaps", _) => BindingPower::Zone,
            ("collate", _) => BindingPower::Collate,
            _ => BindingPower::None,
        },
    }
}

impl TreeReader<'_, '_> {
    pub fn infix(&mut self, level: u8) -> Read<Expr> {
        let left = self.last_operand()?;
        if self.take(Token::DoubleColon) {
            let target = self.type_name()?;
            return self.apply(left, ExprKind::Cast(target), Vec::new());
        }
        if let Some(symbol) = self.operator()? {
            let right = self.expr_above(level)?;
            return self.apply(left, ExprKind::Operator(symbol), vec![right]);
        }
        if self.eat("and") {
            let right = self.expr_above(level)?;
            self.connect(left, ExprKind::And, right)
        } else if self.eat("or") {
            let right = self.expr_above(level)?;
            self.connect(left, ExprKind::Or, right)
        } else if self.eat("in") {
            self.membership(left)
        } else if self.eat("not in") {
            let membership = self.membership(left)?;
            self.apply(membership, ExprKind::Other, Vec::new())
        } else if self.eat("collate") {
            let collation = self.qualified_name()?;
            self.apply(left, ExprKind::Collate(collation), Vec::new())
        } else if self.eat_any(&["isnull", "notnull", "at local", "is document", "is not document"]) {
            self.apply(left, ExprKind::Other, Vec::new())
        } else if self.eat("overlaps") {
            let right = self.expr_above(level)?;
            self.apply(left, ExprKind::Other, vec![right])
        } else {
            self.dialect.delegates.set(true);
            let (_, operands) = self.delegate(|parser| parser.parse_infix(stand_in(), level))?;
            self.apply(left, ExprKind::Other, operands)
        }
    }

    /// Takes an operator, which may be spelled `OPERATOR(schema.symbol)`. One from a schema other than `pg_catalog`
    /// keeps its qualifier.
    pub fn operator(&mut self) -> Read<Option<String>> {
        if self.word(0) != "operator" || *self.peek(1) != Token::LParen {
            return Ok(self.symbol());
        }
        self.skip(1);
        self.parenthesized(|reader| {
            if let Some(symbol) = reader.symbol() {
                return Ok(Some(symbol));
            }
            let schema = reader.label()?;
            reader.require(Token::Period)?;
            let symbol = if reader.eat("*") { "*".into() } else { reader.symbol().map_or_else(unexpected, Ok)? };
            Ok(Some(if schema == "pg_catalog" { symbol } else { format!("{schema}.{symbol}") }))
        })
    }

    fn symbol(&mut self) -> Option<String> {
        let symbol = match self.peek(0) {
            Token::Mul => "*".into(),
            Token::CustomBinaryOperator(symbol) => symbol.clone(),
            _ => return None,
        };
        self.skip(1);
        Some(symbol)
    }

    fn membership(&mut self, left: Expr) -> Read<Expr> {
        if self.sees_subquery() {
            return self.subquery(left.span.start, Sublink::In, vec![left]);
        }
        let list = self.parenthesized(Self::exprs)?;
        self.apply(left, ExprKind::In, list)
    }

    pub fn apply(&self, left: Expr, kind: ExprKind, others: Vec<Expr>) -> Read<Expr> {
        let is_long = left.args.first().is_some_and(|first| first.height > LONGEST_CHAIN);
        if !is_long || !matches!(kind, ExprKind::Operator(_)) {
            return self.node(left.span.start, kind, std::iter::once(left).chain(others).collect());
        }
        // The operator stays in the tree, since it may be a user's.
        let operation = self.node(left.span.end, kind, others)?;
        match left.kind {
            ExprKind::Other => self.append(left, vec![operation]),
            _ => self.node(left.span.start, ExprKind::Other, vec![left, operation]),
        }
    }

    fn connect(&self, left: Expr, kind: ExprKind, right: Expr) -> Read<Expr> {
        let is_same = |expr: &Expr| std::mem::discriminant(&expr.kind) == std::mem::discriminant(&kind);
        let operands = if is_same(&right) { right.args } else { vec![right] };
        let chain = if is_same(&left) { left } else { self.node(left.span.start, kind, vec![left])? };
        self.append(chain, operands)
    }

    fn append(&self, mut chain: Expr, operands: Vec<Expr>) -> Read<Expr> {
        chain.height = self.grown(operands.iter().map(|operand| operand.height + 1).fold(chain.height, usize::max))?;
        chain.args.extend(operands);
        chain.span.end = self.at();
        Ok(chain)
    }
}
