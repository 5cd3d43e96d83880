//! What a table or a view demands of any statement that writes it: where its rows are stored, which defaults no shard
//! may compute, and what is refused.

use crate::clock;
use shardwire_base::error::Error;
use shardwire_base::placement::Distribution;
use shardwire_catalog::{Catalog, Relation, RelationKind, TableColumn, WriteCommand};
use shardwire_sql::lexer::OwnedStatement;
use shardwire_sql::parse::{self, Body, ExprKind, From};

/// Views can be made to refer to each other in a circle.
const DEEPEST_VIEW: usize = 24;

/// The table in which a write to a table or a view stores its rows.
pub struct Storage<'a> {
    pub table: &'a Relation,
    /// For each column of `table`, the column whose default an insert uses: that of the outermost view with one.
    pub defaults: Vec<&'a TableColumn>,
    /// Pairs of a position in `table` and a position in the target that shows it, sorted.
    shown: Vec<(usize, usize)>,
}

impl<'a> Storage<'a> {
    /// `None` for a view that Postgres does not update by itself.
    pub fn of(target: &'a Relation, catalog: &'a Catalog) -> Option<Self> {
        let (mut table, mut defaults) = (target, target.columns.iter().collect::<Vec<_>>());
        let mut shown: Vec<(usize, usize)> = (0..defaults.len()).map(|at| (at, at)).collect();
        for _ in 0..DEEPEST_VIEW {
            let RelationKind::View { definition, .. } = &table.kind else {
                shown.sort_unstable();
                return Some(Self { table, defaults, shown });
            };
            let (inner, origins) = view_source(definition, catalog).filter(|_| !table.has_own_triggers)?;
            let origin = |at: usize| origins.get(at).copied().flatten();
            let outer = std::mem::replace(&mut defaults, inner.columns.iter().collect());
            for (at, column) in outer.into_iter().enumerate().filter(|(_, column)| column.default.is_some()) {
                origin(at).and_then(|at| defaults.get_mut(at)).into_iter().for_each(|default| *default = column);
            }
            shown = shown.into_iter().filter_map(|(at, outermost)| Some((origin(at)?, outermost))).collect();
            table = inner;
        }
        None
    }

    /// The positions at which the target shows a column of the table.
    pub fn shown(&self, column: usize) -> impl Iterator<Item = usize> {
        let rest = self.shown.iter().skip(self.shown.partition_point(|&(at, _)| at < column));
        rest.take_while(move |&&(at, _)| at == column).map(|&(_, position)| position)
    }
}

/// The one relation that a view selects from, and for each of the view's columns the one that it copies.
fn view_source<'a>(definition: &str, catalog: &'a Catalog) -> Option<(&'a Relation, Vec<Option<usize>>)> {
    let query = parse::parse(&OwnedStatement::new(definition).ok()?.statement()).ok()?;
    let (Body::Select(select), None) = (&query.body, &query.with) else { return None };
    let [From::Table(table)] = &select.from[..] else { return None };
    let inner = catalog.relation(table.name.schema.as_deref(), &table.name.name, &[])?;
    let renamed = table.alias.as_ref().map_or(&[][..], |alias| &alias.columns);
    let origins = select.items.iter().map(|item| {
        let ExprKind::Column(path, _) = &item.expr.kind else { return None };
        let name = path.last()?;
        renamed.iter().position(|alias| alias == name).or_else(|| inner.column_position(name))
    });
    Some((inner, origins.collect()))
}

pub fn reads_clock(column: &TableColumn) -> bool {
    let default = column.default.as_deref().and_then(|sql| OwnedStatement::new(sql).ok());
    default.is_some_and(|default| clock::pin(&default.statement(), 1).is_some())
}

pub fn needs_home(column: &TableColumn) -> bool {
    column.default_behavior.reach.touches().unsharded || column.default_behavior.effects.uses_advisory_locks()
}

/// Refuses a default that calls `currval` or `lastval`, which answer for the connection that stores the row. That is
/// the one that drew the value only if the shard itself calls `nextval` in an earlier default of the same row.
pub fn recall_refusal(table: &Relation, is_defaulted: impl Fn(usize, &str) -> bool) -> Option<Error> {
    if table.distribution == Distribution::Unsharded {
        return None;
    }
    let (mut drawn, mut draws_elsewhere) = (Vec::new(), false);
    let mut recalls_in_code = table.on_write(WriteCommand::Insert).effects.reads_currval;
    for (_, column) in table.columns.iter().enumerate().filter(|(at, column)| is_defaulted(*at, &column.name)) {
        let Some(default) = column.default.as_deref().and_then(|sql| OwnedStatement::new(sql).ok()) else { continue };
        let default = default.statement();
        let is_key = table.key().is_some_and(|(_, key)| key.name == column.name);
        let runs_on_shard = !is_key && !needs_home(column);
        let effects = &column.default_behavior.effects;
        draws_elsewhere |= effects.advances_sequence && !runs_on_shard && table.key().is_some();
        recalls_in_code |=
            effects.reads_currval && !(0..default.tokens.len()).any(|at| default.is_any(at, "currval lastval"));
        for at in (0..default.tokens.len()).filter(|&at| default.is_symbol(at + 1, "(")) {
            let sequence = default.string(at + 2).map(Vec::from);
            if default.is_word(at, "nextval") && runs_on_shard {
                drawn.extend(sequence);
            } else if default.is_any(at, "currval lastval")
                && !(runs_on_shard && sequence.is_some_and(|sequence| drawn.contains(&sequence)))
            {
                return Some(Error::refused(
                    format!(
                        "the default of column \"{}\" of {table} calls {}, which cannot see a value that another \
                         connection drew",
                        column.name,
                        default.spelling(at)
                    ),
                    "Give the column's value in the statement, or compute it in a generated column or a trigger.",
                ));
            }
        }
    }
    (draws_elsewhere && recalls_in_code).then(|| {
        Error::refused(
            format!(
                "a trigger or function of {table} calls currval or lastval, which cannot see a value that another \
                 connection drew"
            ),
            "In a trigger, read the value from NEW.",
        )
    })
}

/// Each shard has its own system catalogs, with its own OIDs. An update of `pg_settings` is only a `SET`.
pub fn catalog_write_refusal(target: &Relation) -> Option<Error> {
    (target.kind == RelationKind::System && target.name != "pg_settings").then(|| {
        Error::refused(
            format!("a write to system catalog \"{}\" would reach only one shard", target.name),
            "Use the matching ALTER command, or make the change on each shard directly.",
        )
    })
}
