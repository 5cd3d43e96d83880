//! The statements of PL/pgSQL.

use super::{Arm, Command, CursorArgument, DEEPEST, Loop, Path, Raise, Read, Reader, Selector, Step, StepKind};
use crate::lexer::Kind;

impl Reader<'_> {
    /// Reads up to the keyword that ends a list of statements.
    pub fn steps(&mut self) -> Read<Vec<Step>> {
        self.depth += 1;
        if self.depth > DEEPEST {
            return self.unreadable();
        }
        let mut steps = Vec::new();
        while self.sees_assignment() || !self.sees("end else elsif elseif when exception") {
            let label = self.label()?;
            steps.push(Step { line: self.line(), kind: self.step(label)? });
            self.expect(";")?;
        }
        self.depth -= 1;
        Ok(steps)
    }

    fn sees_assignment(&self) -> bool {
        let mut at = self.at;
        while self.is_at(at + 1, ".") {
            at += 2;
        }
        self.is_at(at + 1, ":= = [")
    }

    fn step(&mut self, label: Option<String>) -> Read<StepKind> {
        if self.sees_assignment() {
            return self.assignment();
        }
        if self.sees("declare begin") {
            return self.block(label).map(StepKind::Block);
        }
        if self.sees("call do") {
            return self.sql(";").map(StepKind::Call);
        }
        let word = if self.code.kind(self.at) == Some(Kind::Word) { self.code.spelling(self.at) } else { "" };
        let word = word.to_ascii_lowercase();
        self.at += 1;
        Ok(match word.as_str() {
            "if" => {
                let mut arms = vec![self.arm()?];
                while self.eat("elsif elseif") {
                    arms.push(self.arm()?);
                }
                let otherwise = self.after("else", Self::steps)?.unwrap_or_default();
                self.end("if").map(|()| StepKind::If { arms, otherwise })?
            }
            "case" => {
                let (subject, mut arms) = (self.optional_sql("when"), Vec::new());
                while self.eat("when") {
                    arms.push(self.arm()?);
                }
                let otherwise = self.after("else", Self::steps)?;
                self.end("case").map(|()| StepKind::Case { subject, arms, otherwise })?
            }
            "loop" | "while" | "for" | "foreach" => {
                let (kind, steps) = (self.loop_head(&word)?, self.steps()?);
                self.end("loop").and_then(|()| self.end_label()).map(|()| StepKind::Loop { label, kind, steps })?
            }
            "exit" | "continue" => StepKind::Exit {
                continues: word == "continue",
                label: if self.sees("when ;") { None } else { Some(self.name()?) },
                condition: self.after("when", |reader| reader.sql(";"))?,
            },
            "return" if self.eat("next") => StepKind::ReturnNext(self.optional_sql(";")),
            "return" if self.eat("query") => StepKind::ReturnQuery(self.command(";")?),
            "return" => StepKind::Return(self.optional_sql(";")),
            "raise" => StepKind::Raise(self.raise()?),
            "assert" => StepKind::Assert { condition: self.sql(",")?, message: self.after(",", |it| it.sql(";"))? },
            "execute" => self.execute()?,
            "perform" => StepKind::Perform(format!("SELECT {}", self.optional_sql(";").unwrap_or_default())),
            "get" => self.diagnostics()?,
            "open" => {
                let (cursor, scroll, arguments) = (self.path()?, self.scroll()?, self.cursor_arguments()?);
                StepKind::Open { cursor, scroll, arguments, command: self.after("for", |it| it.command(";"))? }
            }
            "fetch" | "move" => self.fetch()?,
            "close" => StepKind::Close(self.path()?),
            "commit" | "rollback" => {
                let chains = self.eat("and") && !self.eat("no");
                self.eat("chain");
                StepKind::EndTransaction { commits: word == "commit", chains }
            }
            "null" => StepKind::Null,
            _ => {
                self.at -= 1;
                self.sql_statement()?
            }
        })
    }

    fn end(&mut self, word: &str) -> Read<()> {
        self.expect("end").and_then(|()| self.expect(word))
    }

    fn arm(&mut self) -> Read<Arm> {
        let condition = self.sql("then")?;
        self.expect("then")?;
        Ok(Arm { condition, steps: self.steps()? })
    }

    fn assignment(&mut self) -> Read<StepKind> {
        let (target, mut selectors) = (self.path()?, Vec::new());
        while !self.eat(":= =") {
            if self.eat(".") {
                selectors.push(Selector::Field(self.name()?));
                continue;
            }
            self.expect("[")?;
            selectors.push(match (self.optional_sql(": ]"), self.eat(":")) {
                (lower, true) => Selector::Slice(lower, self.optional_sql("]")),
                (Some(index), false) => Selector::Index(index),
                (None, false) => return self.unreadable(),
            });
            self.expect("]")?;
        }
        Ok(StepKind::Assign { target, selectors, value: self.sql(";")? })
    }

    /// Reads through the word `LOOP`.
    fn loop_head(&mut self, word: &str) -> Read<Loop> {
        let kind = match word {
            "loop" => return Ok(Loop::Forever),
            "while" => Loop::While(self.sql("loop")?),
            "for" => self.for_loop()?,
            _ => {
                let (targets, slice) = (self.list(Self::path)?, self.after("slice", |reader| reader.sql("in"))?);
                let Ok(slice) = slice.map_or(Ok(0), |digits| digits.parse()) else { return self.unreadable() };
                self.expect("in").and_then(|()| self.expect("array"))?;
                Loop::Array { targets, slice, array: self.sql("loop")? }
            }
        };
        self.expect("loop").map(|()| kind)
    }

    fn for_loop(&mut self) -> Read<Loop> {
        let targets = self.list(Self::path)?;
        let name = targets.concat().pop().unwrap_or_default();
        self.expect("in")?;
        if self.find("..") < self.find("loop") {
            let (is_reverse, first) = (self.eat("reverse"), self.sql("..")?);
            self.expect("..")?;
            let (last, step) = (self.sql("by loop")?, self.after("by", |reader| reader.sql("loop"))?);
            return Ok(Loop::Range { name, is_reverse, first, last, step });
        }
        if self.sees("execute select values table with explain") || !self.is_at(self.at + 1, "( . loop") {
            return Ok(Loop::Rows { targets, command: self.command("loop")? });
        }
        match self.sees("(") {
            true => Ok(Loop::Rows { targets, command: self.command("loop")? }),
            false => Ok(Loop::Cursor { name, cursor: self.path()?, arguments: self.cursor_arguments()? }),
        }
    }

    fn command(&mut self, end: &str) -> Read<Command> {
        if !self.eat("execute") {
            return self.sql(end).map(Command::Static);
        }
        let text = self.sql(&format!("using {end}"))?;
        let using = self.after("using", |reader| reader.list(|it| it.sql(&format!(", {end}"))))?;
        Ok(Command::Dynamic { text, using: using.unwrap_or_default() })
    }

    fn execute(&mut self) -> Read<StepKind> {
        let (text, mut using, mut targets, mut is_strict) = (self.sql("into using")?, Vec::new(), Vec::new(), false);
        while !self.sees(";") {
            if self.eat("into") {
                (is_strict, targets) = self.targets()?;
            } else {
                self.expect("using")?;
                using = self.list(|reader| reader.sql(", into"))?;
            }
        }
        Ok(StepKind::Run { command: Command::Dynamic { text, using }, targets, is_strict })
    }

    /// What follows `INTO`.
    fn targets(&mut self) -> Read<(bool, Vec<Path>)> {
        Ok((self.eat("strict"), self.list(Self::path)?))
    }

    fn sql_statement(&mut self) -> Read<StepKind> {
        let (start, end) = (self.at, self.find(";"));
        let is_into = |&at: &usize| self.is_at(at, "into") && !self.is_at(at.wrapping_sub(1), "insert merge");
        let Some(into) = (start..end).find(is_into).filter(|_| !self.sees("import")) else {
            return Ok(StepKind::Run {
                command: Command::Static(self.sql(";")?),
                targets: Vec::new(),
                is_strict: false,
            });
        };
        self.at = into + 1;
        let (is_strict, targets) = self.targets()?;
        let sql = format!("{} {}", self.code.slice(start..into), self.code.slice(self.at..end));
        self.at = end;
        Ok(StepKind::Run { command: Command::Static(sql.trim_end().to_owned()), targets, is_strict })
    }

    fn raise(&mut self) -> Read<Raise> {
        let mut raise = Raise::default();
        if self.sees("debug log info notice warning exception") {
            raise.level = Some(self.name()?);
        }
        if self.code.kind(self.at) == Some(Kind::String) {
            raise.format = Some(self.string()?);
            raise.arguments = self.after(",", |reader| reader.list(|it| it.sql(", using")))?.unwrap_or_default();
        } else if !self.sees("using ;") {
            raise.condition = Some(self.condition()?);
        }
        let option = |reader: &mut Self| Ok((reader.name()?, reader.expect("= :=").and_then(|()| reader.sql(","))?));
        raise.options = self.after("using", |reader| reader.list(option))?.unwrap_or_default();
        Ok(raise)
    }

    fn diagnostics(&mut self) -> Read<StepKind> {
        let is_stacked = !self.eat("current") && self.eat("stacked");
        self.expect("diagnostics")?;
        let item = |reader: &mut Self| Ok((reader.path()?, reader.expect("= :=").and_then(|()| reader.name())?));
        Ok(StepKind::Diagnostics { is_stacked, items: self.list(item)? })
    }

    fn cursor_arguments(&mut self) -> Read<Vec<CursorArgument>> {
        let argument = |reader: &mut Self| {
            let name = reader.is_at(reader.at + 1, ":= =>").then(|| reader.name()).transpose()?;
            reader.at += usize::from(name.is_some());
            Ok(CursorArgument { name, value: reader.sql(", )")? })
        };
        let arguments =
            self.after("(", |reader| reader.list(argument).and_then(|all| reader.expect(")").map(|()| all)));
        arguments.map(Option::unwrap_or_default)
    }

    fn fetch(&mut self) -> Read<StepKind> {
        let mut words = Vec::new();
        while self.sees("next prior first last absolute relative all forward backward") {
            words.push(self.name()?);
        }
        let has_preposition = self.find("from in") < self.find("into");
        let count = if has_preposition { self.optional_sql("from in") } else { None };
        self.eat("from in");
        let (cursor, targets) = (self.path()?, self.after("into", |reader| reader.list(Self::path))?);
        Ok(StepKind::Fetch { cursor, direction: words.join(" "), count, targets: targets.unwrap_or_default() })
    }
}
