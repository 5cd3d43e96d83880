//! What a routine learns of its arguments that a description does not tell: their collation, and their domains.

use super::calls::relation;
use crate::routine::binding::{Binding, is_pseudo};
use crate::routine::value::is_collatable;
use shardwire_base::error::{Error, Result};
use shardwire_catalog::{Collation, Oid, TableColumn};
use shardwire_sql::lexer::Statement;
use shardwire_sql::parse::{Expr, ExprKind, Part, Query, Span, Sublink};
use shardwire_sql::quote;
use shardwire_txn::transaction::Transaction;

/// Gives the call the collation of its arguments. `types` are those of the statement's parameters.
pub fn pass_on(
    tree: &Query,
    arguments: &[Span],
    binding: &mut Binding,
    types: &[Oid],
    statement: &Statement,
    txn: &Transaction,
) -> Result<()> {
    let (catalog, overload, mut found) = (txn.catalog(), &binding.overload, Vec::new());
    let refusal = |problem: &str, hint| {
        Err(Error::refused(format!("{} needs several shards, and {problem}", overload.definition.title), hint))
    };
    for ((&span, &oid), &position) in arguments.iter().zip(&binding.argument_types).zip(&overload.positions) {
        let Some(argument) = Part::Query(tree).exprs().find(|expr| expr.span == span) else { continue };
        let is_polymorphic = overload.definition.parameters.get(position).is_some_and(|it| is_pseudo(it.oid, catalog));
        if is_polymorphic
            && declared_types(argument, tree, types, statement, txn).iter().any(|&it| catalog.base_type(it) != it)
        {
            return refusal("is given a domain for a polymorphic parameter", "Cast the argument to its base type.");
        }
        if is_collatable(oid, catalog) {
            let own = collations(unwrapped(argument), tree, txn);
            if own.is_empty() && Part::Expr(argument).exprs().any(|part| !collations(part, tree, txn).is_empty()) {
                return refusal(
                    "the router cannot tell the collation of an argument",
                    "End the argument with COLLATE.",
                );
            }
            found.extend(own);
        }
    }
    found.dedup();
    if found.len() > 1 {
        return refusal("is given arguments with different collations", "Give them the same one with COLLATE.");
    }
    binding.collate(found.pop(), catalog);
    Ok(())
}

/// The value under casts, and under the subquery in which a variable is given its collation.
fn unwrapped(mut expr: &Expr) -> &Expr {
    loop {
        expr = match (&expr.kind, &expr.args[..]) {
            (ExprKind::Cast(_), [inner]) => inner,
            (ExprKind::Subquery(Sublink::Scalar, query), _) if query.items().len() == 1 => &query.items()[0].expr,
            _ => return expr,
        }
    }
}

/// The columns of the statement's tables that an expression may be.
fn columns<'t>(expr: &Expr, tree: &Query, txn: &'t Transaction) -> Vec<&'t TableColumn> {
    let (ExprKind::Column(path, _), root) = (&expr.kind, Part::Query(tree)) else { return Vec::new() };
    let Some((name, qualifiers)) = path.split_last() else { return Vec::new() };
    let tables = root.tables().chain(root.changes().map(|change| &change.target)).filter(|table| {
        let alias = table.alias.as_ref().and_then(|alias| alias.name.as_ref()).unwrap_or(&table.name.name);
        qualifiers.last().is_none_or(|qualifier| qualifier == alias)
    });
    tables.filter_map(|table| relation(table, txn)?.columns.iter().find(|column| column.name == *name)).collect()
}

/// SQL for each collation other than the default that the expression itself may have.
fn collations(expr: &Expr, tree: &Query, txn: &Transaction) -> Vec<String> {
    let catalog = txn.catalog();
    if let ExprKind::Collate(name) = &expr.kind {
        return vec![
            name.schema.iter().chain([&name.name]).map(|part| quote::name(part)).collect::<Vec<_>>().join("."),
        ];
    }
    let is_own = |column: &&TableColumn| {
        let of_type = catalog.type_by_oid(catalog.base_type(column.type_oid)).and_then(|found| found.collation);
        column.collation != Some(Collation::DEFAULT_OID) && column.collation != of_type
    };
    let own = columns(expr, tree, txn).into_iter().filter(is_own);
    own.filter_map(|column| Some(catalog.collation(column.collation?)?.sql.clone())).collect()
}

/// The types that a column, a parameter or a cast may have.
fn declared_types(expr: &Expr, tree: &Query, types: &[Oid], statement: &Statement, txn: &Transaction) -> Vec<Oid> {
    match &expr.kind {
        ExprKind::Cast(to) if !to.is_array => {
            let found = txn.catalog().type_named(to.name.schema.as_deref(), &to.name.name, &txn.settings().search_path);
            found.iter().map(|found| found.oid).collect()
        }
        ExprKind::Value(at) => {
            statement.parameter(*at).and_then(|number| types.get(number.checked_sub(1)?)).into_iter().copied().collect()
        }
        _ => columns(expr, tree, txn).iter().map(|column| column.type_oid).collect(),
    }
}
