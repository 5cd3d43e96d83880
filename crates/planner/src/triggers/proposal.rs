//! Turns a write into a query for the rows that it proposes, so that the router can run their `BEFORE` or `INSTEAD OF`
//! triggers, and into the statement that follows those.
//!
//! Values are cast to their columns' types without any length or domain. Postgres checks those when it reads the row.

use super::{Target, named_relations, of_change, resolve};
use crate::Context;
use shardwire_catalog::phrases::Phrases;
use shardwire_catalog::{Catalog, Generated, Relation, RelationKind, TableColumn, Timing, WriteCommand};
use shardwire_sql::lexer::Statement;
use shardwire_sql::parse::{self, Action, Assignment, Body, Change, Expr, ExprKind, Part, Query};
use shardwire_sql::quote;

/// A row's values as text.
pub type Fields = Vec<Option<String>>;

pub struct Proposal<'a> {
    pub target: Target<'a>,
    statement: Statement<'a>,
    catalog: &'a Catalog,
    /// The `WITH` clause, if there is one.
    with: &'a str,
    change: Box<Change>,
}

pub struct ProposedRow {
    pub old: Option<Fields>,
    pub new: Option<Fields>,
    /// The text by which a shard knows the old row of a table.
    pub identity: Option<String>,
}

impl<'a> Proposal<'a> {
    /// `None` if the router has no such trigger to run, or cannot take this statement apart.
    pub fn of(statement: &Statement<'a>, context: &Context<'a>) -> Option<Self> {
        let query = parse::parse(statement).ok().filter(|query| Part::Query(query).changes().count() == 1)?;
        let Query { body: Body::Change(change), body_span, .. } = query else { return None };
        let (named, catalog) = (resolve(&change.target.name, context)?, context.catalog);
        let target = of_change(&change, context).into_iter().next().filter(|it| it.table.oid == named.oid)?;
        let mut triggers = catalog.routed_triggers(named).into_iter();
        let is_needed =
            triggers.any(|it| it.is_for_each_row() && it.timing() != Timing::After && it.fires_on(target.command));
        let it = Self { target, statement: *statement, catalog, with: statement.slice(0..body_span.start), change };
        (is_needed && it.is_plain()).then_some(it)
    }

    /// Whether the triggers take the place of the write.
    pub fn is_instead(&self) -> bool {
        matches!(self.table().kind, RelationKind::View { .. })
    }

    fn table(&self) -> &'a Relation {
        self.target.table
    }

    fn is_plain(&self) -> bool {
        let (clauses, table) = (&self.change.clauses, self.table());
        // A query would meet other policies than the write does, could not tell which table of a family a row is in,
        // and could not tell a row that a join repeats from two equal ones.
        let finds_rows = |joins: bool| {
            self.is_instead()
                || !table.has_row_security && table.children.is_empty() && !(joins && table.primary_key.is_empty())
        };
        clauses.cursor.is_none()
            && !table.columns.is_empty()
            && !(self.is_instead() && self.returns_joined_columns())
            && match &self.change.action {
                Action::Insert { .. } => {
                    clauses.partial_columns.is_empty()
                        && !clauses.ignores_given_identity
                        && !(clauses.has_conflict_clause && self.is_instead())
                        && (table.children.is_empty() || !self.catalog.has_partitioning(table))
                }
                Action::Update { set, from, .. } => {
                    let is_part = |at: usize| matches!(self.statement.spelling(at), "[" | ".") && !is_in_value(set, at);
                    set.iter().all(|it| it.columns.len() == 1)
                        && !(self.change.target.span.end..self.rest_start()).any(is_part)
                        && finds_rows(!from.is_empty())
                }
                Action::Delete { using, .. } => finds_rows(!using.is_empty()),
                Action::Merge { .. } => false,
            }
    }

    /// Whether `RETURNING` may use the tables of `FROM` or `USING`.
    fn returns_joined_columns(&self) -> bool {
        let is_other = |expr: &Expr| match &expr.kind {
            ExprKind::Column(path, _) if path.len() == 1 => self.table().column_position(&path[0]).is_none(),
            ExprKind::Column(path, _) | ExprKind::Star(path, _) => {
                path.first().is_none_or(|it| quote::name(it) != self.alias())
            }
            _ => false,
        };
        self.statement.is_any(self.rest_start(), "from using")
            && self.change.returning.iter().any(|item| Part::Expr(&item.expr).exprs().any(is_other))
    }

    /// Where the `FROM`, `USING` or `WHERE` of an update or a delete starts.
    fn rest_start(&self) -> usize {
        let after_target = self.change.target.span.end;
        let Action::Update { set, .. } = &self.change.action else { return after_target };
        let ends_list = |at| self.statement.is_any(at, "from where") && !is_in_value(set, at);
        self.statement.find_outer(after_target..self.change.clauses.returning, ends_list)
    }

    fn alias(&self) -> String {
        let target = &self.change.target;
        quote::name(target.alias.as_ref().and_then(|alias| alias.name.as_ref()).unwrap_or(&target.name.name))
    }

    /// Without an alias, the statement may also name its target with the schema.
    fn alias_clause(&self) -> String {
        self.change.target.alias.as_ref().map(|_| format!("AS {}", self.alias())).unwrap_or_default()
    }

    fn values(&self) -> Option<&[Vec<Expr>]> {
        let Action::Insert { source: Some(source), .. } = &self.change.action else { return None };
        let Query { body: Body::Values(rows), with: None, order, limit, .. } = source else { return None };
        let expands = |expr: &Expr| matches!(expr.kind, ExprKind::Star(..) | ExprKind::Field(None));
        (order.is_empty() && !limit.is_set() && !rows.iter().flatten().any(expands)).then_some(&rows[..])
    }

    /// The query of an insert, if [`Self::query`] needs to be told its number of columns.
    pub fn source_to_describe(&self) -> Option<String> {
        let Action::Insert { columns, source: Some(_), .. } = &self.change.action else { return None };
        (columns.is_empty() && self.values().is_none())
            .then(|| format!("{} SELECT * FROM {} AS source", self.with, self.source()))
    }

    fn source(&self) -> String {
        format!("({})", self.statement.slice(self.change.clauses.source.range()))
    }

    /// The query whose rows [`Self::read`] takes. It locks the rows of a table that are to change.
    pub fn query(&self, source_width: usize) -> String {
        let Action::Insert { columns, source, .. } = &self.change.action else { return self.stored_rows() };
        let row = |given: &dyn Fn(usize) -> Option<String>| {
            let value = |(at, column): (usize, &TableColumn)| {
                let place =
                    if columns.is_empty() { Some(at) } else { columns.iter().position(|it| *it == column.name) };
                self.cast(place.and_then(given), column)
            };
            self.table().columns.iter().enumerate().map(value).collect::<Vec<_>>().join(", ")
        };
        let with = self.with;
        if let Some(rows) = self.values() {
            let rows: Vec<_> =
                rows.iter().map(|values| format!("({})", row(&|at| self.given(values.get(at)?)))).collect();
            return format!("{with} VALUES {}", rows.join(", "));
        } else if source.is_none() {
            return format!("{with} SELECT {}", row(&|_| None));
        }
        let names: Vec<_> = (0..source_width.max(columns.len())).map(|at| format!("\"#{at}\"")).collect();
        let list = if names.is_empty() { String::new() } else { format!("({})", names.join(", ")) };
        format!("{with} SELECT {} FROM {} AS source{list}", row(&|at| names.get(at).cloned()), self.source())
    }

    fn stored_rows(&self) -> String {
        let (alias, start, table) = (self.alias(), self.rest_start(), self.table());
        let mut items: Vec<_> = table.columns.iter().map(|it| format!("{alias}.{}", quote::name(&it.name))).collect();
        items.push(if self.is_instead() {
            "NULL".into()
        } else {
            format!("shardwire.portable_text(ROW({}))", items.join(", "))
        });
        items.extend(self.assignments().map(|(at, value)| self.cast(self.given(value), &table.columns[at])));
        let joins = self.statement.is_any(start, "from using");
        let rest = self.statement.slice(start + usize::from(joins)..self.change.clauses.returning);
        let lock = match self.target.command {
            _ if self.is_instead() => String::new(),
            WriteCommand::Update => format!("FOR NO KEY UPDATE OF {alias}"),
            _ => format!("FOR UPDATE OF {alias}"),
        };
        // Unlike the target of a write, a name without its schema here could be that of a `WITH` query.
        let (name, comma) = (format!("{} {}", table.sql(), self.alias_clause()), if joins { "," } else { "" });
        format!("{} SELECT {} FROM {name}{comma} {rest} {lock}", self.with, items.join(", "))
    }

    /// Each value that an update sets, with the position of its column.
    fn assignments(&self) -> impl Iterator<Item = (usize, &Expr)> {
        let set = if let Action::Update { set, .. } = &self.change.action { &set[..] } else { &[] };
        set.iter().filter_map(|it| Some((self.table().column_position(it.columns.first()?)?, &it.value)))
    }

    /// `None` for `DEFAULT`.
    fn given(&self, value: &Expr) -> Option<String> {
        (!matches!(value.kind, ExprKind::Default)).then(|| self.statement.slice(value.span.range()).into())
    }

    fn cast(&self, given: Option<String>, column: &TableColumn) -> String {
        let value = given.or_else(|| column.default.clone()).unwrap_or_else(|| "NULL".into());
        let base = self.catalog.type_by_oid(self.catalog.base_type(column.type_oid));
        let name = base.map(|of| format!("{}.{}", quote::name(&of.schema), quote::name(&of.name)));
        format!("CAST(({value}) AS {})", name.as_ref().unwrap_or(&column.type_name))
    }

    pub fn read(&self, mut values: Fields) -> ProposedRow {
        if self.target.command == WriteCommand::Insert {
            return ProposedRow { old: None, new: Some(values), identity: None };
        }
        let mut others = values.split_off(self.table().columns.len().min(values.len())).into_iter();
        let (identity, mut new) = (others.next().flatten(), values.clone());
        for ((at, _), value) in self.assignments().zip(others) {
            new.get_mut(at).into_iter().zip([value]).for_each(|(field, value)| *field = value);
        }
        let computed =
            new.iter_mut().zip(&self.table().columns).filter(|(_, it)| it.generated == Generated::Expression);
        computed.for_each(|(field, _)| *field = None);
        ProposedRow { old: Some(values), new: (self.target.command == WriteCommand::Update).then_some(new), identity }
    }

    /// The relations that the write itself still reads once the triggers have run. `may_skip` says that they may not
    /// fire for every row, whose new values the write then computes too.
    pub fn read_afterwards(&self, may_skip: bool, context: &Context<'a>) -> Vec<&'a Relation> {
        let first = match self.change.action {
            Action::Insert { .. } => self.change.clauses.source.end,
            Action::Update { .. } if may_skip => self.change.target.span.end,
            _ => self.change.clauses.returning,
        };
        let tokens = self.statement.tokens.get(first..).unwrap_or_default();
        named_relations(&Statement { tokens, ..self.statement }, context)
    }

    /// Whether the query may return a row of the table more than once, which the write would change only once.
    pub fn may_repeat_rows(&self) -> bool {
        self.statement.is_any(self.rest_start(), "from using") && !self.is_instead()
    }

    /// The insert with these rows in place of its own.
    pub fn insert(&self, rows: &[Fields]) -> String {
        let (columns, statement) = (&self.table().columns, &self.statement);
        let stored = || columns.iter().enumerate().filter(|(_, column)| column.generated != Generated::Expression);
        let list = |item: &dyn Fn(usize) -> String| stored().map(|(at, _)| item(at)).collect::<Vec<_>>().join(", ");
        let value =
            |row: &Fields, at: usize| row.get(at).and_then(Option::as_deref).map_or("NULL".into(), quote::literal);
        let source = match rows.iter().map(|row| format!("({})", list(&|at| value(row, at)))).collect::<Vec<_>>() {
            rows if rows.is_empty() => {
                format!("SELECT {} WHERE false", list(&|at| self.cast(Some("NULL".into()), &columns[at])))
            }
            rows => format!("VALUES {}", rows.join(", ")),
        };
        format!(
            "{} {} ({}) OVERRIDING SYSTEM VALUE {source} {}",
            statement.slice(0..self.change.target.name_span.end),
            self.alias_clause(),
            list(&|at| quote::name(&columns[at].name)),
            statement.slice(self.change.clauses.source.end..statement.tokens.len())
        )
    }

    /// The query for the `RETURNING` list of a write to a view, given the rows that its triggers returned.
    pub fn returning(&self, rows: &[String]) -> Option<String> {
        let items = self.statement.slice(self.change.returning.first()?.expr.span.start..self.statement.tokens.len());
        let rows = rows.iter().map(|row| quote::literal(row)).collect::<Vec<_>>().join(", ");
        let (with, view, alias) = (self.with, self.table().sql(), self.alias());
        Some(format!("{with} SELECT {items} FROM pg_catalog.unnest(ARRAY[{rows}]::{view}[]) AS {alias}"))
    }

    /// The command tag without its count.
    pub fn verb(&self) -> &'static str {
        if self.target.command == WriteCommand::Insert { "INSERT 0" } else { self.target.command.name() }
    }
}

fn is_in_value(set: &[Assignment], at: usize) -> bool {
    set.get(set.partition_point(|it| it.value.span.end <= at)).is_some_and(|it| it.value.span.start <= at)
}
