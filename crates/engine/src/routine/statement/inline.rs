//! Writes the query of a SQL function in place of its call, so that the planner joins it to the rows that call it.
//!
//! The arguments become a one-row subquery under the function's name. Postgres then resolves the body's names as it does
//! in the function: a column first, and else a parameter.

use super::calls::{Calls, Site, apply_alias, is_over_rows, ordinality, returns_set, varies};
use super::expression::{Draft, cast_argument};
use super::items::refers_to_rows;
use crate::routine::bound_sql::{list, type_sql};
use crate::routine::machine::Machine;
use crate::routine::value::{Field, Table};
use shardwire_base::error::Result;
use shardwire_planner::Edits;
use shardwire_sql::lexer::{Lexed, Statement};
use shardwire_sql::parse::{self, Expr, ExprKind, From, Part, Query, Span};
use shardwire_sql::quote;
use shardwire_txn::transaction::Transaction;

impl Machine<'_> {
    /// `None` if no call can be inlined, or if the planner refuses what that gives.
    pub(super) async fn run_inlined(&mut self, calls: &Calls, max_rows: u32) -> Result<Option<Table>> {
        if calls.sites.iter().any(|site| !site.is_repeatable) || self.calls_read_targets(calls) {
            return Ok(None);
        }
        let mut draft = Draft::new(calls, self.host.state());
        if !inline_all(&mut draft, self.txn()) {
            return Ok(None);
        }
        self.txn().begin_subtransaction();
        match self.run(&draft.statement(), max_rows).await {
            Err(error) if error.is_refusal() => self.roll_back_subtransaction().await.map(|()| None),
            outcome => self.end_subtransaction(outcome).await?.map(Some),
        }
    }
}

/// Returns whether any call was inlined.
fn inline_all(draft: &mut Draft, txn: &Transaction) -> bool {
    let (calls, mut has_inlined) = (draft.calls, false);
    calls.keep_names(&mut draft.edits, &[]);
    let exprs: Vec<_> = calls.root().exprs().collect();
    // Inner calls come first, since an outer one copies its arguments.
    for (expr, site) in exprs.into_iter().rev().filter_map(|expr| Some((expr, calls.site(expr)?))) {
        let is_own = |from: &&From| matches!(from, From::Functions { calls, .. } if calls.iter().any(|call| call.span == expr.span));
        let inlined = match calls.root().sources().find(is_own) {
            Some(From::Functions { calls: list, alias, span }) => {
                let mut columns = site.columns(alias.as_ref());
                let name = apply_alias(&mut columns, alias.as_ref(), site);
                let is_plain =
                    list.len() == 1 && site.definition().returns_set && ordinality(&calls.statement(), *span).is_none();
                // A reference to the whole row would lose its type.
                let is_row = |expr: &Expr| matches!(&expr.kind, ExprKind::Column(parts, _) if parts.len() == 1 && quote::name(&parts[0]) == name);
                let lateral =
                    if calls.statement().is_word(span.start.wrapping_sub(1), "lateral") { "" } else { "LATERAL" };
                let query =
                    inlined(draft, expr, site, &columns, txn).filter(|_| is_plain && !calls.root().exprs().any(is_row));
                query.map(|query| (*span, format!("{lateral} ({query}) AS {name}")))
            }
            // A constant is better computed beforehand, where it can pick a shard.
            _ if site.definition().returns_set
                || site.binding.result.fields.is_some()
                || !refers_to_rows(expr, txn) =>
            {
                None
            }
            _ => inlined(draft, expr, site, &site.columns(None), txn).map(|query| (site.span, format!("({query})"))),
        };
        if let Some((span, sql)) = inlined {
            draft.edits.replace(span, sql);
            has_inlined = true;
        }
    }
    has_inlined
}

/// A query that gives the call's result in these columns.
fn inlined(draft: &Draft, call: &Expr, site: &Site, columns: &[Field], txn: &Transaction) -> Option<String> {
    let (definition, binding, catalog) = (site.definition(), &site.binding, txn.catalog());
    let is_simple = |oid| catalog.base_type(oid) == oid && !crate::routine::DataType::of(oid).is_composite(catalog);
    let is_plain = definition.language == "sql"
        && definition.definer.is_none()
        && definition.settings.is_empty()
        && !binding.overload.packs_array
        && binding
            .argument_types
            .iter()
            .copied()
            .chain(columns.iter().map(|column| column.data_type.oid))
            .all(is_simple)
        && !call
            .args
            .iter()
            .any(|argument| argument.any(&|it| is_over_rows(it, txn) || returns_set(it, txn) || varies(it, txn)));
    let lexed = Lexed::new(&definition.source).ok().filter(|lexed| is_plain && lexed.statements().len() == 1)?;
    let body = lexed.statements().next()?;
    let tree = parse::parse(&body).ok().filter(|tree| may_inline(&body, tree, draft.calls, columns.len(), txn))?;
    // Rows that nothing joins are expected in the function's own order.
    if definition.returns_set && !tree.order.is_empty() && !refers_to_rows(call, txn) {
        return None;
    }
    let (label, mut names, mut values) = (quote::name(&definition.name), Vec::new(), Vec::new());
    for (at, parameter) in definition.parameters.iter().enumerate().filter(|(_, parameter)| parameter.is_input) {
        let given = binding.overload.positions.iter().position(|&position| position == at);
        let sql = given.and_then(|given| Some(draft.sql(*site.arguments.get(given)?))).or(parameter.default.clone())?;
        values.push(cast_argument(&sql, binding.parameter_types.get(at)?.oid, catalog).ok()?);
        names.push(parameter.name.clone().unwrap_or_else(|| format!("shardwire.{at}")));
    }
    let references: Vec<_> = names.iter().map(|name| format!("{label}.{}", quote::name(name))).collect();
    let mut edits = Edits::default();
    for (at, number) in (0..body.tokens.len()).filter_map(|at| Some((at, body.parameter(at)?))) {
        edits.replace(Span::new(at, at + 1), format!("({})", references.get(number.checked_sub(1)?)?));
    }
    let has_limit = tree.limit.is_set() || definition.returns_set;
    let first = if definition.returns_set { "" } else { "LIMIT 1" };
    let rows = format!("({} {})", edits.apply(&body), if has_limit { "" } else { first });
    let own: Vec<_> = (0..columns.len()).map(|at| format!("c{at}")).collect();
    let items = columns.iter().zip(&own).map(|(column, own)| {
        Some((format!("result.{own}::{}", type_sql(column.data_type.oid, catalog).ok()?), column.name.as_str()))
    });
    let (items, arguments) =
        (list(items.collect::<Option<_>>()?), list(values.into_iter().zip(names.iter().map(String::as_str)).collect()));
    let tests = references.iter().filter(|_| definition.is_strict).map(|reference| format!("{reference} IS NOT NULL"));
    let tests: Vec<_> = tests.chain(["true".to_owned()]).collect();
    Some(format!(
        "SELECT {items} FROM (SELECT {arguments}) AS {label}, LATERAL {rows} AS result ({}) WHERE {} {}",
        own.join(", "),
        tests.join(" AND "),
        if has_limit { first } else { "" }
    ))
}

fn may_inline(body: &Statement, tree: &Query, calls: &Calls, columns: usize, txn: &Transaction) -> bool {
    let root = Part::Query(tree);
    let ctes = || calls.root().queries().flat_map(|query| &query.with).flat_map(|with| &with.ctes);
    let is_hidden = |table: &parse::Table| table.name.schema.is_none() && ctes().any(|cte| cte.name == table.name.name);
    // Inlining a function that calls others of its kind might never end.
    let needs_steps =
        |expr| super::calls::functions(expr, txn).iter().any(|function| txn.catalog().needs_steps(function));
    let is_whole_row = columns > 1 && matches!(tree.items(), [only] if !matches!(only.expr.kind, ExprKind::Star(..)));
    root.changes().next().is_none()
        && !body.locks_rows()
        && !is_whole_row
        && !root.tables().any(is_hidden)
        && !root.exprs().any(needs_steps)
}
