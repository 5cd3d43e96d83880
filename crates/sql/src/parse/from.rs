//! The tables, subqueries, functions and joins of a `FROM` list.

use sqlparser::tokenizer::Token;

use super::QUERY_DEPTH;
use super::reader::{Read, TreeReader, unexpected};
use super::tree::*;

impl TreeReader<'_, '_> {
    pub fn tables(&mut self) -> Read<Vec<From>> {
        let tables = self.list(Self::joins)?;
        // Each name is looked up in every table, so a list is bounded as a chain of joins is.
        self.grown(tables.len())?;
        Ok(tables)
    }

    pub fn joins(&mut self) -> Read<From> {
        let read = |reader: &mut Self| {
            let mut from = reader.source()?;
            let mut joins = 0;
            while let Some((kind, condition)) = reader.join_keywords() {
                joins = reader.grown(joins + 1)?;
                from = From::Join(Box::new(reader.join(kind, from, condition)?));
            }
            Ok((from, joins))
        };
        Ok(self.nested(QUERY_DEPTH / 4, |reader| reader.measured(read))?.0)
    }

    /// The kind of the next join, and its condition if the keywords imply one.
    fn join_keywords(&mut self) -> Option<(JoinKind, Option<Condition>)> {
        if self.eat("cross join") {
            return Some((JoinKind::Inner, Some(Condition::None)));
        }
        let natural = self.eat("natural").then_some(Condition::Natural);
        let kinds = [
            (JoinKind::Inner, ["join", "inner join"]),
            (JoinKind::Left, ["left join", "left outer join"]),
            (JoinKind::Right, ["right join", "right outer join"]),
            (JoinKind::Full, ["full join", "full outer join"]),
        ];
        kinds.into_iter().find(|(_, spellings)| self.eat_any(spellings)).map(|(kind, _)| (kind, natural))
    }

    fn join(&mut self, kind: JoinKind, left: From, implied: Option<Condition>) -> Read<Join> {
        if let Some(condition) = implied {
            return Ok(Join { kind, left, right: self.source()?, condition, alias: None });
        }
        // In `a JOIN b JOIN c ON .. ON ..` the right side is itself a join.
        let right = self.joins()?;
        let condition = if self.eat("using") {
            Condition::Using { columns: self.names()?, alias: self.after("as", Self::label)? }
        } else {
            self.expect("on")?;
            Condition::On(self.expr()?)
        };
        Ok(Join { kind, left, right, condition, alias: None })
    }

    fn source(&mut self) -> Read<From> {
        let lateral = self.eat("lateral");
        let start = self.at();
        if self.sees_subquery() {
            let query = Box::new(self.parenthesized(Self::query)?);
            return Ok(From::Subquery { query, lateral, alias: self.alias()? });
        }
        if *self.peek(0) == Token::LParen {
            let From::Join(mut join) = self.parenthesized(Self::joins)? else { return unexpected() };
            join.alias = self.alias()?.or(join.alias);
            return Ok(From::Join(join));
        }
        let calls = if self.eat("rows from") {
            self.parenthesized(|reader| reader.list(Self::function_with_columns))?
        } else if self.sees_function() {
            vec![self.nested(1, Self::operand)?]
        } else {
            return self.table().map(From::Table);
        };
        self.eat("with ordinality");
        let alias = self.alias()?;
        Ok(From::Functions { calls, alias, span: self.since(start) })
    }

    fn sees_function(&self) -> bool {
        let mut ahead = 1;
        while *self.peek(ahead) == Token::Period {
            ahead += 2;
        }
        self.word(0) != "only" && (*self.peek(ahead) == Token::LParen || !self.sees_name())
    }

    fn function_with_columns(&mut self) -> Read<Expr> {
        let call = self.expr()?;
        if self.eat("as") {
            self.skip_parentheses();
        }
        Ok(call)
    }

    /// A table's name alone.
    pub fn bare_table(&mut self) -> Read<Table> {
        let start = self.at();
        let name = match self.eat("only") && *self.peek(0) == Token::LParen {
            true => self.parenthesized(Self::qualified_name)?,
            false => self.qualified_name()?,
        };
        self.take(Token::Mul);
        let span = self.since(start);
        Ok(Table { name_span: span, name, alias: None, sample: Vec::new(), span })
    }

    fn table(&mut self) -> Read<Table> {
        let mut table = self.bare_table()?;
        table.alias = self.alias()?;
        if self.eat("tablesample") {
            self.qualified_name()?;
            table.sample = self.parenthesized(Self::exprs)?;
            table.sample.extend(self.after("repeatable", Self::expr)?);
        }
        table.span.end = self.at();
        Ok(table)
    }

    fn alias(&mut self) -> Read<Option<Alias>> {
        let start = self.at();
        if !self.eat("as") && !self.sees_name() {
            return Ok(None);
        }
        // `f() AS (a int)` names only the columns.
        let name = if *self.peek(0) == Token::LParen { None } else { Some(self.label()?) };
        let columns = match self.peek(0) {
            Token::LParen => self.parenthesized(|reader| reader.list(Self::column_definition))?,
            _ => Vec::new(),
        };
        Ok(Some(Alias { span: self.since(start), name, columns }))
    }

    fn column_definition(&mut self) -> Read<String> {
        let name = self.label()?;
        if matches!(self.peek(0), Token::Word(_)) {
            self.type_name()?;
            self.after("collate", Self::qualified_name)?;
        }
        Ok(name)
    }
}
