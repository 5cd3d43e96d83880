//! Takes the aggregates and grouped expressions out of a `SELECT`, so that its other clauses read them as columns.

use foldhash::HashMap;

use super::build::{Builder, Trust};
use super::{Aggregate, AggregateKind, Aggregation, Dependent, Expr, Grouping, Piece, PlainAggregate, Vars};
use crate::bind::{QueryNote, Stage, Typing, UseKind, Var};
use crate::transport::lacks_equality;
use shardwire_base::error::Result;
use shardwire_base::type_oid;
use shardwire_sql::parse::{self as ast, ExprKind, Span};
use shardwire_sql::quote;

/// What an item of `GROUP BY` stands for.
#[derive(Clone, Copy)]
enum Grouped<'q> {
    Column(Var),
    Expr(&'q ast::Expr),
}

/// What the clauses after `GROUP BY` hold.
#[derive(Default)]
struct Found<'q> {
    aggregates: Vec<&'q ast::Expr>,
    /// Each occurrence of a grouped expression, with its identity.
    grouped: Vec<(Span, String)>,
    /// The columns that are used outside both.
    columns: Vars,
    has_unknown_parts: bool,
}

impl Builder<'_, '_> {
    pub(super) fn grouping(&mut self, select: &ast::Select, query: &ast::Query, note: &QueryNote) -> Result<Grouping> {
        if !note.is_grouped {
            return Ok(Grouping::None);
        }
        let items: Vec<&ast::Expr> = select.group.iter().flat_map(ast::Group::exprs).collect();
        let grouped: Option<Vec<Grouped>> = items.iter().map(|item| self.grouped(item, select, note)).collect();
        let known = grouped.iter().flatten();
        let columns: Vars =
            known.clone().filter_map(|item| if let Grouped::Column(var) = item { Some(*var) } else { None }).collect();
        let exprs = known
            .filter_map(|item| if let Grouped::Expr(expr) = item { Some((self.identity(expr), *expr)) } else { None });
        let exprs: HashMap<String, &ast::Expr> = exprs.collect();

        let mut found = Found::default();
        let sorts = query.order.iter().map(|sort| &sort.expr).chain(select.distinct.exprs());
        let sorts = sorts.filter(|expr| self.output_reference(expr).is_none() && self.position(expr).is_none());
        let windows = select.windows.iter().flat_map(|(_, window)| window.exprs());
        for expr in select.items.iter().map(|item| &item.expr).chain(&select.having).chain(windows).chain(sorts) {
            self.find(expr, true, &exprs, &mut found);
        }
        let ungrouped: Vec<Var> = found.columns.difference(&columns).copied().collect();
        let dependent: Vec<Dependent> = ungrouped.iter().filter_map(|&var| self.dependent(var, select, note)).collect();

        // A grouping set may leave out `a` and keep `a + 1`, so the latter must not be mistaken for a use of the former.
        let has_sets = select.group.as_ref().is_some_and(|group| !group.in_sets.is_empty());
        let uses_grouped = |expr: &&ast::Expr| {
            self.notes.uses_in(expr.span).iter().any(|used| used.var.is_some_and(|var| columns.contains(&var)))
        };
        let is_ambiguous = has_sets && !found.columns.is_empty() && exprs.values().any(uses_grouped);
        let stays_on_shards = self.trust == Trust::Colocation && note.split_through >= Stage::Items;
        match grouped {
            Some(grouped)
                if !stays_on_shards
                    && !is_ambiguous
                    && !found.has_unknown_parts
                    && dependent.len() == ungrouped.len() =>
            {
                let (groups, clause) = self.groups(select, &items, &grouped, &found)?;
                let aggregates = self.aggregates(&found.aggregates)?;
                Ok(Grouping::Aggregate(Aggregation { groups, clause, has_sets, dependent, aggregates }))
            }
            _ => {
                let group_end = select.group.as_ref().map_or(select.rows_span.end, |group| group.end);
                let having_end = select.having.as_ref().map_or(group_end, |having| having.span.end);
                let group_by = self.clause(Span::new(select.rows_span.end, group_end), items)?;
                let having = self.clause(Span::new(group_end, having_end), &select.having)?;
                Ok(Grouping::AsWritten { group_by, having, dependent })
            }
        }
    }

    fn grouped<'q>(&self, item: &'q ast::Expr, select: &'q ast::Select, note: &QueryNote) -> Option<Grouped<'q>> {
        let expr = match self.output_reference(item) {
            _ if note.fields.is_open => return None,
            Some(output) => match *note.origins.get(output)? {
                (at, Some(var)) if matches!(select.items.get(at)?.expr.kind, ExprKind::Star(..)) => {
                    return Some(Grouped::Column(var));
                }
                (at, _) => &select.items.get(at)?.expr,
            },
            None => item,
        };
        let is_own = |_: &Var| self.notes.uses_in(expr.span).iter().all(|used| used.level == note.level);
        let is_unsure =
            self.notes.uses_in(expr.span).iter().any(|used| used.kind == UseKind::Unsure && used.span == expr.span);
        (!is_unsure).then(|| self.plain_column(expr).filter(is_own).map_or(Grouped::Expr(expr), Grouped::Column))
    }

    fn find<'q>(
        &self,
        expr: &'q ast::Expr,
        is_whole: bool,
        groups: &HashMap<String, &ast::Expr>,
        found: &mut Found<'q>,
    ) {
        let is_constant = matches!(expr.kind, ExprKind::Value(_) | ExprKind::Null);
        if !groups.is_empty() && (is_whole || !is_constant) {
            let identity = self.identity(expr);
            if groups.contains_key(&identity) {
                return found.grouped.push((expr.span, identity));
            }
        }
        let has_own_aggregate = |span| self.notes.aggregates_in(span).iter().any(|call| call.1 == self.level());
        let named = match &expr.kind {
            ExprKind::Call(call) if has_own_aggregate(Span::new(call.span.start, call.span.start + 1)) => {
                found.aggregates.push(expr);
                if call.name.name != "grouping" {
                    return;
                }
                None
            }
            ExprKind::Subquery(_, query) => {
                found.has_unknown_parts |= has_own_aggregate(query.span);
                Some(query.span)
            }
            ExprKind::Column(_, span) | ExprKind::Star(_, span) => Some(*span),
            _ => None,
        };
        let is_opaque = self.opaque.last() == Some(&true);
        for used in named.iter().flat_map(|&span| self.notes.uses_in(span)).filter(|used| used.level <= self.level()) {
            let column = self.column_of(used);
            found.has_unknown_parts |= column.is_none() && is_opaque;
            found.columns.extend(column.or(used.var).filter(|_| used.level == self.level()));
        }
        expr.children().for_each(|child| self.find(child, false, groups, found));
    }

    /// `None` unless the column belongs to a table whose whole primary key is in every grouping set.
    fn dependent(&self, var: Var, select: &ast::Select, note: &QueryNote) -> Option<Dependent> {
        let common =
            select.group.iter().flat_map(|group| &group.common_columns).filter_map(|at| self.notes.columns.get(at));
        let grouped: Vars = note.buckets.grouped_by.iter().chain(common).map(|&var| self.equivalent(var)).collect();
        let is_row_of = |at: &usize| {
            let name = self.notes.leaves.get(at)?.name.clone()?;
            let span = self.notes.row_values.get(&(self.notes.tables.get(at)?.vars.start, name))?.first()?;
            Some(self.row_values.get(span) == Some(&var))
        };
        let mut positions = Vec::new();
        select.from.iter().for_each(|from| leaf_positions(from, &mut positions));
        let tables = positions.iter().filter_map(|at| Some((at, self.notes.tables.get(at)?)));
        let (at, table) =
            tables.into_iter().find(|(at, table)| table.vars.contains(&var) || is_row_of(at) == Some(true))?;
        let (key, leaf) = (&table.relation.primary_key, self.notes.leaves.get(at)?);
        if key.is_empty() || !key.iter().all(|column| grouped.contains(&Var(table.vars.start.0 + column))) {
            return None;
        }
        let name = quote::name(leaf.name.as_ref()?);
        let (spelling, cast) = match table.vars.contains(&var).then(|| var.0 - table.vars.start.0) {
            Some(position) => {
                let column = table.relation.columns.get(position)?;
                let cast = lacks_equality(column.type_oid, self.context.catalog).then(|| column.type_name.clone());
                (format!("{name}.{}", quote::name(leaf.fields.list.get(position)?.name.as_ref()?)), cast)
            }
            None => (format!("COALESCE({name}.*)"), Some(table.relation.sql())),
        };
        Some(Dependent { var, column: Expr::of_column(var, spelling), cast })
    }

    /// A column for each grouped value, and the clause that names them by position.
    fn groups(
        &mut self,
        select: &ast::Select,
        items: &[&ast::Expr],
        grouped: &[Grouped],
        found: &Found,
    ) -> Result<(Vec<Var>, String)> {
        let (mut groups, mut by_identity, mut holes) = (Vec::new(), HashMap::<String, Var>::default(), Vec::new());
        for (item, grouped) in items.iter().zip(grouped) {
            let var = match *grouped {
                Grouped::Column(var) => {
                    // An opaque query must know how to write it.
                    self.expr(item)?;
                    var
                }
                Grouped::Expr(expr) => self.define(expr, &mut by_identity)?,
            };
            let position = groups.iter().position(|&known| known == var).unwrap_or(groups.len());
            groups.extend((position == groups.len()).then_some(var));
            let is_wrapped = self.statement.is_any(item.span.start.wrapping_sub(1), "rollup cube");
            let text = if is_wrapped { format!("({})", position + 1) } else { (position + 1).to_string() };
            holes.push((item.span, Piece::Text(text)));
        }
        self.extracted
            .extend(found.grouped.iter().filter_map(|(span, identity)| Some((*span, *by_identity.get(identity)?))));
        let span =
            Span::new(select.rows_span.end, select.group.as_ref().map_or(select.rows_span.end, |group| group.end));
        let mut clause = String::new();
        for piece in self.template(span, holes).pieces {
            if let Piece::Text(text) = piece {
                crate::splice::append(&mut clause, &text);
            }
        }
        Ok((groups, clause))
    }

    /// The column for an expression, which is the same for all that have its identity.
    fn define(&mut self, expr: &ast::Expr, known: &mut HashMap<String, Var>) -> Result<Var> {
        let identity = self.identity(expr);
        if let Some(&var) = known.get(&identity) {
            return Ok(var);
        }
        let definition = self.expr(expr)?;
        let var = self.graph.add(definition.column.map(|column| self.graph.typing(column)).unwrap_or_default());
        self.shared.definitions.insert(var, definition);
        self.note_collation(var, expr);
        known.insert(identity, var);
        Ok(var)
    }

    fn note_collation(&mut self, var: Var, expr: &ast::Expr) {
        if let Some(ast::Name { schema, name }) = explicit_collation(expr) {
            let parts: Vec<String> = schema.iter().chain([name]).map(|part| quote::name(part)).collect();
            self.shared.explicit_collations.insert(var, format!("COLLATE {}", parts.join(".")));
        }
    }

    fn aggregates(&mut self, calls: &[&ast::Expr]) -> Result<Vec<Aggregate>> {
        let (mut aggregates, mut known, mut operands) =
            (Vec::new(), HashMap::<String, Var>::default(), HashMap::default());
        for &expr in calls {
            let ExprKind::Call(call) = &expr.kind else { continue };
            let identity = self.identity(expr);
            // Postgres too computes an aggregate once for all its occurrences, unless it is volatile.
            let var = match known.get(&identity).filter(|_| self.notes.is_repeatable(expr.span)) {
                Some(&var) => var,
                None => {
                    let kind = self.aggregate_kind(call, expr, &mut operands)?;
                    let var = self.graph.add(Typing::default());
                    self.note_collation(var, expr);
                    aggregates.push(Aggregate { var, call: self.expr(expr)?, kind });
                    var
                }
            };
            known.insert(identity, var);
            self.extracted.insert(expr.span, var);
        }
        Ok(aggregates)
    }

    fn aggregate_kind(
        &mut self,
        call: &ast::Call,
        expr: &ast::Expr,
        operands: &mut HashMap<String, Var>,
    ) -> Result<AggregateKind> {
        let name = &call.name;
        if name.name == "grouping" {
            return Ok(AggregateKind::Grouping);
        }
        if !self.notes.is_repeatable(expr.span) {
            return Ok(AggregateKind::Other);
        }
        if call.distinct {
            // A constant must stay where it is, to take its type from the aggregate.
            let values: Vec<_> =
                expr.children().filter(|value| !matches!(value.kind, ExprKind::Value(_) | ExprKind::Null)).collect();
            // Under `FILTER`, an argument is not evaluated for every row.
            let may_fail = call.filter.is_some() && expr.args.iter().any(|value| !value.args.is_empty());
            let is_unnamed = |value: &&ast::Expr| {
                matches!(value.kind, ExprKind::Star(..)) || self.statement.is_word(value.span.start, "variadic")
            };
            if values.is_empty() || may_fail || values.iter().any(is_unnamed) {
                return Ok(AggregateKind::Other);
            }
            let is_count = name.is_built_in("count") && call.filter.is_none();
            let mut own = Vec::new();
            for value in values {
                own.push(self.define(value, operands)?);
                self.extracted.insert(value.span, own[own.len() - 1]);
            }
            return Ok(AggregateKind::Distinct { operands: own, is_count });
        }
        if !name.is_built_in(&name.name) || !call.order.is_empty() || expr.args.len() > 1 {
            return Ok(AggregateKind::Other);
        }
        let overloads = self.context.catalog.functions(name.schema.as_deref(), &name.name, self.context.search_path);
        let overloads =
            overloads.iter().filter(|function| !function.is_built_in()).map(|function| function.argument_types.clone());
        Ok(AggregateKind::Plain(PlainAggregate {
            name: name.name.clone(),
            overloads: overloads.collect(),
            is_safe_early: call.filter.is_none()
                && expr
                    .args
                    .iter()
                    .all(|value| self.plain_column(value).is_some() || self.is_numeric_arithmetic(value)),
            argument: expr.args.first().map(|value| self.expr(value)).transpose()?,
            filter: call.filter.as_ref().map(|filter| self.expr(filter)).transpose()?,
        }))
    }

    /// Whether it only adds and multiplies `numeric` columns and constants, which cannot overflow in practice.
    fn is_numeric_arithmetic(&self, expr: &ast::Expr) -> bool {
        match &expr.kind {
            ExprKind::Operator(operator) if matches!(operator.as_str(), "+" | "-" | "*") => {
                let is_constant = |side: &ast::Expr| matches!(side.kind, ExprKind::Value(_));
                !expr.args.iter().all(is_constant)
                    && expr.args.iter().all(|side| is_constant(side) || self.is_numeric_arithmetic(side))
            }
            _ => self.plain_column(expr).is_some_and(|var| self.graph.typing(var).oid == type_oid::NUMERIC),
        }
    }
}

/// The collation that a `COLLATE` clause gives an expression, through operations that take strings and give strings.
fn explicit_collation(expr: &ast::Expr) -> Option<&ast::Name> {
    const STRING_FUNCTIONS: &str = "array_agg btrim coalesce concat concat_ws greatest initcap least left lower lpad ltrim \
        max min nullif overlay regexp_replace repeat replace reverse right rpad rtrim split_part string_agg substr \
        substring translate trim upper";
    let operands = match &expr.kind {
        ExprKind::Collate(name) => return Some(name),
        ExprKind::Operator(operator) if operator == "||" => &expr.args[..],
        ExprKind::Cast(to) if ["text", "varchar", "bpchar"].iter().any(|name| to.name.is_built_in(name)) => &expr.args,
        ExprKind::Call(call) if STRING_FUNCTIONS.split(' ').any(|name| call.name.is_built_in(name)) => &expr.args,
        ExprKind::Array | ExprKind::Subscript => &expr.args,
        ExprKind::Case { has_else } => {
            let (arms, otherwise) = expr.args.split_at(expr.args.len().saturating_sub(usize::from(*has_else)));
            return arms.iter().rev().step_by(2).chain(otherwise).find_map(explicit_collation);
        }
        _ => &[],
    };
    operands.iter().find_map(explicit_collation)
}

fn leaf_positions(from: &ast::From, positions: &mut Vec<usize>) {
    match from {
        ast::From::Join(join) => [&join.left, &join.right].into_iter().for_each(|side| leaf_positions(side, positions)),
        leaf => positions.push(leaf.position()),
    }
}
