//! Finds the calls in a statement that need stepping through, and binds each to its routine.

use foldhash::HashMap;

use super::arguments;
use crate::routine::binding::{Argument, Binding, CallSignature, Overload};
use crate::routine::definition::Definition;
use crate::routine::machine::Machine;
use crate::routine::value::{DataType, Field};
use crate::routine::{Arguments, BoundSql, postgres_error};
use shardwire_base::error::{Error, Result};
use shardwire_base::{sqlstate, type_oid};
use shardwire_catalog::phrases::Phrases;
use shardwire_catalog::{Function, FunctionKind, Oid, Relation, Volatility};
use shardwire_planner::{Edits, item_name};
use shardwire_sql::lexer::{Kind, OwnedStatement, Statement};
use shardwire_sql::parse::{self, Action, Alias, Call, Expr, ExprKind, From, Part, Query, Span};
use shardwire_sql::quote;
use shardwire_txn::transaction::Transaction;

/// A statement and its calls. A `CALL` is read as a `SELECT`.
pub struct Calls {
    text: OwnedStatement,
    pub tree: Query,
    pub arguments: Arguments,
    pub is_procedure: bool,
    /// What the statement returns.
    pub columns: Vec<Field>,
    /// In the order of the text.
    pub sites: Vec<Site>,
}

pub struct Site {
    /// The call, without parentheses around it.
    pub span: Span,
    /// The value of each argument, without its name.
    pub arguments: Vec<Span>,
    pub binding: Binding,
    /// Calling it again or in vain changes nothing, and gives the same result while the rows stay the same.
    pub is_repeatable: bool,
    /// Why only inlining could give Postgres's result.
    pub obstacle: Option<Error>,
}

/// A call whose routine is not chosen yet.
struct Unbound<'a> {
    span: Span,
    arguments: Vec<Span>,
    signature: CallSignature<'a>,
    overloads: Vec<Overload>,
}

impl Site {
    pub fn definition(&self) -> &Definition {
        &self.binding.overload.definition
    }

    /// Its columns in `FROM`, before an alias renames them. `alias` names the column of a lone scalar function.
    pub fn columns(&self, alias: Option<&Alias>) -> Vec<Field> {
        let (definition, result) = (self.definition(), &self.binding.result);
        let name =
            definition.outputs().find_map(|output| output.name.as_ref()).or(alias.and_then(|it| it.name.as_ref()));
        let scalar = || vec![Field { name: name.unwrap_or(&definition.name).clone(), data_type: result.clone() }];
        result.fields.as_deref().map_or_else(scalar, <[_]>::to_vec)
    }
}

impl Calls {
    pub fn statement(&self) -> Statement<'_> {
        self.text.statement()
    }

    pub fn root(&self) -> Part<'_> {
        Part::Query(&self.tree)
    }

    pub fn within(&self, span: Span) -> &[Site] {
        let from = |at| self.sites.partition_point(|site| site.span.start < at);
        &self.sites[from(span.start)..from(span.end.max(span.start))]
    }

    pub fn has_any(&self, span: Span) -> bool {
        !self.within(span).is_empty()
    }

    pub fn site(&self, expr: &Expr) -> Option<&Site> {
        let ExprKind::Call(call) = &expr.kind else { return None };
        self.within(call.span).first().filter(|site| site.span == call.span)
    }

    /// The tables that the statement writes.
    pub fn targets(&self, txn: &Transaction) -> Vec<Oid> {
        self.root().changes().filter_map(|change| relation(&change.target, txn)).map(|table| table.oid).collect()
    }

    /// The tables and functions that are read with the statement's snapshot, in the parts for which `counts` holds.
    pub fn readers(&self, txn: &Transaction, counts: impl Fn(Span) -> bool) -> Vec<Oid> {
        let changed = self.root().changes().filter(|change| !matches!(change.action, Action::Insert { .. }));
        let tables =
            self.root().tables().chain(changed.map(|change| &change.target)).filter(|table| counts(table.span));
        let stable = self.root().exprs().filter(|expr| counts(expr.span)).flat_map(|expr| functions(expr, txn));
        let stable = stable.filter(|function| function.volatility != Volatility::Volatile && !function.is_built_in());
        tables.filter_map(|table| Some(relation(table, txn)?.oid)).chain(stable.map(|function| function.oid)).collect()
    }

    /// The volatile functions among the calls, each of which sees what the statement has written so far.
    pub fn volatile(&self) -> Vec<Oid> {
        self.sites.iter().map(Site::definition).filter(|it| it.is_volatile).map(|it| it.oid).collect()
    }

    /// Gives each output column with a call an alias, so that it keeps its name once the call is replaced.
    pub fn keep_names(&self, edits: &mut Edits, replaced: &[Span]) {
        for query in self.root().queries().filter(|query| replaced.iter().all(|span| !span.contains(query.span))) {
            for item in query.items().iter().filter(|item| item.alias.is_none() && self.has_any(item.expr.span)) {
                if let Some(name) = item_name(item) {
                    edits.insert(item.expr.span.end, format!("AS {}", quote::name(name)));
                }
            }
        }
    }

    /// Writes `(f(x)).*` as one call for each field, which is what Postgres makes of it.
    pub fn with_fields_spelled_out(&self) -> Option<BoundSql> {
        let (statement, mut edits) = (self.statement(), Edits::default());
        for item in self.root().queries().flat_map(Query::items) {
            let (ExprKind::Field(None), [record]) = (&item.expr.kind, &item.expr.args[..]) else { continue };
            let Some(fields) = self.site(record).and_then(|site| site.binding.result.fields.as_ref()) else { continue };
            let call = statement.slice(record.span.range());
            let list: Vec<_> = fields.iter().map(|field| format!("({call}).{}", quote::name(&field.name))).collect();
            edits.replace(item.expr.span, list.join(", "));
        }
        (!edits.is_empty()).then(|| self.arguments.with(edits.apply(&statement)))
    }
}

pub fn relation<'a>(table: &parse::Table, txn: &'a Transaction) -> Option<&'a Relation> {
    txn.catalog().relation(table.name.schema.as_deref(), &table.name.name, &txn.settings().search_path)
}

/// The functions that an expression may be a call of.
pub fn functions<'a>(expr: &Expr, txn: &'a Transaction) -> Vec<&'a Function> {
    let ExprKind::Call(call) = &expr.kind else { return Vec::new() };
    let mut all = txn.catalog().functions(call.name.schema.as_deref(), &call.name.name, &txn.settings().search_path);
    all.retain(|function| function.argument_counts.contains(&(expr.args.len())) || !call.order.is_empty());
    all
}

/// Whether it is a call of an aggregate or a window function, and so depends on other rows.
pub fn is_over_rows(expr: &Expr, txn: &Transaction) -> bool {
    let is_aggregate = functions(expr, txn).iter().any(|function| function.kind == FunctionKind::Aggregate);
    matches!(&expr.kind, ExprKind::Call(call) if is_aggregate || call.over.is_some() || call.name.is_built_in("grouping"))
}

pub fn returns_set(expr: &Expr, txn: &Transaction) -> bool {
    functions(expr, txn).iter().any(|function| function.returns_set)
}

/// Whether it may give another value each time.
pub fn varies(expr: &Expr, txn: &Transaction) -> bool {
    functions(expr, txn).iter().any(|function| !txn.catalog().is_repeatable(function.oid))
}

impl Machine<'_> {
    /// `None` if the statement cannot be parsed.
    pub(super) async fn read_calls(&mut self, query: &BoundSql) -> Result<Option<Calls>> {
        let mut text = OwnedStatement::new(&query.sql)?;
        let is_procedure = text.statement().is_word(0, "call");
        if is_procedure {
            text =
                OwnedStatement::new(&format!("SELECT {}", text.statement().slice(1..text.statement().tokens.len())))?;
        }
        let statement = text.statement();
        let Ok(tree) = parse::parse(&statement) else { return Ok(None) };
        let (catalog, types) = (self.catalog(), &query.arguments.types);
        let columns = self.columns_of(&query.sql, types).await?;
        let mut found = Vec::new();
        for expr in Part::Query(&tree).exprs().collect::<Vec<_>>() {
            let ExprKind::Call(call) = &expr.kind else { continue };
            let is_called = is_procedure && call.span.start == 1;
            if is_called
                || (functions(expr, self.txn()).iter().any(|it| catalog.needs_steps(it)) && call.over.is_none())
            {
                let (signature, arguments) = signature(&statement, &tree, call, is_called);
                found.push(Unbound {
                    span: call.span,
                    arguments,
                    overloads: self.overloads(&signature).await?,
                    signature,
                });
            }
        }
        found.sort_by_key(|call| call.span.start);
        let is_open = |call: &&mut Unbound| !matches!(&call.overloads[..], [only] if only.is_plain(&catalog));
        self.learn_types(&statement, is_procedure, types, found.iter_mut().filter(is_open).collect()).await?;
        let mut sites = Vec::new();
        for Unbound { span, arguments, signature, overloads } in found {
            let mut binding = self.bind(&signature, overloads).await?;
            let obstacle = arguments::pass_on(&tree, &arguments, &mut binding, types, &statement, self.txn()).err();
            let definition = &binding.overload.definition;
            if !definition.may_execute {
                let message = format!(
                    "permission denied for {} {}",
                    if signature.is_procedure { "procedure" } else { "function" },
                    definition.name
                );
                return Err(postgres_error(sqlstate::INSUFFICIENT_PRIVILEGE, message));
            }
            let is_repeatable = catalog.is_repeatable(definition.oid);
            sites.push(Site { span, arguments, is_repeatable, binding, obstacle });
        }
        Ok(Some(Calls { text, tree, arguments: query.arguments.clone(), is_procedure, columns, sites }))
    }

    /// Has Postgres tell the type of each argument where it stands, as that of a new parameter beside it.
    async fn learn_types(
        &mut self,
        statement: &Statement<'_>,
        is_procedure: bool,
        types: &[Oid],
        calls: Vec<&mut Unbound<'_>>,
    ) -> Result<()> {
        let is_untyped = |span: &Span| {
            span.end == span.start + 1
                && (statement.kind(span.start) == Some(Kind::String) || statement.is_word(span.start, "null"))
        };
        // Equal arguments get the same parameter, or `GROUP BY` would not find its expressions in the select list.
        let (mut edits, mut numbers) = (Edits::default(), HashMap::<&str, usize>::default());
        for span in calls.iter().flat_map(|call| &call.arguments).filter(|span| !is_untyped(span)) {
            let next = types.len() + numbers.len() + 1;
            edits.insert(span.start, "GREATEST(");
            edits.insert(span.end, format!(", ${})", numbers.entry(statement.slice(span.range())).or_insert(next)));
        }
        if edits.is_empty() {
            return Ok(());
        }
        let sql = edits.apply(statement);
        let described =
            self.describe(&if is_procedure { sql.replacen("SELECT", "CALL", 1) } else { sql }, types).await?;
        for call in calls {
            for (argument, span) in call.signature.arguments.iter_mut().zip(&call.arguments) {
                let number = numbers.get(statement.slice(span.range()));
                argument.oid =
                    number.and_then(|number| described.parameter_types.get(number - 1)).copied().unwrap_or(0);
            }
        }
        Ok(())
    }
}

/// Also returns the tokens of each argument's value.
fn signature<'a>(
    statement: &Statement<'a>,
    tree: &Query,
    call: &'a Call,
    is_procedure: bool,
) -> (CallSignature<'a>, Vec<Span>) {
    let list = call.span.range().find_map(|at| statement.inside(at)).unwrap_or_default();
    let argument = |range: std::ops::Range<usize>| {
        let start = statement.skip(range.start, "variadic");
        let name = statement.name(start).filter(|_| matches!(statement.spelling(start + 1), "=>" | ":="));
        let value = Span::new(start + if name.is_some() { 2 } else { 0 }, range.end);
        (Argument { name: name.map(String::from), is_variadic: start > range.start, oid: 0 }, value)
    };
    let (arguments, spans) = statement.items(list).into_iter().map(argument).unzip();
    let is_lone = |from: &&From| matches!(from, From::Functions { calls, .. } if matches!(&calls[..], [only] if only.span == call.span));
    let alias = match Part::Query(tree).sources().find(is_lone) {
        Some(From::Functions { alias: Some(alias), .. }) if !alias.columns.is_empty() => alias.span.range(),
        _ => 0..0,
    };
    let own = statement
        .after(call.span.end, "as")
        .and_then(|at| statement.inside(at))
        .map(|list| call.span.end..list.end + 1);
    let column_definitions = statement.slice(own.unwrap_or(alias));
    (CallSignature { name: &call.name, is_procedure, arguments, column_definitions }, spans)
}

/// The column that `WITH ORDINALITY` adds, if an item of `FROM` has those words.
pub fn ordinality(statement: &Statement, span: Span) -> Option<Field> {
    let at = statement.find_outer(span.range(), |at| statement.after(at, "with ordinality").is_some());
    (at < span.end).then(|| Field { name: "ordinality".into(), data_type: DataType::of(type_oid::INT8) })
}

/// Gives the columns of an item of `FROM` the names in its alias, and returns the item's own quoted name.
pub fn apply_alias(columns: &mut [Field], alias: Option<&Alias>, first: &Site) -> String {
    for (column, name) in columns.iter_mut().zip(alias.iter().flat_map(|alias| &alias.columns)) {
        column.name.clone_from(name);
    }
    quote::name(alias.and_then(|alias| alias.name.as_ref()).unwrap_or(&first.definition().name))
}
