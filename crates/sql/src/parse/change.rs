//! `INSERT`, `UPDATE`, `DELETE` and `MERGE`.

use sqlparser::tokenizer::Token;

use super::reader::{Read, TreeReader, unexpected};
use super::tree::*;

impl TreeReader<'_, '_> {
    pub fn change(&mut self) -> Read<Change> {
        let mut clauses = Clauses::default();
        let (target, action) = if self.eat("insert into") {
            (self.target(false)?, self.insert(&mut clauses)?)
        } else if self.eat("update") {
            (self.target(true)?, self.update(&mut clauses)?)
        } else if self.eat("delete from") {
            let target = self.target(true)?;
            let using = self.after("using", Self::tables)?.unwrap_or_default();
            (target, Action::Delete { using, filter: self.filter_or_cursor(&mut clauses)? })
        } else {
            self.expect("merge into")?;
            (self.target(true)?, self.merge(&mut clauses)?)
        };
        clauses.returning = self.at();
        let returning = self.after("returning", |reader| {
            if reader.eat("with") {
                reader.skip_parentheses();
            }
            reader.list(Self::item)
        })?;
        Ok(Change { target, action, returning: returning.unwrap_or_default(), clauses })
    }

    fn target(&mut self, takes_bare_alias: bool) -> Read<Table> {
        let mut table = self.bare_table()?;
        let start = self.at();
        if self.eat("as") || (takes_bare_alias && self.sees_name() && self.word(0) != "set") {
            let name = Some(self.label()?);
            table.alias = Some(Alias { span: self.since(start), name, columns: Vec::new() });
        }
        table.span.end = self.at();
        Ok(table)
    }

    fn insert(&mut self, clauses: &mut Clauses) -> Read<Action> {
        let (columns, start) = (self.inserted_columns(clauses)?, self.at());
        let source = if self.eat("default values") { None } else { Some(self.query()?) };
        clauses.source = self.since(start);
        let conflict = self.after("on conflict", Self::upsert)?;
        clauses.has_conflict_clause = conflict.is_some();
        Ok(Action::Insert { columns, source, upsert: conflict.flatten() })
    }

    fn inserted_columns(&mut self, clauses: &mut Clauses) -> Read<Vec<String>> {
        let column = |reader: &mut Self| {
            let (start, (name, subscripts)) = (reader.at(), reader.assigned_column()?);
            // Here the tree has no place for a subscript, so it must hold nothing that routing depends on.
            let matters = |expr: &Expr| matches!(expr.kind, ExprKind::Subquery(..) | ExprKind::Call(_));
            if subscripts.iter().any(|subscript| subscript.any(&matters)) {
                return unexpected();
            }
            clauses.partial_columns.extend((reader.at() > start + 1).then(|| name.clone()));
            Ok(name)
        };
        let is_listed = *self.peek(0) == Token::LParen && !self.sees_subquery();
        let columns = if is_listed { self.parenthesized(|reader| reader.list(column))? } else { Vec::new() };
        self.eat("overriding system value");
        clauses.ignores_given_identity |= self.eat("overriding user value");
        Ok(columns)
    }

    /// Reads `ON CONFLICT`. The conflict target is skipped: it names an index, and Postgres allows no subquery in it.
    fn upsert(&mut self) -> Read<Option<Upsert>> {
        self.after("on constraint", Self::label)?;
        self.skip_parentheses();
        self.after("where", Self::expr)?;
        if self.eat("do nothing") {
            return Ok(None);
        }
        self.expect("do update")?;
        Ok(Some(Upsert { set: self.assignments()?, filter: self.after("where", Self::expr)? }))
    }

    fn update(&mut self, clauses: &mut Clauses) -> Read<Action> {
        let set = self.assignments()?;
        let from = self.after("from", Self::tables)?.unwrap_or_default();
        Ok(Action::Update { set, from, filter: self.filter_or_cursor(clauses)? })
    }

    fn filter_or_cursor(&mut self, clauses: &mut Clauses) -> Read<Option<Expr>> {
        clauses.cursor = self.after("where current of", Self::label)?;
        if clauses.cursor.is_some() { Ok(None) } else { self.after("where", Self::expr) }
    }

    fn assignments(&mut self) -> Read<Vec<Assignment>> {
        self.expect("set")?;
        Ok(self.list(Self::assignment)?.into_iter().flatten().collect())
    }

    fn assignment(&mut self) -> Read<Vec<Assignment>> {
        let is_list = *self.peek(0) == Token::LParen;
        let targets = match is_list {
            true => self.parenthesized(|reader| reader.list(Self::assigned_column))?,
            false => vec![self.assigned_column()?],
        };
        self.require(Token::CustomBinaryOperator("=".into()))?;
        let value = self.expr()?;
        let has_star = value.args.iter().any(|field| matches!(field.kind, ExprKind::Star(..) | ExprKind::Field(None)));
        if is_list && matches!(value.kind, ExprKind::Row) && value.args.len() == targets.len() && !has_star {
            return targets
                .into_iter()
                .zip(value.args)
                .map(|(target, value)| self.assigned(vec![target], value))
                .collect();
        }
        Ok(vec![self.assigned(targets, value)?])
    }

    /// What a column becomes depends on its subscripts too, so those that are computed join the value in the tree.
    fn assigned(&self, targets: Vec<(String, Vec<Expr>)>, value: Expr) -> Read<Assignment> {
        let (columns, subscripts): (Vec<_>, Vec<_>) = targets.into_iter().unzip();
        let mut parts: Vec<Expr> =
            subscripts.into_iter().flatten().filter(|it| !matches!(it.kind, ExprKind::Value(_))).collect();
        if parts.is_empty() {
            return Ok(Assignment { columns, value });
        }
        let span = value.span;
        parts.push(value);
        Ok(Assignment { columns, value: Expr { span, ..self.node(span.start, ExprKind::Other, parts)? } })
    }

    /// A column's name, and the subscripts of the part of it that is given a value.
    fn assigned_column(&mut self) -> Read<(String, Vec<Expr>)> {
        let (name, mut subscripts) = (self.label()?, Vec::new());
        loop {
            if self.take(Token::Period) {
                self.label()?;
            } else if self.take(Token::LBracket) {
                while !self.take(Token::RBracket) {
                    if !self.take(Token::Colon) {
                        subscripts.push(self.expr()?);
                    }
                }
            } else {
                return Ok((name, subscripts));
            }
        }
    }

    fn merge(&mut self, clauses: &mut Clauses) -> Read<Action> {
        self.expect("using")?;
        let source = self.joins()?;
        self.expect("on")?;
        let on = self.expr()?;
        let mut arms = Vec::new();
        while self.eat("when") {
            arms.push(self.merge_arm(clauses)?);
        }
        Ok(Action::Merge { source, on, arms })
    }

    fn merge_arm(&mut self, clauses: &mut Clauses) -> Read<MergeArm> {
        let by_source = self.eat("not matched by source");
        let is_matched = self.eat("matched");
        self.eat_any(&["not matched by target", "not matched"]);
        let condition = self.after("and", Self::expr)?;
        self.expect("then")?;
        let action = if self.eat("update") {
            MergeAction::Update(self.assignments()?)
        } else if self.eat("delete") {
            MergeAction::Delete
        } else if self.eat("insert") {
            let columns = self.inserted_columns(clauses)?;
            let values = self.after("values", |reader| reader.parenthesized(Self::exprs))?.unwrap_or_default();
            self.eat("default values");
            MergeAction::Insert { columns, values }
        } else {
            self.expect("do nothing")?;
            MergeAction::Nothing
        };
        Ok(MergeArm { is_matched, by_source, condition, action })
    }
}
