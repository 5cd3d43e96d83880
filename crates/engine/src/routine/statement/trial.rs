//! Runs a statement whose calls depend on rows anywhere in it, such as in `WHERE`, in a join or in an aggregate.
//!
//! Each call becomes a look-up among the results that are known, which reports the arguments that it lacks and gives
//! NULL. The statement is then undone, those calls are made, and it runs again, until nothing was lacking. Calls that
//! have effects are counted, and the run that stands must have used each exactly once.

use bytes::Bytes;
use foldhash::{HashMap, HashSet};
use serde_json::{Map, Value as Json, json};

use super::calls::{Calls, Site, apply_alias, functions, ordinality, varies};
use super::expression::{Draft, cast_argument};
use super::items::sees_own_rows;
use crate::budget::Budget;
use crate::routine::bound_sql::{from_text, list, record_of};
use crate::routine::machine::Machine;
use crate::routine::value::{DataType, Field, Table, Value, record_fields};
use crate::routine::{BoundSql, Reading};
use shardwire_base::error::{Error, Result};
use shardwire_base::type_oid;
use shardwire_base::wire::{HEADER_BYTES, Parameter};
use shardwire_catalog::Catalog;
use shardwire_sql::parse::{Action, ExprKind, From, Span, Sublink};

const MOST_RUNS: usize = 1000;
/// The code of the notices by which `shardwire.call` reports a key.
const REPORT: &str = "SW001";

/// The results of the calls that have been made, by their keys.
struct Results {
    rows: Map<String, Json>,
    /// The errors of repeatable calls, which count only if the run that stands reaches them.
    errors: HashMap<String, Error>,
    budget: Budget,
}

impl Machine<'_> {
    /// `reads_no_row` says that the calls which depend on rows will not be reached.
    pub(super) async fn run_by_trial(&mut self, calls: &Calls, reads_no_row: bool) -> Result<Table> {
        let (catalog, mut draft) = (self.catalog(), Draft::new(calls, self.host.state()));
        let has_effects = calls.sites.iter().any(|site| !site.is_repeatable);
        self.check_trial(calls, has_effects && !reads_no_row)?;
        let first = draft.arguments.values.len();
        let given = [type_oid::TEXT; 2].map(|oid| draft.arguments.text(oid, None));
        replace_calls(&mut draft, &given, has_effects, &catalog)?;
        let mut queries = Vec::from_iter([Some(draft.statement()), rows_to_update(&draft)].into_iter().flatten());
        let mut results = Results { rows: Map::new(), errors: HashMap::default(), budget: Budget::new(self.txn()) };
        // Equal keys are told apart by numbers, and then by backends, since a query without tables may change its shard.
        let (mut run_prefix, mut prefixes) = (None, ["", "-"].into_iter());
        for _ in 0..MOST_RUNS {
            let is_final = queries.len() == 1;
            let Some(query) = queries.last_mut() else { break };
            query.arguments.values[first] = Parameter::text(serde_json::to_string(&results.rows).unwrap_or_default());
            if let Some(prefix) = run_prefix {
                query.arguments.values[first + 1] = Parameter::text(format!("{prefix}{}", self.txn().next_serial()));
            }
            let mut notices = Vec::new();
            self.txn().begin_subtransaction();
            let outcome = self.open(query, Reading { notices: Some(&mut notices), ..Reading::default() }).await;
            let used = take_reports(&mut notices);
            let mut missing: Vec<_> = used
                .iter()
                .filter(|key| !results.rows.contains_key(*key) && !results.errors.contains_key(*key))
                .collect();
            let failed = used.iter().find_map(|key| results.errors.get(key)).filter(|_| missing.is_empty());
            if missing.is_empty() && is_final && failed.is_none() {
                notices.iter().for_each(|notice| self.host.parts().1.out().extend_from_slice(notice));
                let batch = self.end_subtransaction(outcome).await??;
                let table = self.table_of(&batch)?;
                return self.check_final_run(calls, &table, has_effects.then_some((&used, &results))).map(|()| table);
            }
            match outcome {
                Ok(_) => self.roll_back_subtransaction().await?,
                failure => drop(self.end_subtransaction(failure).await?),
            }
            if let Some(error) = failed.filter(|_| is_final) {
                return Err(error.clone());
            }
            let mut seen = HashSet::default();
            missing.retain(|key| seen.insert(*key));
            if missing.is_empty() {
                queries.pop();
            } else if has_effects && prefixes.len() > 0 && used.iter().collect::<HashSet<_>>().len() < used.len() {
                run_prefix = prefixes.next();
            } else {
                // The result of one call may decide whether the next is made at all.
                missing.truncate(if has_effects && calls.sites.len() > 1 { 1 } else { usize::MAX });
                for key in missing {
                    self.make_call(&mut draft, key, &mut results).await?;
                }
            }
        }
        Err(unsupported(calls, "in a place where its arguments do not settle"))
    }

    fn check_trial(&mut self, calls: &Calls, has_effects: bool) -> Result<()> {
        let txn = &*self.txn();
        let may_stop_early = calls.root().queries().any(|query| query.limit.is_set() && calls.has_any(query.span))
            || calls.root().exprs().any(|expr| {
                matches!(&expr.kind, ExprKind::Subquery(Sublink::Exists | Sublink::In | Sublink::Quantified, it) if calls.has_any(it.span))
            });
        if has_effects && may_stop_early {
            return Err(unsupported(calls, "under a LIMIT or an EXISTS, where it would run for too many rows"));
        }
        let mut sets = calls.sites.iter().filter(|site| site.definition().returns_set && !site.is_repeatable);
        let mut seen = HashSet::default();
        if !sets.all(|site| seen.insert(calls.statement().slice(site.span.range()))) {
            return Err(unsupported(calls, "twice for the same set"));
        }
        let lasts = |expr| functions(expr, txn).iter().any(|it| it.effects.session_lock || it.effects.hidden_state);
        if calls.root().exprs().any(|expr| calls.site(expr).is_none() && lasts(expr)) {
            return Err(unsupported(calls, "beside a function whose effect no rollback undoes"));
        }
        let mut arguments = calls.root().exprs().filter(|expr| calls.site(expr).is_some()).flat_map(|call| &call.args);
        if arguments.any(|argument| argument.any(&|part| calls.site(part).is_none() && varies(part, txn))) {
            return Err(unsupported(calls, "with a volatile argument in this place"));
        }
        Ok(())
    }

    fn check_final_run(
        &mut self,
        calls: &Calls,
        table: &Table,
        counted: Option<(&Vec<String>, &Results)>,
    ) -> Result<()> {
        if let Some((used, results)) = counted {
            let has_effects = |key: &&String| site_of(calls, key).is_some_and(|(site, _)| !site.is_repeatable);
            let (mut used, mut made) = (
                Vec::from_iter(used.iter().filter(has_effects)),
                Vec::from_iter(results.rows.keys().filter(has_effects)),
            );
            used.sort_unstable();
            made.sort_unstable();
            if used != made {
                return Err(unsupported(calls, "for rows that changed while it ran"));
            }
        }
        let writes = calls.root().changes().count();
        self.host.state().writes += writes as u64;
        let is_late =
            calls.root().changes().flat_map(|change| &change.returning).any(|item| calls.has_any(item.expr.span));
        let is_lone_row = table.row_count() <= 1 && calls.tree.change().is_some() && writes == 1 && !is_late;
        if !is_lone_row && self.calls_read_targets(calls) { Err(sees_own_rows()) } else { Ok(()) }
    }

    async fn make_call(&mut self, draft: &mut Draft<'_>, key: &str, results: &mut Results) -> Result<()> {
        self.check_interrupts().await?;
        let (site, texts) =
            site_of(draft.calls, key).ok_or_else(|| Error::protocol("a shard reported an unknown call"))?;
        let catalog = self.catalog();
        let types = site.binding.argument_types.iter().map(|&oid| DataType::of(catalog.base_type(oid)));
        let values = types.zip(record_fields(texts)).map(|(data_type, text)| Value { data_type, text }).collect();
        let outcome = if site.is_repeatable {
            self.txn().begin_subtransaction();
            let outcome = self.invoke(&site.binding, values).await;
            self.end_subtransaction(outcome).await?
        } else {
            let table = self.invoke(&site.binding, values).await?;
            draft.writers =
                draft.calls.sites.iter().filter(|it| !it.is_repeatable).map(|it| it.definition().oid).collect();
            let readers = draft.calls.readers(self.txn(), |_| true);
            self.check_unseen(draft, &readers).map(|()| Ok(table))?
        };
        match outcome {
            Ok(table) => {
                let fields = |value: &Value| value.fields().into_iter().map(|field| field.text).collect::<Vec<_>>();
                let row = |value: Value| {
                    if value.data_type.fields.is_some() {
                        json!([value.text, fields(&value)])
                    } else {
                        json!([value.text])
                    }
                };
                let rows = Json::from_iter(table.values().map(row));
                results.budget.charge(2 * (key.len() + rows.to_string().len()))?;
                results.rows.insert(key.to_owned(), rows);
            }
            Err(error) => {
                results.budget.charge(key.len() + error.fields().map(|(_, text)| text.len()).sum::<usize>())?;
                results.errors.insert(key.to_owned(), error);
            }
        }
        Ok(())
    }
}

/// A key is a call's position and its arguments as a record, after its number if calls are numbered.
fn site_of<'a>(calls: &'a Calls, key: &'a str) -> Option<(&'a Site, &'a str)> {
    let (before, arguments) = key.split_at_checked(key.find('(')?)?;
    Some((calls.sites.get(before.rsplit(' ').next()?.parse::<usize>().ok()?)?, arguments))
}

/// Removes the reports from a run's notices, and returns their keys.
fn take_reports(notices: &mut Vec<Bytes>) -> Vec<String> {
    let mut keys = Vec::new();
    notices.retain(|frame| {
        let notice = Error::from_body(frame.get(HEADER_BYTES..).unwrap_or_default());
        keys.extend((notice.code() == REPORT).then(|| notice.message().into_owned()));
        notice.code() != REPORT
    });
    keys
}

/// `given` are the parameters that hold the results, and the number of the run.
fn replace_calls(draft: &mut Draft, [results, run]: &[String; 2], has_effects: bool, catalog: &Catalog) -> Result<()> {
    let (calls, statement) = (draft.calls, draft.calls.statement());
    calls.keep_names(&mut draft.edits, &[]);
    // Inner calls come first, since an outer one copies its arguments.
    for site in calls.sites.iter().rev() {
        // Calls of one routine share their results, which also keeps equal expressions equal for `GROUP BY`.
        let is_alike = |other: &Site| {
            let (own, other) = (&site.binding, &other.binding);
            (own.overload.definition.oid, &own.overload.positions, &own.argument_types, &own.result)
                == (other.overload.definition.oid, &other.overload.positions, &other.argument_types, &other.result)
        };
        let arguments = site.arguments.iter().zip(&site.binding.argument_types);
        let arguments =
            arguments.map(|(&span, &oid)| cast_argument(&draft.sql(span), oid, catalog)).collect::<Result<Vec<_>>>()?;
        let number = calls.sites.iter().position(is_alike).unwrap_or(0);
        let key = format!("pg_catalog.textcat('{number}', ROW({})::pg_catalog.text)", arguments.join(", "));
        let rows = match has_effects {
            true => format!("shardwire.counted_call({key}, {results}::pg_catalog.jsonb, {run})"),
            false => format!("shardwire.call({key}, {results}::pg_catalog.jsonb)"),
        };
        let (result, each) = (&site.binding.result, format!("pg_catalog.jsonb_array_elements({rows})"));
        let is_own = |from: &&From| matches!(from, From::Functions { calls, .. } if calls.iter().any(|call| call.span == site.span));
        if let Some(From::Functions { calls: members, alias, span }) = calls.root().sources().find(is_own) {
            if members.len() > 1 {
                return Err(unsupported(calls, "in ROWS FROM beside other functions"));
            }
            let mut columns = site.columns(alias.as_ref());
            let mut items = if result.fields.is_some() {
                fields(&columns, catalog)?
            } else {
                vec![from_text("r.v ->> 0", result, catalog)?]
            };
            items.extend(ordinality(&statement, *span).map(|_| "r.n".to_owned()));
            columns.extend(ordinality(&statement, *span));
            let name = apply_alias(&mut columns, alias.as_ref(), site);
            let items = list(items.into_iter().zip(columns.iter().map(|column| column.name.as_str())).collect());
            let lateral = if statement.is_word(span.start.wrapping_sub(1), "lateral") { "" } else { "LATERAL" };
            draft.edits.replace(
                *span,
                format!("{lateral} (SELECT {items} FROM {each} WITH ORDINALITY AS r (v, n)) AS {name}"),
            );
            continue;
        }
        let selected = calls.root().exprs().find_map(|expr| match (&expr.kind, &expr.args[..]) {
            (ExprKind::Field(Some(name)), [record])
                if result.is_anonymous() && calls.site(record).is_some_and(|it| it.span == site.span) =>
            {
                Some((expr.span, result.field_list().iter().enumerate().find(|(_, field)| field.name == *name)?))
            }
            _ => None,
        });
        let row = if site.definition().returns_set { each.clone() } else { format!("{rows} -> 0") };
        let (span, sql): (Span, _) = match (selected, &result.fields) {
            (Some((span, (at, field))), _) => {
                (span, from_text(&format!("{row} -> 1 ->> {at}"), &field.data_type, catalog)?)
            }
            (None, Some(columns)) if result.is_anonymous() && !site.definition().returns_set => {
                let items =
                    fields(columns, catalog)?.into_iter().zip(columns.iter().map(|column| column.name.as_str()));
                (site.span, record_of(items.collect(), &format!("FROM {each} AS r (v) WHERE r.v ->> 0 IS NOT NULL")))
            }
            _ => (site.span, from_text(&format!("{row} ->> 0"), result, catalog)?),
        };
        draft.edits.replace(span, format!("({sql})"));
    }
    Ok(())
}

/// SQL for each field of the result row `r.v`.
fn fields(columns: &[Field], catalog: &Catalog) -> Result<Vec<String>> {
    columns
        .iter()
        .enumerate()
        .map(|(at, column)| from_text(&format!("r.v -> 1 ->> {at}"), &column.data_type, catalog))
        .collect()
}

/// A query that makes the same calls as an `UPDATE`. The `UPDATE` itself would stop at the first NULL that a column
/// does not take, and so report one call in each run.
fn rows_to_update(draft: &Draft) -> Option<BoundSql> {
    let (calls, statement) = (draft.calls, draft.calls.statement());
    let change = calls.tree.change().filter(|change| calls.tree.with.is_none() && change.clauses.cursor.is_none())?;
    let Action::Update { set, .. } = &change.action else { return None };
    let computed = set.iter().filter(|assignment| calls.has_any(assignment.value.span));
    let values: Vec<_> =
        computed.map(|it| (it.columns.len() == 1).then(|| draft.sql(it.value.span))).collect::<Option<_>>()?;
    let end = change.clauses.returning;
    let start = (set.last()?.value.span.end..end).find(|&at| statement.is_any(at, "from where")).unwrap_or(end);
    let rest = match statement.is_word(start, "from") {
        true => format!(", {}", draft.sql(Span::new(start + 1, end))),
        false => draft.sql(Span::new(start, end)),
    };
    Some(draft.arguments.with(format!("SELECT {} FROM {} {rest}", values.join(", "), draft.sql(change.target.span))))
}

fn unsupported(calls: &Calls, place: &str) -> Error {
    let site = calls.sites.iter().find(|site| !site.is_repeatable).or(calls.sites.first());
    let name = site.map_or("", |site| &site.definition().title);
    Error::refused(
        format!("function {name} needs several shards, and is called {place}"),
        "Call it in the select list of a subquery, and use its result outside.",
    )
}
