//! The name that Postgres gives an output column without an alias. `None` where it is not surely known.

use shardwire_sql::parse::{Body, Expr, ExprKind, Item, Query, Sublink};

const UNNAMED: &str = "?column?";

enum Naming<'a> {
    /// Survives a cast.
    Strong(&'a str),
    Weak(&'a str),
}

pub fn item_name(item: &Item) -> Option<&str> {
    item.alias.as_deref().or_else(|| expr_name(&item.expr))
}

pub fn expr_name(expr: &Expr) -> Option<&str> {
    naming(expr).map(|(Naming::Strong(name) | Naming::Weak(name))| name)
}

fn naming(expr: &Expr) -> Option<Naming<'_>> {
    let inherit = |inner, otherwise| match naming(inner)? {
        Naming::Weak(_) => Some(Naming::Weak(otherwise)),
        strong => Some(strong),
    };
    Some(match &expr.kind {
        ExprKind::Column(parts, _) => Naming::Strong(parts.last()?),
        ExprKind::Field(field) => Naming::Strong(field.as_ref()?),
        ExprKind::Call(call) => Naming::Strong(&call.name.name),
        ExprKind::Loose(name) => Naming::Strong(name),
        ExprKind::Array | ExprKind::Subquery(Sublink::Array, _) => Naming::Strong("array"),
        ExprKind::Row => Naming::Strong("row"),
        ExprKind::Subquery(Sublink::Exists, _) => Naming::Strong("exists"),
        ExprKind::Subquery(Sublink::Scalar, query) => Naming::Strong(first_name(query)?),
        ExprKind::Collate(_) | ExprKind::Subscript => naming(expr.args.first()?)?,
        ExprKind::Cast(target) => inherit(expr.args.first()?, target.name.name.as_str())?,
        ExprKind::Case { has_else: true } => inherit(expr.args.last()?, "case")?,
        ExprKind::Case { has_else: false } => Naming::Weak("case"),
        // Some keyword operators are named after their functions, and `true` was once named `bool`.
        ExprKind::Star(..) | ExprKind::Other | ExprKind::Boolean => return None,
        _ => Naming::Weak(UNNAMED),
    })
}

fn first_name(query: &Query) -> Option<&str> {
    match &query.body {
        Body::Select(select) => item_name(select.items.first()?),
        Body::Sets { arms, .. } => first_name(arms.first()?),
        Body::Values(_) => Some("column1"),
        Body::Change(_) => None,
    }
}
