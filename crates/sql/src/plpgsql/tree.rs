//! The syntax tree of a PL/pgSQL body. Expressions and SQL statements stay text, as they do in Postgres.

/// A variable, or a field of one, as it is written: `total`, `$1`, `new.id` or `label.total`.
pub type Path = Vec<String>;

#[derive(Debug)]
pub struct Program {
    /// Set by `#variable_conflict`.
    pub conflict: Option<VariableConflict>,
    pub block: Block,
}

/// What a name means when it is both a variable and a column.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum VariableConflict {
    #[default]
    Error,
    UseColumn,
    UseVariable,
}

#[derive(Debug)]
pub struct Block {
    pub label: Option<String>,
    pub declarations: Vec<Declaration>,
    pub steps: Vec<Step>,
    pub handlers: Vec<Handler>,
}

#[derive(Debug)]
pub struct Declaration {
    pub line: usize,
    pub name: String,
    pub kind: Declared,
}

#[derive(Debug)]
pub enum Declared {
    Variable { of: TypeName, collation: Option<String>, is_constant: bool, is_not_null: bool, default: Option<String> },
    Alias(Path),
    Cursor(Cursor),
}

#[derive(Clone, Debug)]
pub struct Cursor {
    pub scroll: Option<bool>,
    pub parameters: Vec<(String, TypeName)>,
    pub query: String,
}

#[derive(Clone, Debug)]
pub enum TypeName {
    /// The SQL for a type. `table%ROWTYPE` is the table's name.
    Sql(String),
    /// `variable%TYPE` or `table.column%TYPE`.
    Like { path: Path, is_array: bool },
}

#[derive(Debug)]
pub struct Handler {
    pub conditions: Vec<Condition>,
    pub steps: Vec<Step>,
}

#[derive(Debug)]
pub enum Condition {
    /// Such as `unique_violation` or `others`.
    Named(String),
    SqlState(String),
}

#[derive(Debug)]
pub struct Step {
    pub line: usize,
    pub kind: StepKind,
}

#[derive(Debug)]
pub enum StepKind {
    Block(Block),
    /// `selectors` are those from the first subscript on.
    Assign {
        target: Path,
        selectors: Vec<Selector>,
        value: String,
    },
    If {
        arms: Vec<Arm>,
        otherwise: Vec<Step>,
    },
    /// With a `subject`, each arm's condition is a list of values.
    Case {
        subject: Option<String>,
        arms: Vec<Arm>,
        otherwise: Option<Vec<Step>>,
    },
    Loop {
        label: Option<String>,
        kind: Loop,
        steps: Vec<Step>,
    },
    /// `EXIT` or `CONTINUE`.
    Exit {
        continues: bool,
        label: Option<String>,
        condition: Option<String>,
    },
    Return(Option<String>),
    ReturnNext(Option<String>),
    ReturnQuery(Command),
    Raise(Raise),
    Assert {
        condition: String,
        message: Option<String>,
    },
    /// `targets` are those of `INTO`, which is cut out of the command.
    Run {
        command: Command,
        targets: Vec<Path>,
        is_strict: bool,
    },
    /// With `SELECT` in place of the keyword.
    Perform(String),
    /// `CALL` or `DO`.
    Call(String),
    Diagnostics {
        is_stacked: bool,
        items: Vec<(Path, String)>,
    },
    /// Without a command, the cursor is one that was declared with its query.
    Open {
        cursor: Path,
        scroll: Option<bool>,
        command: Option<Command>,
        arguments: Vec<CursorArgument>,
    },
    /// `direction` is keywords, and `count` the expression that follows them. `MOVE` has no targets.
    Fetch {
        cursor: Path,
        direction: String,
        count: Option<String>,
        targets: Vec<Path>,
    },
    Close(Path),
    EndTransaction {
        commits: bool,
        chains: bool,
    },
    Null,
}

#[derive(Debug)]
pub enum Selector {
    Field(String),
    Index(String),
    Slice(Option<String>, Option<String>),
}

#[derive(Debug)]
pub struct Arm {
    pub condition: String,
    pub steps: Vec<Step>,
}

#[derive(Debug)]
pub enum Loop {
    Forever,
    While(String),
    Range { name: String, is_reverse: bool, first: String, last: String, step: Option<String> },
    Rows { targets: Vec<Path>, command: Command },
    Cursor { name: String, cursor: Path, arguments: Vec<CursorArgument> },
    Array { targets: Vec<Path>, slice: usize, array: String },
}

#[derive(Debug)]
pub enum Command {
    Static(String),
    /// `EXECUTE text USING values`.
    Dynamic {
        text: String,
        using: Vec<String>,
    },
}

#[derive(Debug)]
pub struct CursorArgument {
    pub name: Option<String>,
    pub value: String,
}

/// With nothing in it, it raises the error that is being handled again.
#[derive(Debug, Default)]
pub struct Raise {
    pub level: Option<String>,
    pub condition: Option<Condition>,
    pub format: Option<String>,
    pub arguments: Vec<String>,
    /// Each option of `USING`, in lower case, and its expression.
    pub options: Vec<(String, String)>,
}

impl VariableConflict {
    pub fn named(word: &str) -> Option<Self> {
        match word {
            "error" => Some(Self::Error),
            "use_column" => Some(Self::UseColumn),
            "use_variable" => Some(Self::UseVariable),
            _ => None,
        }
    }
}

impl Block {
    /// Every step in the block and its handlers, at any depth, in the order of the text.
    pub fn all_steps(&self) -> impl Iterator<Item = &Step> {
        let mut pending: Vec<&Step> = self.own_steps().rev().collect();
        std::iter::from_fn(move || {
            let step = pending.pop()?;
            match &step.kind {
                StepKind::Block(block) => pending.extend(block.own_steps().rev()),
                StepKind::If { arms, otherwise } => pending.extend(steps_of(arms).chain(otherwise).rev()),
                StepKind::Case { arms, otherwise, .. } => {
                    pending.extend(steps_of(arms).chain(otherwise.iter().flatten()).rev());
                }
                StepKind::Loop { steps, .. } => pending.extend(steps.iter().rev()),
                _ => {}
            }
            Some(step)
        })
    }

    /// This block and those inside it.
    pub fn all_blocks(&self) -> impl Iterator<Item = &Self> {
        let inner =
            self.all_steps().filter_map(|step| if let StepKind::Block(it) = &step.kind { Some(it) } else { None });
        std::iter::once(self).chain(inner)
    }

    fn own_steps(&self) -> impl DoubleEndedIterator<Item = &Step> {
        self.steps.iter().chain(self.handlers.iter().flat_map(|handler| &handler.steps))
    }
}

fn steps_of(arms: &[Arm]) -> impl DoubleEndedIterator<Item = &Step> {
    arms.iter().flat_map(|arm| &arm.steps)
}

impl StepKind {
    /// What Postgres calls the step in the context of an error.
    pub fn title(&self) -> &'static str {
        match self {
            Self::Block(_) => "statement block",
            Self::Assign { .. } => "assignment",
            Self::If { .. } => "IF",
            Self::Case { .. } => "CASE",
            Self::Loop { kind, .. } => match kind {
                Loop::Forever => "LOOP",
                Loop::While(_) => "WHILE",
                Loop::Range { .. } => "FOR with integer loop variable",
                Loop::Rows { command: Command::Static(_), .. } => "FOR over SELECT rows",
                Loop::Rows { .. } => "FOR over EXECUTE statement",
                Loop::Cursor { .. } => "FOR over cursor",
                Loop::Array { .. } => "FOREACH over array",
            },
            Self::Exit { continues: true, .. } => "CONTINUE",
            Self::Exit { .. } => "EXIT",
            Self::Return(_) => "RETURN",
            Self::ReturnNext(_) => "RETURN NEXT",
            Self::ReturnQuery(_) => "RETURN QUERY",
            Self::Raise(_) => "RAISE",
            Self::Assert { .. } => "ASSERT",
            Self::Run { command: Command::Static(_), .. } => "SQL statement",
            Self::Run { .. } => "EXECUTE",
            Self::Perform(_) => "PERFORM",
            Self::Call(sql) if sql.starts_with(['d', 'D']) => "DO",
            Self::Call(_) => "CALL",
            Self::Diagnostics { is_stacked: true, .. } => "GET STACKED DIAGNOSTICS",
            Self::Diagnostics { .. } => "GET DIAGNOSTICS",
            Self::Open { .. } => "OPEN",
            Self::Fetch { targets, .. } if targets.is_empty() => "MOVE",
            Self::Fetch { .. } => "FETCH",
            Self::Close(_) => "CLOSE",
            Self::EndTransaction { commits: true, .. } => "COMMIT",
            Self::EndTransaction { .. } => "ROLLBACK",
            Self::Null => "NULL",
        }
    }
}
