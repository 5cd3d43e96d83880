//! Makes the calls in an expression that refers to no row, and puts their results in their place.
//!
//! Calls are made from left to right, and only in the parts of `CASE`, `COALESCE`, `AND` and `OR` that Postgres reaches.

use foldhash::HashMap;
use futures_util::future::BoxFuture;

use super::calls::{Calls, Site};
use crate::routine::bound_sql::{from_text, type_sql};
use crate::routine::machine::Machine;
use crate::routine::value::{DataType, Row, Table, Value};
use crate::routine::{Arguments, BoundSql, RoutineState};
use shardwire_base::error::{Error, Result};
use shardwire_base::type_oid;
use shardwire_catalog::{Catalog, Oid};
use shardwire_planner::Edits;
use shardwire_sql::lexer::Kind;
use shardwire_sql::parse::{Expr, ExprKind, Span, Sublink};

/// The results of repeatable calls are kept for one statement, if they are few and small.
const MOST_KEPT_RESULTS: usize = 10_000;
const MOST_KEPT_BYTES: usize = 1000;

/// A statement in which parts are being replaced by values.
pub struct Draft<'c> {
    pub calls: &'c Calls,
    pub arguments: Arguments,
    pub edits: Edits,
    /// The functions that have run, and the tables that the statement itself has written.
    pub writers: Vec<Oid>,
    writes_before: u64,
    /// By the text of the call, and its arguments.
    results: HashMap<(&'c str, Row), Value>,
    /// The sets of the present row, by the text of the call. Postgres computes equal ones in a select list once.
    pub sets: HashMap<&'c str, Vec<Value>>,
}

impl<'c> Draft<'c> {
    pub fn new(calls: &'c Calls, state: &RoutineState) -> Self {
        let (arguments, edits) = (calls.arguments.clone(), Edits::default());
        Self {
            calls,
            arguments,
            edits,
            writers: Vec::new(),
            writes_before: state.writes,
            results: HashMap::default(),
            sets: HashMap::default(),
        }
    }

    /// Undoes the replacements, for the next row.
    pub fn clear(&mut self) {
        self.sets.clear();
        (self.arguments, self.edits) = (self.calls.arguments.clone(), Edits::default());
    }

    pub fn sql(&self, span: Span) -> String {
        self.edits.apply_to(&self.calls.statement(), span)
    }

    pub fn statement(&self) -> BoundSql {
        self.arguments.with(self.sql(Span::new(0, self.calls.statement().tokens.len())))
    }

    /// Keeps parentheses, which may belong to the syntax around them.
    pub fn replace(&mut self, span: Span, sql: String) {
        let has_parentheses = self.calls.statement().is_symbol(span.start, "(");
        self.edits.replace(span, if has_parentheses { format!("({sql})") } else { sql });
    }

    pub fn put(&mut self, span: Span, value: &Value, catalog: &Catalog) -> Result<()> {
        self.arguments.value(value, catalog).map(|sql| self.replace(span, sql))
    }

    /// The value of these tokens, if they have been replaced by one.
    pub fn known(&self, span: Span) -> Option<Value> {
        let sql = self.sql(span);
        let inner = sql.strip_prefix('(').and_then(|rest| rest.strip_suffix(')'));
        self.arguments.known(&sql).or_else(|| self.arguments.known(inner?)).cloned()
    }

    /// Replaces the calls in a part that is not reached.
    fn skip(&mut self, expr: &Expr, catalog: &Catalog) -> Result<()> {
        for site in self.calls.within(expr.span) {
            self.edits.replace(
                site.span,
                format!("CAST(NULL AS {})", type_sql(catalog.base_type(site.binding.result.oid), catalog)?),
            );
        }
        Ok(())
    }
}

impl Machine<'_> {
    /// Refuses to go on if these tables or functions would show what the statement has written. In Postgres they are
    /// read as they were when it began.
    pub(super) fn check_unseen(&mut self, draft: &Draft, readers: &[Oid]) -> Result<()> {
        if self.host.state().writes == draft.writes_before || !self.catalog().may_see_writes(readers, &draft.writers) {
            return Ok(());
        }
        Err(Error::refused(
            "a statement that calls a routine which needs several shards cannot also read the tables that it changes",
            "Make the change in one statement, and read the tables in the next.",
        ))
    }

    pub(super) fn reduce<'a>(&'a mut self, draft: &'a mut Draft<'_>, expr: &'a Expr) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let (calls, catalog) = (draft.calls, self.catalog());
            if !calls.has_any(expr.span) {
                return Ok(());
            }
            self.check_depth()?;
            if let Some(site) = calls.site(expr) {
                let table = self.call_site(draft, expr, site).await?;
                if !site.definition().returns_set {
                    return draft.put(site.span, &table.value(), &catalog);
                }
                let texts = draft.arguments.array(table.rows.iter().map(|row| row.first()?.as_deref()));
                let sql = from_text(&format!("pg_catalog.unnest({texts})"), &site.binding.result, &catalog)?;
                draft.edits.replace(site.span, format!("({sql})"));
                return Ok(());
            }
            match (&expr.kind, &expr.args[..]) {
                (ExprKind::And | ExprKind::Or, parts) => Box::pin(self.reduce_until(draft, expr, parts)).await,
                (ExprKind::Call(call), parts) if call.name.is_built_in("coalesce") => {
                    Box::pin(self.reduce_until(draft, expr, parts)).await
                }
                (ExprKind::Case { has_else }, parts) => Box::pin(self.reduce_case(draft, parts, *has_else)).await,
                (ExprKind::Field(Some(name)), [record])
                    if calls.site(record).is_some_and(|it| it.binding.result.is_anonymous()) =>
                {
                    Box::pin(self.reduce_field(draft, expr, record, name)).await
                }
                _ => {
                    for child in expr.children().collect::<Vec<_>>() {
                        self.reduce(draft, child).await?;
                    }
                    Box::pin(self.reduce_subquery(draft, expr)).await
                }
            }
        })
    }

    /// Postgres cannot select a field of a record that the router has made.
    async fn reduce_field(&mut self, draft: &mut Draft<'_>, expr: &Expr, record: &Expr, name: &str) -> Result<()> {
        let (Some(site), catalog) = (draft.calls.site(record), self.catalog()) else { return Ok(()) };
        let table = self.call_site(draft, record, site).await?;
        let field = table.value().field(name).ok_or_else(crate::routine::bound_sql::unknown_record)?;
        if !site.definition().returns_set {
            return draft.put(expr.span, &field, &catalog);
        }
        let texts: Vec<_> = table.values().map(|value| value.field(name)?.text).collect();
        let texts = draft.arguments.array(texts.iter().map(Option::as_deref));
        from_text(&format!("pg_catalog.unnest({texts})"), &field.data_type, &catalog)
            .map(|sql| draft.replace(expr.span, sql))
    }

    async fn reduce_subquery(&mut self, draft: &mut Draft<'_>, expr: &Expr) -> Result<()> {
        let (calls, catalog) = (draft.calls, self.catalog());
        let ExprKind::Subquery(sublink, query) = &expr.kind else { return Ok(()) };
        if calls.has_any(query.span) {
            let readers = calls.readers(self.txn(), |span| query.span.contains(span));
            self.check_unseen(draft, &readers)?;
            if let Some(select) = query.select().filter(|it| *sublink == Sublink::Exists && it.group.is_none()) {
                // Postgres drops the select list, unless that decides how many rows there are.
                let txn = &*self.txn();
                if !select.items.iter().any(|item| item.expr.any(&|part| super::calls::returns_set(part, txn))) {
                    select.items.iter().try_for_each(|item| draft.skip(&item.expr, &catalog))?;
                }
            }
            let table =
                self.run(&draft.arguments.with(draft.sql(query.span)), (*sublink == Sublink::Exists).into()).await?;
            draft.writers.extend(calls.within(query.span).iter().map(|site| site.definition().oid));
            let sql = draft.arguments.table(&table, &catalog)?;
            draft.replace(query.span, sql);
        }
        Ok(())
    }

    /// Replaces a part by its value, so that it is computed once. A literal stays, since its type may be open.
    async fn settle(&mut self, draft: &mut Draft<'_>, expr: &Expr) -> Result<Value> {
        self.reduce(draft, expr).await?;
        if let Some(value) = draft.known(expr.span) {
            return Ok(value);
        }
        let value = self.run(&draft.arguments.with(format!("SELECT {}", draft.sql(expr.span))), 0).await?.value();
        if !matches!(expr.kind, ExprKind::Value(_) | ExprKind::Null) {
            draft.put(expr.span, &value, &self.catalog())?;
        }
        Ok(value)
    }

    /// `AND`, `OR` and `COALESCE` stop at the first part that decides.
    async fn reduce_until(&mut self, draft: &mut Draft<'_>, expr: &Expr, parts: &[Expr]) -> Result<()> {
        let mut is_decided = false;
        for part in parts {
            if is_decided {
                draft.skip(part, &self.catalog())?;
            } else if !draft.calls.has_any(Span::new(part.span.end, expr.span.end)) {
                self.reduce(draft, part).await?;
            } else {
                is_decided = match (&expr.kind, self.settle(draft, part).await?.text.as_deref()) {
                    (ExprKind::And, text) => text == Some("f"),
                    (ExprKind::Or, text) => text == Some("t"),
                    (_, text) => text.is_some(),
                };
            }
        }
        Ok(())
    }

    async fn reduce_case(&mut self, draft: &mut Draft<'_>, parts: &[Expr], has_else: bool) -> Result<()> {
        let (parts, otherwise) = parts.split_at(parts.len().saturating_sub(has_else.into()));
        let (subject, arms) = parts.split_at(parts.len() % 2);
        if let Some(subject) = subject.first() {
            self.settle(draft, subject).await?;
        }
        let mut is_decided = false;
        for arm in arms.chunks_exact(2) {
            if is_decided {
                arm.iter().try_for_each(|part| draft.skip(part, &self.catalog()))?;
                continue;
            }
            is_decided = self.settle(draft, &arm[0]).await?.is_true();
            if let Some(subject) = subject.first() {
                let test = format!("SELECT ({}) = ({})", draft.sql(subject.span), draft.sql(arm[0].span));
                is_decided = self.run(&draft.arguments.with(test), 0).await?.value().is_true();
            }
            if is_decided { self.reduce(draft, &arm[1]).await? } else { draft.skip(&arm[1], &self.catalog())? }
        }
        match otherwise.first() {
            Some(otherwise) if is_decided => draft.skip(otherwise, &self.catalog()),
            Some(otherwise) => self.reduce(draft, otherwise).await,
            None => Ok(()),
        }
    }

    /// Computes a call's arguments, and makes it.
    pub(super) async fn call_site(&mut self, draft: &mut Draft<'_>, expr: &Expr, site: &Site) -> Result<Table> {
        let text = draft.calls.statement().slice(site.span.range());
        if let Some(values) = draft.sets.get(text) {
            let mut table =
                self.result_of(site.definition(), values.first().map_or(&site.binding.result, |it| &it.data_type));
            return values.iter().try_for_each(|value| table.push(vec![value.text.clone()])).map(|()| table);
        }
        for argument in &expr.args {
            self.reduce(draft, argument).await?;
        }
        let (values, definition) = (Box::pin(self.argument_values(draft, site)).await?, site.definition());
        if !definition.is_volatile {
            self.check_unseen(draft, &[definition.oid])?;
        }
        let is_small =
            |texts: &[Option<String>]| texts.iter().flatten().map(String::len).sum::<usize>() <= MOST_KEPT_BYTES;
        let key = (text, values.iter().map(|value| value.text.clone()).collect::<Row>());
        let is_kept = !definition.is_volatile && !definition.returns_set && is_small(&key.1);
        if let Some(value) = draft.results.get(&key) {
            let mut table = self.result_of(definition, &value.data_type);
            return table.push(vec![value.text.clone()]).map(|()| table);
        }
        let table = self.invoke(&site.binding, values).await?;
        if !site.is_repeatable && !draft.writers.contains(&definition.oid) {
            draft.writers.push(definition.oid);
        }
        if is_kept && draft.results.len() < MOST_KEPT_RESULTS && table.rows.iter().all(|row| is_small(row)) {
            draft.results.insert(key, table.value());
        }
        if definition.returns_set {
            draft.sets.insert(text, table.values().collect());
        }
        Ok(table)
    }

    async fn argument_values(&mut self, draft: &Draft<'_>, site: &Site) -> Result<Vec<Value>> {
        let (catalog, statement, overload) = (self.catalog(), draft.calls.statement(), &site.binding.overload);
        let (mut values, mut asked) = (Vec::new(), Vec::new());
        for ((&span, &oid), &position) in
            site.arguments.iter().zip(&site.binding.argument_types).zip(&overload.positions)
        {
            let is_text = span.end == span.start + 1 && statement.kind(span.start) == Some(Kind::String);
            let text =
                statement.string(span.start).filter(|_| is_text && matches!(oid, type_oid::TEXT | type_oid::VARCHAR));
            let value = match overload.definition.parameters.get(position).is_some_and(|parameter| parameter.is_input) {
                true => draft.known(span).or(text.map(|bytes| Value::new(oid, String::from_utf8_lossy(&bytes)))),
                false => Some(Value::null(DataType::of(oid))),
            };
            if value.is_none() {
                asked.push(cast_argument(&draft.sql(span), oid, &catalog)?);
            }
            values.push(value);
        }
        let mut computed = Vec::new().into_iter();
        if !asked.is_empty() {
            let mut table = self.run(&draft.arguments.with(format!("SELECT {}", asked.join(", "))), 0).await?;
            let (Some(row), true) = (table.rows.pop(), table.rows.is_empty()) else {
                let message =
                    format!("{} needs several shards, and is given a set as an argument", site.definition().title);
                return Err(Error::refused(message, "Call the function that returns the set in FROM."));
            };
            computed = Value::all_of(&table.columns, row).into_iter();
        }
        Ok(values.into_iter().filter_map(|value| value.or_else(|| computed.next())).collect())
    }
}

/// A cast to a domain could cut a string short, so the value is brought only to the type under it.
pub fn cast_argument(sql: &str, oid: Oid, catalog: &Catalog) -> Result<String> {
    match oid {
        type_oid::RECORD => Ok(format!("COALESCE({sql})")),
        _ => Ok(format!("({sql})::{}", type_sql(catalog.base_type(oid), catalog)?)),
    }
}
