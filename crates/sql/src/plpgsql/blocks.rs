//! Blocks, with their declarations and exception handlers.

use super::{
    Block, Condition, Cursor, Declaration, Declared, Handler, Program, Read, Reader, TypeName, VariableConflict,
};

impl Reader<'_> {
    pub fn program(mut self) -> Read<Program> {
        let mut conflict = None;
        while self.eat("#") {
            if let ("variable_conflict", value) = (self.name()?.as_str(), self.name()?) {
                conflict = VariableConflict::named(&value);
            }
        }
        let label = self.label()?;
        let block = self.block(label)?;
        self.eat(";");
        if self.at < self.code.tokens.len() { self.unreadable() } else { Ok(Program { conflict, block }) }
    }

    pub fn label(&mut self) -> Read<Option<String>> {
        self.after("<<", |reader| reader.name().and_then(|name| reader.expect(">>").map(|()| name)))
    }

    pub fn block(&mut self, label: Option<String>) -> Read<Block> {
        let mut declarations = Vec::new();
        if self.eat("declare") {
            while !self.sees("begin") {
                if !self.eat("declare") {
                    declarations.push(self.declaration()?);
                }
            }
        }
        self.expect("begin")?;
        let (steps, mut handlers) = (self.steps()?, Vec::new());
        if self.eat("exception") {
            while self.eat("when") {
                let mut conditions = vec![self.condition()?];
                while self.eat("or") {
                    conditions.push(self.condition()?);
                }
                self.expect("then")?;
                handlers.push(Handler { conditions, steps: self.steps()? });
            }
        }
        self.expect("end")?;
        self.end_label()?;
        Ok(Block { label, declarations, steps, handlers })
    }

    pub fn end_label(&mut self) -> Read<()> {
        if self.sees(";") { Ok(()) } else { self.name().map(drop) }
    }

    pub fn condition(&mut self) -> Read<Condition> {
        if self.eat("sqlstate") { self.string().map(Condition::SqlState) } else { self.name().map(Condition::Named) }
    }

    pub fn scroll(&mut self) -> Read<Option<bool>> {
        if self.sees("no") && self.is_at(self.at + 1, "scroll") {
            self.at += 2;
            return Ok(Some(false));
        }
        Ok(self.eat("scroll").then_some(true))
    }

    fn declaration(&mut self) -> Read<Declaration> {
        let (line, name, scroll) = (self.line(), self.name()?, self.scroll()?);
        let kind = if self.eat("alias") {
            self.expect("for")?;
            Declared::Alias(self.path()?)
        } else if self.eat("cursor") {
            let parameter = |reader: &mut Self| Ok((reader.name()?, reader.type_name(", )")?));
            let parameters = self.after("(", |reader| reader.list(parameter))?.unwrap_or_default();
            self.eat(")");
            self.expect("for is")?;
            Declared::Cursor(Cursor { scroll, parameters, query: self.sql(";")? })
        } else {
            let is_constant = self.eat("constant");
            let of = self.type_name("collate not = := default")?;
            let collation = self.after("collate", |reader| reader.sql("not = := default"))?;
            let is_not_null = self.eat("not") && self.eat("null");
            Declared::Variable {
                of,
                collation,
                is_constant,
                is_not_null,
                default: self.after("= := default", |it| it.sql(";"))?,
            }
        };
        self.expect(";")?;
        Ok(Declaration { line, name, kind })
    }

    fn type_name(&mut self, ends: &str) -> Read<TypeName> {
        let (percent, end) = (self.find("%"), self.find(ends));
        if percent >= end {
            return self.sql(ends).map(TypeName::Sql);
        }
        let is_array = end > percent + 2;
        let name = match self.is_at(percent + 1, "rowtype") {
            true => TypeName::Sql(self.sql("%")? + if is_array { "[]" } else { "" }),
            false => TypeName::Like { path: self.path()?, is_array },
        };
        self.at = end;
        Ok(name)
    }
}
