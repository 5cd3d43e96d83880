//! Puts parameters in place of the variables that a routine's statement names.
//!
//! A name that may also be a column is left in the statement for Postgres to describe, and its error tells which it is.

use foldhash::{HashMap, HashSet};
use futures_util::future::BoxFuture;

use super::bound_sql::type_sql;
use super::cache::Cache;
use super::machine::Machine;
use super::value::Value;
use super::variables::Variables;
use super::{Arguments, BoundSql, postgres_error};
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_catalog::Catalog;
use shardwire_planner::{Edits, item_name};
use shardwire_sql::lexer::{OwnedStatement, Statement};
use shardwire_sql::parse::{self, Action, Body, Expr, ExprKind, From, Part, Query, Span};
use shardwire_sql::plpgsql::VariableConflict;
use shardwire_sql::quote;

/// A name that a variable answers to.
struct Reference {
    span: Span,
    path: Vec<String>,
    usage: Usage,
    may_be_column: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Usage {
    Value,
    /// `record.*` in a row or a list of values.
    Fields,
    /// The same in a select list, where the fields keep their names.
    NamedFields,
}

/// The part of a statement that may name variables.
struct Reading<'a> {
    /// The text before it, such as `EXPLAIN`, and after it.
    around: [&'a str; 2],
    statement: Statement<'a>,
    tree: Query,
    references: Vec<Reference>,
}

impl Machine<'_> {
    /// The future is boxed because its callers recurse, and each level of theirs would hold room for it on the stack.
    pub fn substitute<'a>(&'a mut self, sql: &'a str, variables: &'a Variables) -> BoxFuture<'a, Result<BoundSql>> {
        Box::pin(self.replace_variables(sql, variables))
    }

    async fn replace_variables(&mut self, sql: &str, variables: &Variables) -> Result<BoundSql> {
        let (text, catalog) = (OwnedStatement::new(sql)?, self.catalog());
        let whole = text.statement();
        let is_variable = |at| {
            let name = whole.name(at).map(String::from).or_else(|| Some(format!("${}", whole.parameter(at)?)));
            let is_table = |name: &String| variables.transition_tables.iter().any(|table| table.name == *name);
            name.is_some_and(|name| is_table(&name) || variables.find(&[name]).is_some())
        };
        let range = query_in(&whole).filter(|range| range.range().any(is_variable));
        let Some(Span { start, end }) = range else { return Ok(BoundSql::new(sql, &[], Vec::new())) };
        let is_call = whole.is_word(start.wrapping_sub(1), "call");
        let inner =
            OwnedStatement::new(&format!("{}{}", if is_call { "SELECT " } else { "" }, whole.slice(start..end)))?;
        let statement = inner.statement();
        let Ok(tree) = parse::parse(&statement) else {
            let message =
                format!("the router cannot find the variables in \"{}\"", sql.chars().take(80).collect::<String>());
            return Err(Error::refused(message, "Write the statement more simply, or run it with EXECUTE .. USING."));
        };
        let references = references(&statement, &tree, variables, &catalog, &self.txn().settings().search_path);
        let around = [whole.slice(0..start), whole.slice(end..whole.tokens.len())];
        let reading = Reading { around, statement, tree, references };
        let columns = self.columns_among(&reading, variables).await?;
        if let Some(at) = columns.first().filter(|_| variables.conflict == VariableConflict::Error) {
            let message = format!("column reference \"{}\" is ambiguous", reading.references[*at].path.join("."));
            let detail = "It could refer to either a PL/pgSQL variable or a table column.";
            return Err(postgres_error("42702", message).with_detail(detail));
        }
        reading.print(&columns, variables, &catalog).map(|(query, _)| query)
    }

    /// The positions of the references that are columns.
    async fn columns_among(&mut self, reading: &Reading<'_>, variables: &Variables) -> Result<Vec<usize>> {
        let mut left: Vec<_> =
            (0..reading.references.len()).filter(|&at| reading.references[at].may_be_column).collect();
        if left.is_empty() || variables.conflict == VariableConflict::UseVariable {
            return Ok(Vec::new());
        }
        let (catalog, key) = (self.catalog(), Cache::key((reading.statement.text, &left), self.txn()));
        if let Some(known) = self.cache().columns.get(key) {
            return Ok(known);
        }
        while !left.is_empty() {
            let (query, offsets) = reading.print(&left, variables, &catalog)?;
            self.txn().begin_subtransaction();
            let described = self.describe(&query.sql, &query.arguments.types).await;
            let Err(error) = self.end_subtransaction(described).await? else { break };
            let is_unknown = matches!(&*error.code(), sqlstate::UNDEFINED_COLUMN | sqlstate::UNDEFINED_TABLE);
            let position = error.field(b'P').and_then(|position| position.parse::<usize>().ok()?.checked_sub(1));
            match offsets.iter().position(|&offset| is_unknown && Some(offset) == position) {
                Some(at) => drop(left.remove(at)),
                // The statement has another mistake, which running it will report.
                None if variables.conflict == VariableConflict::Error => return Ok(Vec::new()),
                None => return Ok(left),
            }
        }
        Ok(self.cache().columns.keep(key, left))
    }
}

impl Reading<'_> {
    /// Replaces all references but the `kept` ones, and also returns at which character each of those stands.
    fn print(&self, kept: &[usize], variables: &Variables, catalog: &Catalog) -> Result<(BoundSql, Vec<usize>)> {
        let (mut edits, mut arguments) = (Edits::default(), Arguments::default());
        // One variable is one parameter, or `GROUP BY` would not find its expressions in the select list.
        let mut printed = HashMap::<(usize, &[String]), String>::default();
        for (at, Reference { span, path, usage, .. }) in self.references.iter().enumerate() {
            let variable = variables.require(path)?;
            let sql = match (printed.get(&variable), usage) {
                _ if kept.contains(&at) => format!("{KEPT}{}", self.statement.slice(span.range())),
                (Some(sql), Usage::Value) => sql.clone(),
                (None, Usage::Value) => {
                    let sql = arguments.value(&variables.get(path)?, catalog)?;
                    printed.entry(variable).or_insert(sql).clone()
                }
                _ => fields(&variables.get(path)?, *usage, &mut arguments, catalog)?,
            };
            edits.replace(*span, sql);
        }
        self.name_items(kept, &mut edits);
        self.replace_tables(variables, &mut edits, &mut arguments, catalog)?;
        let sql = edits.apply(&self.statement);
        let sql =
            if self.around[0].eq_ignore_ascii_case("call") { sql.strip_prefix("SELECT").unwrap_or(&sql) } else { &sql };
        let marked = format!("{} {sql} {}", self.around[0], self.around[1]);
        let ends = marked.trim().split(KEPT).scan(0, |offset, piece| {
            *offset += piece.chars().count();
            Some(*offset)
        });
        let offsets = ends.take(kept.len()).collect();
        Ok((BoundSql { sql: marked.trim().replace(KEPT, ""), arguments }, offsets))
    }

    /// An output column that is a variable keeps the variable's name.
    fn name_items(&self, kept: &[usize], edits: &mut Edits) {
        let replaced =
            || self.references.iter().enumerate().filter(|(at, it)| !kept.contains(at) && it.usage == Usage::Value);
        let items = Part::Query(&self.tree).queries().flat_map(Query::items).filter(|item| item.alias.is_none());
        for item in items.filter(|_| !self.around[0].eq_ignore_ascii_case("call")) {
            let is_own = |name: &&str| {
                replaced()
                    .any(|(_, it)| item.expr.span.contains(it.span) && it.path.last().is_some_and(|last| last == name))
            };
            if let Some(name) = item_name(item).filter(is_own) {
                edits.insert(item.expr.span.end, format!("AS {}", quote::name(name)));
            }
        }
    }

    /// Replaces a trigger's transition tables, and the cursor of a `WHERE CURRENT OF`.
    fn replace_tables(
        &self,
        variables: &Variables,
        edits: &mut Edits,
        arguments: &mut Arguments,
        catalog: &Catalog,
    ) -> Result<()> {
        let root = Part::Query(&self.tree);
        let is_cte =
            |name: &str| root.queries().flat_map(|it| &it.with).flat_map(|it| &it.ctes).any(|cte| cte.name == name);
        for table in root.tables().filter(|table| table.name.schema.is_none()) {
            let found = variables.transition_tables.iter().find(|it| it.name == table.name.name && !is_cte(&it.name));
            let Some(found) = found else { continue };
            let rows = arguments.array(found.rows.iter().map(|row| Some(row.as_str())));
            let alias = if table.alias.is_none() { format!("AS {}", quote::name(&found.name)) } else { String::new() };
            let row_type = type_sql(found.row_type, catalog)?;
            edits.replace(table.name_span, format!("(SELECT * FROM pg_catalog.unnest({rows}::{row_type}[])) {alias}"));
        }
        for clauses in root.changes().map(|change| &change.clauses) {
            let Some(Ok(cursor)) = clauses.cursor.as_ref().map(|name| variables.get(std::slice::from_ref(name))) else {
                continue;
            };
            let name = cursor.text.ok_or_else(|| postgres_error("22004", "cursor variable is null"))?;
            edits.replace(Span::new(clauses.returning - 1, clauses.returning), quote::name(&name));
        }
        Ok(())
    }
}

/// Marks a place in the printed text. No SQL can hold this character.
const KEPT: char = '\0';

fn fields(record: &Value, usage: Usage, arguments: &mut Arguments, catalog: &Catalog) -> Result<String> {
    let Some(fields) = &record.data_type.fields else {
        return Ok(format!("({}).*", arguments.value(record, catalog)?));
    };
    let item = |(value, field): (Value, &super::Field)| {
        let sql = arguments.value(&value, catalog)?;
        Ok(if usage == Usage::NamedFields { format!("{sql} AS {}", quote::name(&field.name)) } else { sql })
    };
    record.fields().into_iter().zip(fields.iter()).map(item).collect::<Result<Vec<_>>>().map(|items| items.join(", "))
}

/// The tokens of the query in a statement. Postgres replaces no variables in other utility statements.
fn query_in(statement: &Statement) -> Option<Span> {
    use shardwire_catalog::phrases::Phrases;
    let end = statement.tokens.len();
    let is_query = |at| statement.is_any(at, "select with values table insert update delete merge");
    let start = if is_query(0) || statement.is_symbol(0, "(") {
        0
    } else if statement.is_word(0, "call") {
        1
    } else if statement.is_any(0, "explain declare") {
        statement.find_outer(1..end, |at| is_query(at) && !statement.is_word(at + 1, "hold"))
    } else if statement.is_word(0, "create") && (1..4).any(|at| statement.is_word(at, "table")) {
        statement.find_outer(1..end, |at| statement.is_word(at, "as")) + 1
    } else {
        return None;
    };
    let end = statement
        .find_outer(start..end, |at| start > 0 && statement.is_word(at, "with") && statement.is_any(at + 1, "data no"));
    (start < end).then_some(Span::new(start, end))
}

/// In the order of the text.
fn references(
    statement: &Statement,
    tree: &Query,
    variables: &Variables,
    catalog: &Catalog,
    path: &[String],
) -> Vec<Reference> {
    let root = Part::Query(tree);
    let (mut usages, mut output_names) = (HashMap::<Span, Usage>::default(), HashSet::<Span>::default());
    for query in root.queries() {
        usages.extend(query.items().iter().map(|item| (item.expr.span, Usage::NamedFields)));
        if let Body::Values(rows) = &query.body {
            usages.extend(rows.iter().flatten().map(|expr| (expr.span, Usage::Fields)));
        }
        // These clauses look for a bare name among the output columns first.
        let select = query.select().into_iter();
        let grouped = select.flat_map(|it| it.group.iter().flat_map(|group| group.exprs()).chain(it.distinct.exprs()));
        let is_output = |expr: &&Expr| match &expr.kind {
            ExprKind::Column(parts, _) => {
                query.items().iter().any(|item| item_name(item).is_some_and(|name| parts[..] == [name]))
            }
            _ => false,
        };
        output_names
            .extend(query.order.iter().map(|sort| &sort.expr).chain(grouped).filter(is_output).map(|expr| expr.span));
    }
    let rows = root.exprs().filter(|expr| matches!(expr.kind, ExprKind::Row));
    usages.extend(rows.flat_map(|row| &row.args).map(|expr| (expr.span, Usage::Fields)));
    let (names, mut found) = (ColumnNames::of(tree, catalog, path), Vec::<Reference>::new());
    for expr in root.exprs().filter(|expr| !output_names.contains(&expr.span)) {
        let Some((path, span, is_star)) = path_of(expr, statement) else { continue };
        let is_inner = found.last().is_some_and(|outer| outer.span.contains(span));
        let is_label = statement.is_word(span.start.wrapping_sub(1), "name");
        if !is_inner && !is_label && variables.find(&path).is_some_and(|(_, fields)| fields.len() <= 1) {
            let usage = usages.get(&expr.span).copied().filter(|_| is_star).unwrap_or(Usage::Value);
            found.push(Reference { span, usage, may_be_column: names.may_have(&path[0], span), path });
        }
    }
    found.sort_by_key(|reference| reference.span.start);
    found
}

/// The names in an expression such as `a.b`, `$1.b` or `a.*`, their tokens, and whether `*` follows.
fn path_of(expr: &Expr, statement: &Statement) -> Option<(Vec<String>, Span, bool)> {
    match (&expr.kind, &expr.args[..]) {
        (ExprKind::Column(parts, span), _) => Some((parts.clone(), *span, false)),
        (ExprKind::Star(parts, span), _) if !parts.is_empty() => Some((parts.clone(), *span, true)),
        (ExprKind::Value(at), _) => {
            Some((vec![format!("${}", statement.parameter(*at)?)], Span::new(*at, at + 1), false))
        }
        (ExprKind::Field(field), [inner])
            if (inner.span.start, inner.span.end + 2) == (expr.span.start, expr.span.end) =>
        {
            let (path, _, _) = path_of(inner, statement).filter(|(path, _, is_star)| path.len() == 1 && !is_star)?;
            Some(([path, Vec::from_iter(field.clone())].concat(), expr.span, field.is_none()))
        }
        _ => None,
    }
}

/// The names that may be those of a statement's tables and columns.
#[derive(Default)]
struct ColumnNames<'a> {
    anywhere: HashSet<&'a str>,
    /// Those of an `INSERT`'s target, and the source that cannot see them.
    inserted: Vec<(&'a str, Span)>,
    /// A table or a function has columns that are not known.
    is_open: bool,
}

impl<'a> ColumnNames<'a> {
    fn of(tree: &'a Query, catalog: &'a Catalog, path: &[String]) -> Self {
        let (root, mut names) = (Part::Query(tree), Self::default());
        let ctes = || root.queries().flat_map(|query| &query.with).flat_map(|with| &with.ctes);
        let aliased = |alias: &'a Option<parse::Alias>| {
            alias.iter().flat_map(|it| it.name.iter().chain(&it.columns)).map(String::as_str)
        };
        let of_table = |table: &'a parse::Table| {
            let relation = catalog.relation(table.name.schema.as_deref(), &table.name.name, path);
            let columns = relation.into_iter().flat_map(|it| &it.columns).map(|column| column.name.as_str());
            (relation.is_some(), columns.chain([table.name.name.as_str()]).chain(aliased(&table.alias)))
        };
        for source in root.sources() {
            match source {
                From::Table(table) => {
                    let (is_known, own) = of_table(table);
                    names.is_open |= !is_known && ctes().all(|cte| cte.name != table.name.name);
                    names.anywhere.extend(own);
                }
                From::Subquery { query, alias, .. } => {
                    names.anywhere.extend(
                        Part::Query(query).queries().flat_map(Query::items).filter_map(item_name).chain(aliased(alias)),
                    );
                }
                From::Functions { .. } => names.is_open = true,
                From::Join(join) => names.anywhere.extend(aliased(&join.alias)),
            }
        }
        for cte in ctes() {
            names.anywhere.extend(Part::Query(&cte.query).queries().flat_map(Query::items).filter_map(item_name));
            names.anywhere.extend(cte.columns.iter().map(String::as_str));
        }
        for change in root.changes() {
            let hidden =
                if matches!(change.action, Action::Insert { .. }) { change.clauses.source } else { Span::default() };
            names.inserted.extend(of_table(&change.target).1.chain(["excluded"]).map(|name| (name, hidden)));
        }
        names
    }

    fn may_have(&self, name: &str, at: Span) -> bool {
        let is_inserted = || self.inserted.iter().any(|(own, hidden)| *own == name && !hidden.contains(at));
        !name.starts_with('$') && (self.is_open || self.anywhere.contains(name) || is_inserted())
    }
}
