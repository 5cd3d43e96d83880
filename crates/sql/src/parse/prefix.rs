//! Operands: literals, columns, calls, subqueries, and whatever a prefix operator or a keyword begins.

use sqlparser::ast::{self, DuplicateTreatment, FunctionArg, FunctionArgExpr, FunctionArguments};
use sqlparser::tokenizer::Token;

use super::infix::BindingPower;
use super::reader::{Read, TreeReader, unexpected};
use super::tokens::{is_function_only, is_reserved};
use super::tree::{Call, Expr, ExprKind, Name, Span, Sublink};

/// The reserved words that may stand between the arguments of an [`ExprKind::Loose`] call, such as `XMLELEMENT`.
const LOOSE_FILLERS: [&str; 16] = [
    "as",
    "on",
    "with array",
    "without array",
    "conditional array",
    "unconditional array",
    "empty array",
    "with",
    "returning",
    "default",
    "unique",
    "for",
    "exists path",
    "order by",
    "asc",
    "desc",
];

impl TreeReader<'_, '_> {
    pub fn operand(&mut self) -> Read<Expr> {
        let start = self.at();
        if let Some(symbol) = self.operator()? {
            let level =
                if matches!(symbol.as_str(), "+" | "-") { BindingPower::Sign } else { BindingPower::OtherOperator };
            let operand = self.expr_above(level as u8)?;
            return self.node(start, ExprKind::Operator(symbol), vec![operand]);
        }
        let operand = match self.peek(0) {
            Token::SingleQuotedString(_) | Token::Number(..) | Token::Placeholder(_) => self.value()?,
            Token::LParen if self.sees_subquery() => self.subquery(start, Sublink::Scalar, Vec::new())?,
            Token::LParen => self.group()?,
            Token::LBracket => self.array(start)?,
            Token::Word(_) => self.keyword_or_name()?,
            _ => return unexpected(),
        };
        self.indirection(operand)
    }

    fn value(&mut self) -> Read<Expr> {
        let start = self.at();
        self.skip(1);
        self.node(start, ExprKind::Value(start), Vec::new())
    }

    pub fn subquery(&mut self, start: usize, sublink: Sublink, args: Vec<Expr>) -> Read<Expr> {
        let (query, height) = self.measured(|reader| Ok((reader.parenthesized(Self::query)?, 1)))?;
        let mut expr = self.node(start, ExprKind::Subquery(sublink, Box::new(query)), args)?;
        expr.height = expr.height.max(height);
        Ok(expr)
    }

    fn group(&mut self) -> Read<Expr> {
        let start = self.at();
        match <[Expr; 1]>::try_from(self.parenthesized(Self::exprs)?) {
            Ok([only]) => Ok(Expr { span: self.since(start), ..only }),
            Err(fields) => self.node(start, ExprKind::Row, fields),
        }
    }

    fn array(&mut self, start: usize) -> Read<Expr> {
        self.require(Token::LBracket)?;
        let elements = if *self.peek(0) == Token::RBracket { Vec::new() } else { self.exprs()? };
        self.require(Token::RBracket)?;
        self.node(start, ExprKind::Array, elements)
    }

    fn indirection(&mut self, mut operand: Expr) -> Read<Expr> {
        loop {
            if self.take(Token::Period) {
                let field = if self.eat("*") { None } else { Some(self.label()?) };
                operand = self.apply(operand, ExprKind::Field(field), Vec::new())?;
            } else if self.take(Token::LBracket) {
                let mut bounds = Vec::new();
                while !self.take(Token::RBracket) {
                    if !self.take(Token::Colon) {
                        bounds.push(self.expr()?);
                    }
                }
                operand = self.apply(operand, ExprKind::Subscript, bounds)?;
            } else {
                return Ok(operand);
            }
        }
    }

    fn keyword_or_name(&mut self) -> Read<Expr> {
        match self.keyword()? {
            Some(expr) => Ok(expr),
            None => self.column_or_call(),
        }
    }

    /// Reads an operand that starts with a keyword; `None` if the word is a name. It is a separate function so that its
    /// large stack frame is gone while nested calls are read.
    fn keyword(&mut self) -> Read<Option<Expr>> {
        let start = self.at();
        let word = self.word(0).to_owned();
        let is_call = *self.peek(1) == Token::LParen;
        if !is_reserved(&word) && !is_function_only(&word) && self.sees_typed_literal() {
            return self.typed_literal().map(Some);
        }
        self.skip(1);
        let (kind, args) = match word.as_str() {
            "null" => (ExprKind::Null, Vec::new()),
            "true" | "false" => (ExprKind::Boolean, Vec::new()),
            "default" => (ExprKind::Default, Vec::new()),
            "not" => (ExprKind::Other, vec![self.expr_above(BindingPower::Not as u8)?]),
            "symmetric" | "asymmetric" | "variadic" => (ExprKind::Other, vec![self.nested(1, Self::operand)?]),
            "exists" if is_call => return self.subquery(start, Sublink::Exists, Vec::new()).map(Some),
            "array" if is_call => return self.subquery(start, Sublink::Array, Vec::new()).map(Some),
            "array" => return self.array(start).map(Some),
            "any" | "some" | "all" => {
                let inside = match self.sees_subquery() {
                    true => self.subquery(start + 1, Sublink::Quantified, Vec::new())?,
                    false => self.group()?,
                };
                (if word == "all" { ExprKind::Other } else { ExprKind::Any }, vec![inside])
            }
            "row" if is_call => (ExprKind::Row, self.arguments()?),
            "cast" => self.parenthesized(|reader| {
                let value = reader.expr()?;
                reader.expect("as")?;
                Ok((ExprKind::Cast(reader.type_name()?), vec![value]))
            })?,
            "case" => {
                let (case, parts) = self.delegate(|parser| parser.parse_case_expr())?;
                (ExprKind::Case { has_else: matches!(case, ast::Expr::Case { else_result: Some(_), .. }) }, parts)
            }
            "current_date" | "current_time" | "current_timestamp" | "localtime" | "localtimestamp" | "current_user"
            | "current_role" | "current_catalog" | "current_schema" | "session_user" | "user" => {
                self.skip_parentheses();
                (self.plain_call(start, &word), Vec::new())
            }
            "extract" | "position" | "overlay" | "trim" | "substring" if is_call => self.standard_call(start, &word)?,
            "collation" if self.eat("for") => (ExprKind::Other, self.arguments()?),
            "json_arrayagg" | "json_objectagg" if is_call => self.json_aggregate(start, word)?,
            "json_array" if self.sees_subquery() => {
                (ExprKind::Loose(word), vec![self.subquery(start + 1, Sublink::Array, Vec::new())?])
            }
            _ if is_call && has_own_syntax(&word) => (ExprKind::Loose(word), self.loose_arguments()?),
            _ if is_reserved(&word) || (is_function_only(&word) && !is_call) => return unexpected(),
            _ => {
                self.parser.prev_token();
                return Ok(None);
            }
        };
        self.node(start, kind, args).map(Some)
    }

    fn typed_literal(&mut self) -> Read<Expr> {
        let start = self.at();
        let target = self.type_name()?;
        let value = self.value()?;
        if target.name.is_built_in("interval") {
            while self.eat_any(&["year", "month", "day", "hour", "minute", "second", "to"]) {}
            self.skip_parentheses();
        }
        self.node(start, ExprKind::Cast(target), vec![value])
    }

    fn arguments(&mut self) -> Read<Vec<Expr>> {
        self.parenthesized(|reader| if *reader.peek(0) == Token::RParen { Ok(Vec::new()) } else { reader.exprs() })
    }

    fn plain_call(&self, start: usize, name: &str) -> ExprKind {
        let name = Name { schema: Some("pg_catalog".into()), name: name.into() };
        let span = self.since(start);
        ExprKind::Call(Box::new(Call { name, span, distinct: false, order: Vec::new(), filter: None, over: None }))
    }

    /// A call with keywords between its arguments.
    fn standard_call(&mut self, start: usize, word: &str) -> Read<(ExprKind, Vec<Expr>)> {
        let name = match (word, self.word(1)) {
            ("trim", "leading") => "ltrim",
            ("trim", "trailing") => "rtrim",
            ("trim", _) => "btrim",
            _ => word,
        };
        let args = match word {
            "extract" => self.delegate(|parser| parser.parse_extract_expr())?.1,
            "trim" => self.delegate(|parser| parser.parse_trim_expr())?.1,
            // sqlparser knows only some of the orders that the others' keywords may come in.
            _ => self.parenthesized(|reader| {
                let mut args = vec![reader.expr_above(BindingPower::Pattern as u8)?];
                while reader.eat_any(&["in", "placing", "from", "for", "similar", "escape"])
                    || reader.take(Token::Comma)
                {
                    args.push(reader.expr()?);
                }
                Ok(args)
            })?,
        };
        Ok((self.plain_call(start, name), args))
    }

    fn json_aggregate(&mut self, start: usize, name: String) -> Read<(ExprKind, Vec<Expr>)> {
        let inside = self.loose_arguments()?;
        let inside = self.node(start + 1, ExprKind::Loose(name.clone()), inside)?;
        let condition = |reader: &mut Self| reader.expect("where").and_then(|()| reader.expr());
        let filter = self.after("filter", |reader| reader.parenthesized(condition))?;
        let over = self.over()?;
        let (name, span) = (Name { schema: None, name }, self.since(start));
        let call = Call { name, span, distinct: false, order: Vec::new(), filter, over };
        Ok((ExprKind::Call(Box::new(call)), vec![inside]))
    }

    /// Reads the arguments of an XML or JSON function that has its own syntax. Every word that could be a column is
    /// read as one, which at worst finds too many columns.
    fn loose_arguments(&mut self) -> Read<Vec<Expr>> {
        self.parenthesized(|reader| {
            let mut args = Vec::new();
            while *reader.peek(0) != Token::RParen {
                if reader.word(0) == "columns" && *reader.peek(1) == Token::LParen {
                    reader.skip(1);
                    args.extend(reader.nested(1, Self::loose_arguments)?);
                    continue;
                }
                let is_filler =
                    reader.eat_any(&LOOSE_FILLERS) || reader.take(Token::Comma) || reader.take(Token::Colon);
                if !is_filler {
                    args.push(reader.expr()?);
                }
            }
            Ok(args)
        })
    }

    fn column_or_call(&mut self) -> Read<Expr> {
        let start = self.at();
        let mut parts = vec![self.label()?];
        while self.take(Token::Period) {
            if self.eat("*") {
                return self.node(start, ExprKind::Star(parts, self.since(start)), Vec::new());
            }
            parts.push(self.label()?);
        }
        if *self.peek(0) != Token::LParen {
            return self.node(start, ExprKind::Column(parts, self.since(start)), Vec::new());
        }
        let name = parts.pop().unwrap_or_default();
        self.call(start, Name { schema: parts.pop(), name })
    }

    fn call(&mut self, start: usize, name: Name) -> Read<Expr> {
        let (function, mut inside) = self.delegate(|parser| parser.parse_function(ast::ObjectName(Vec::new())))?;
        let ast::Expr::Function(ast::Function { args: FunctionArguments::List(list), filter, .. }) = function else {
            return unexpected();
        };
        let is_star = |arg: &&FunctionArg| matches!(arg, FunctionArg::Unnamed(FunctionArgExpr::Wildcard));
        let mut clauses = inside.split_off(list.args.iter().filter(|arg| !is_star(arg)).count().min(inside.len()));
        let over = self.over()?;
        let filter = filter.and_then(|_| clauses.pop());
        let distinct = list.duplicate_treatment == Some(DuplicateTreatment::Distinct);
        let call = Call { name, span: Span::new(start, self.at()), distinct, order: clauses, filter, over };
        self.node(start, ExprKind::Call(Box::new(call)), inside)
    }
}

fn has_own_syntax(word: &str) -> bool {
    let is_xml = word.strip_prefix("xml").is_some_and(|rest| {
        matches!(
            rest,
            "element"
                | "attributes"
                | "forest"
                | "exists"
                | "parse"
                | "pi"
                | "root"
                | "serialize"
                | "table"
                | "namespaces"
        )
    });
    let is_json = word
        .strip_prefix("json_")
        .is_some_and(|rest| matches!(rest, "object" | "array" | "query" | "value" | "exists" | "serialize" | "table"));
    is_xml || is_json || matches!(word, "json" | "normalize" | "treat")
}
