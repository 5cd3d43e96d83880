//! Splits a grouped query in two, so that only groups cross the network. [`super::combine`] says how each aggregate
//! splits; one over distinct values splits by grouping on those values too.

use foldhash::{HashMap, HashSet};

use super::Planner;
use super::combine::{self, Parts};
use super::select::{Fetch, identity};
use crate::bind::{Stage, UseKind, Var};
use shardwire_catalog::Oid;
use shardwire_sql::lexer::Kind;
use shardwire_sql::parse::{Call, Expr, ExprKind, Span};

/// What the rewriting of the clauses needs to know.
struct Known<'t> {
    /// The column of each grouped expression, by its identity.
    groups: HashMap<String, usize>,
    dependent: HashSet<Var>,
    /// The final expression of each aggregate.
    finals: HashMap<Span, String>,
    aggregates: Vec<&'t Expr>,
}

impl<'t> Fetch<'t, '_> {
    /// `None` if the query cannot be split, and until the arguments' types are described.
    pub fn split_aggregates(&mut self, planner: &mut Planner) -> Option<()> {
        let (text, select, note) = (self.text, self.select, self.note);
        let mut aggregates = Vec::new();
        self.exprs.iter().for_each(|expr| text.aggregates(expr, note, &mut aggregates));
        let dependent = text.dependent_columns(select, &self.exprs, note).into_iter().map(|(_, var)| var).collect();
        let mut known = Known { groups: HashMap::default(), dependent, finals: HashMap::default(), aggregates };
        for item in select.group.iter().flat_map(|group| group.exprs()) {
            let expr = text.grouped_expr(item, select, note)?;
            let column = self.group_column(expr)?;
            known.groups.insert(self.identity(expr), column);
        }
        // A grouping set may leave out `a` and keep `a + 1`, so the latter must not be mistaken for a use of the former.
        let is_grouped = |expr: &Expr| known.groups.contains_key(&self.identity(expr));
        for group in select.group.iter().filter(|group| !group.in_sets.is_empty()) {
            let mut exprs = group.exprs().filter_map(|item| text.grouped_expr(item, select, note));
            if exprs.any(|expr| expr.children().any(|child| child.any(&is_grouped))) {
                return None;
            }
        }
        let types = self.argument_types(&known.aggregates, planner)?;
        let counts_keys = self.only_counts_distinct_keys(&known.aggregates);
        for (&expr, argument) in known.aggregates.iter().zip(types) {
            let ExprKind::Call(call) = &expr.kind else { return None };
            if !call.distinct || counts_keys {
                known.finals.insert(expr.span, self.split(call, expr, argument, planner)?);
            }
        }
        self.exprs.clone().into_iter().try_for_each(|expr| {
            match text.analysis.notes.output_references.get(&expr.span.start) {
                Some(_) if expr.args.is_empty() => Some(()),
                _ => self.rewrite(expr, &known),
            }
        })
    }

    /// Whether shards can evaluate it for each row.
    fn is_local(&self, expr: &Expr) -> bool {
        let analysis = &self.text.analysis;
        let is_plain = !expr.any(&|inner| matches!(inner.kind, ExprKind::Subquery(..)));
        self.note.split_through >= Stage::Subqueries || (is_plain && analysis.notes.is_repeatable(expr.span))
    }

    fn group_column(&mut self, expr: &Expr) -> Option<usize> {
        if !self.is_local(expr) || matches!(expr.kind, ExprKind::Star(..) | ExprKind::Field(None)) {
            return None;
        }
        let name = match &expr.kind {
            ExprKind::Column(parts, _) => parts.last().map(String::as_str),
            _ => None,
        };
        let column = self.column(self.identity(expr), self.text.slice(expr.span), name);
        self.grouped.push(column + 1);
        Some(column)
    }

    /// The same for two expressions that differ only in letter case, qualifiers and outer parentheses.
    fn identity(&self, expr: &Expr) -> String {
        let statement = self.text.statement();
        let mut span = expr.span;
        let inner =
            expr.children().map(|child| child.span).reduce(|a, b| Span::new(a.start.min(b.start), a.end.max(b.end)));
        let is_wrapped = |span: Span| statement.is_symbol(span.start, "(") && statement.is_symbol(span.end - 1, ")");
        while is_wrapped(span) && inner.is_none_or(|inner| span.start < inner.start && inner.end < span.end) {
            span = Span::new(span.start + 1, span.end - 1);
        }
        let mut uses = self.uses_in(span).filter(|used| used.kind == UseKind::Value && used.var.is_some()).peekable();
        let (mut words, mut at) = (Vec::new(), span.start);
        while at < span.end {
            let used = uses.next_if(|used| used.span.start == at);
            words.push(match (used.and_then(|used| used.var), statement.kind(at)) {
                (Some(var), _) => identity(var),
                (_, Some(Kind::Word)) => statement.spelling(at).to_ascii_lowercase(),
                _ => statement.spelling(at).to_owned(),
            });
            at = used.map_or(at + 1, |used| used.span.end);
        }
        words.join(" ")
    }

    /// The type of each aggregate's argument; 0 where it does not matter.
    fn argument_types(&self, aggregates: &[&Expr], planner: &mut Planner) -> Option<Vec<Oid>> {
        let is_typed = |expr: &Expr| matches!(&expr.kind, ExprKind::Call(call) if combine::is_typed(&call.name.name));
        let argument = |expr: &'_ Expr| expr.args.first().filter(|_| is_typed(expr)).map(|argument| argument.span);
        let arguments: Vec<Span> = aggregates.iter().filter_map(|expr| argument(expr)).collect();
        let Some(part) = arguments.iter().copied().reduce(|a, b| Span::new(a.start.min(b.start), a.end.max(b.end)))
        else {
            return Some(vec![0; aggregates.len()]);
        };
        let rows = self.select.rows_span;
        let list: Vec<&str> = arguments.iter().map(|&span| self.text.slice(span)).collect();
        let sql = format!("SELECT {} FROM {}", list.join(", "), self.text.slice(rows));
        let part = Span::new(part.start.min(rows.start), part.end.max(rows.end));
        let mut types = planner.describe(&self.text.detach(part, sql)?.0)?.into_iter().map(|column| column.type_oid);
        aggregates.iter().map(|expr| if argument(expr).is_some() { types.next() } else { Some(0) }).collect()
    }

    /// A key is on one shard, so counts of distinct keys add up, as long as nothing else divides a shard's groups.
    fn only_counts_distinct_keys(&self, aggregates: &[&Expr]) -> bool {
        let is_key = |expr: &Expr| match &expr.kind {
            ExprKind::Column(_, name) => {
                self.text.analysis.notes.columns.get(&name.start).is_some_and(|&var| self.note.rows.key(var).is_some())
            }
            _ => false,
        };
        let adds_up = |expr: &&Expr| match &expr.kind {
            ExprKind::Call(call) if call.distinct => call.name.is_built_in("count") && expr.args.iter().all(is_key),
            _ => true,
        };
        self.select.group.as_ref().is_none_or(|group| group.in_sets.is_empty()) && aggregates.iter().all(adds_up)
    }

    fn split(&mut self, call: &Call, expr: &Expr, argument: Oid, planner: &Planner) -> Option<String> {
        let (context, name) = (&planner.context, &call.name);
        // A user's overload cannot be the one that is called if only a user's type fits it and the argument has none.
        let is_built_in = |oid: &Oid| context.catalog.type_by_oid(*oid).is_none_or(|found| found.is_built_in());
        let overloads = context.catalog.functions(name.schema.as_deref(), &name.name, context.search_path);
        let mut users = overloads.iter().filter(|function| !function.is_built_in());
        let is_known = argument != 0 && is_built_in(&argument);
        let may_be_users = users.any(|function| !is_known || function.argument_types.iter().all(is_built_in));
        let is_steady = name.is_built_in(&name.name) && self.text.analysis.notes.is_repeatable(expr.span);
        if may_be_users || !is_steady || !call.order.is_empty() || expr.args.len() > 1 || !self.is_local(expr) {
            return None;
        }
        let value = expr.args.first().map_or("*", |argument| self.text.slice(argument.span));
        let value = if call.distinct { format!("DISTINCT {value}") } else { value.to_owned() };
        let filter = call.filter.as_ref().map(|filter| format!(" FILTER (WHERE {})", self.text.slice(filter.span)));
        let mut partial = |function: &str, argument: &str| {
            let sql = format!("pg_catalog.{function}({argument}){}", filter.as_deref().unwrap_or_default());
            let column = self.column(sql.clone(), &sql, None);
            self.reference(column)
        };
        combine::final_step(&name.name, Parts { value: &value, argument, partial: &mut partial })
    }

    fn rewrite(&mut self, expr: &Expr, known: &Known) -> Option<()> {
        let is_constant = matches!(expr.kind, ExprKind::Value(_) | ExprKind::Null);
        let is_whole_item = || self.exprs.iter().any(|item| item.span == expr.span);
        let grouped = known.groups.get(&self.identity(expr)).filter(|_| !is_constant || is_whole_item());
        if let Some(sql) = known.finals.get(&expr.span).cloned().or_else(|| Some(self.reference(*grouped?))) {
            self.replace(expr.span, sql);
        } else if known.aggregates.iter().any(|aggregate| aggregate.span == expr.span) {
            // With nothing to group by, a shard without rows would still give one.
            expr.children().find(|argument| !is_constant_argument(argument))?;
            for argument in expr.children().filter(|argument| !is_constant_argument(argument)) {
                let column = self.group_column(argument)?;
                self.replace(argument.span, self.reference(column));
            }
        } else if let ExprKind::Subquery(_, query) = &expr.kind {
            let has_own_aggregate =
                self.text.analysis.notes.aggregates_in(query.span).iter().any(|own| own.1 == self.note.level);
            self.rewrite_columns(query.span, known).filter(|_| !has_own_aggregate)?;
            expr.args.iter().try_for_each(|tested| self.rewrite(tested, known))?;
        } else if matches!(expr.kind, ExprKind::Column(..) | ExprKind::Star(..)) {
            self.rewrite_columns(expr.span, known)?;
        } else {
            expr.children().try_for_each(|child| self.rewrite(child, known))?;
        }
        Some(())
    }

    /// `None` for a column that is neither grouped nor dependent: it is in a grouped expression that was not recognised.
    fn rewrite_columns(&mut self, span: Span, known: &Known) -> Option<()> {
        for used in self.uses_in(span) {
            let is_legal = |var: &Var| known.dependent.contains(var) || known.groups.contains_key(&identity(*var));
            used.var.filter(|var| used.kind == UseKind::Value && is_legal(var))?;
            let column = self.used_column(used);
            self.grouped.push(column + 1);
            self.edits.replace(used.span, self.reference(column));
        }
        Some(())
    }

    fn replace(&mut self, span: Span, sql: String) {
        // A field or a subscript may follow, as in `(max(tags))[1]`.
        let is_wrapped = self.text.statement().is_symbol(span.start, "(");
        self.edits.replace(span, if is_wrapped { format!("({sql})") } else { sql });
        self.moved.push(span);
    }
}

/// Such an argument must stay where it is, to take its type from the aggregate.
fn is_constant_argument(argument: &Expr) -> bool {
    matches!(argument.kind, ExprKind::Value(_) | ExprKind::Null)
}
