//! Policies that use tables. One that provably needs only its own shard's rows stays as it is.
//!
//! In any other, each table and each call that needs other shards becomes a *look-up*: the router runs its query before
//! the statement, as the client, and stages the rows on the statement's shards. A policy whose look-up is not staged
//! raises an error, so it never judges by a part of the rows.

use foldhash::HashSet;

use super::{Adaptation, Edit, bytes, spliced};
use crate::build::misplaced_use;
use crate::changes::in_order;
use crate::code::{EffectSummary, Node, Proofs, Resolver};
use crate::rows::PolicyRow;
use crate::uses::Uses;
use crate::{Catalog, Function, Oid, Reach, Relation, RelationKind, TableColumn, Volatility, WriteCommand};
use shardwire_base::error::Error;
use shardwire_base::placement::{Distribution, HashFunction, Key};
use shardwire_sql::lexer::{OwnedStatement, Statement};
use shardwire_sql::parse::{self, Call, Expr, ExprKind, From, JoinKind, Part, Query, Table};
use shardwire_sql::quote;

const WRAPPER: &str = "shardwire.policy(";
const HINT: &str = "Write the look-up as a subquery of the policy, or give the function the row's shard key.";
const VERSION: &str = ", 'shardwire:";

/// How the policies of one table get their rows.
#[derive(Debug, Default, PartialEq)]
pub struct PolicyPlan {
    pub staged: Vec<StagedPolicy>,
    /// The policies that refuse the statements which they apply to.
    pub(crate) refusals: Vec<Error>,
    /// The `ALTER POLICY` statements that the shards lack, each with whether its policy was adapted before.
    pending: Vec<(String, bool)>,
}

#[derive(Debug, PartialEq)]
pub struct StagedPolicy {
    pub name: String,
    command: char,
    pub lookups: Vec<Lookup>,
}

#[derive(Debug, PartialEq)]
pub struct Lookup {
    pub id: String,
    pub sql: String,
    /// Its columns are those of a table's row. If not, it has one.
    pub is_row: bool,
}

impl PolicyPlan {
    pub fn is_installed(&self) -> bool {
        self.pending.is_empty()
    }
}

impl Relation {
    /// The error for a table whose policies lack what their [`PolicyPlan`] needs.
    pub fn policies_not_ready(&self) -> Error {
        Error::refused(
            format!(
                "a row security policy of {self} needs rows of other shards, and has not been made ready for the router"
            ),
            "Run ALTER POLICY through the router. The table must not be temporary.",
        )
    }
}

impl StagedPolicy {
    /// Whether it may apply to a statement that makes these changes to its table.
    pub fn covers(&self, commands: &[WriteCommand], locks_rows: bool) -> bool {
        match self.command {
            'a' => commands.contains(&WriteCommand::Insert),
            'w' => commands.contains(&WriteCommand::Update) || locks_rows,
            'd' => commands.contains(&WriteCommand::Delete),
            _ => true,
        }
    }
}

impl Catalog {
    /// Present if the table's policies use rows that not every one of its shards has.
    pub fn policy_plan(&self, table: Oid) -> Option<&PolicyPlan> {
        self.findings.get(&table)?.policies.as_ref()
    }

    /// The tables that have a policy with look-ups, in order.
    pub fn staged_policies(&self) -> impl Iterator<Item = (&Relation, &PolicyPlan)> {
        self.policy_plans().filter(|(_, plan)| !plan.staged.is_empty())
    }

    /// These relations, and those that they read with their caller's rights.
    pub fn read_as_caller(&self, mut pending: Vec<Oid>) -> HashSet<Oid> {
        let mut found = HashSet::default();
        while let Some(oid) = pending.pop() {
            let kind = self.relation_by_oid(oid).map(|view| &view.kind);
            if found.insert(oid) && matches!(kind, Some(RelationKind::View { security_invoker: true, .. })) {
                pending.extend(self.rows_of(oid).views.iter().flat_map(|view| &view.uses.relations));
            }
        }
        found
    }

    fn policy_plans(&self) -> impl Iterator<Item = (&Relation, &PolicyPlan)> {
        let tables = in_order(self.findings.keys().copied().collect()).into_iter();
        tables.filter_map(|oid| self.relation_by_oid(oid).zip(self.policy_plan(oid)))
    }

    /// Whether the shards store any policy with another expression than its user wrote.
    pub fn has_adapted_policies(&self) -> bool {
        self.relations().any(|table| self.rows_of(table.oid).policies.iter().any(PolicyRow::is_adapted))
    }

    /// A policy that `earlier` lacked the same for is left alone, since it may belong to another role.
    pub(super) fn policy_adaptations(&self, earlier: Option<&Self>) -> Vec<Adaptation> {
        let is_new = |table: &Relation| {
            earlier.is_none_or(|it| {
                it.versions.get(&table.oid) != self.versions.get(&table.oid)
                    || it.policy_plan(table.oid) != self.policy_plan(table.oid)
            })
        };
        let plans = self.policy_plans().filter(|(table, _)| !table.is_temporary() && is_new(table));
        let of_table = |(table, plan): (&Relation, &PolicyPlan)| {
            let adaptation = |(statement, is_update): &(String, bool)| Adaptation {
                function: "alter_policy",
                arguments: vec![statement.clone()],
                subject: format!("a policy of {table}"),
                is_update: *is_update,
            };
            plan.pending.iter().map(adaptation).collect::<Vec<_>>()
        };
        plans.flat_map(of_table).collect()
    }
}

impl PolicyRow {
    pub(crate) fn is_adapted(&self) -> bool {
        self.expressions.iter().flatten().any(|stored| stored.starts_with(WRAPPER))
    }
}

/// What a policy uses, apart from the router's functions in it.
pub fn own_uses(catalog: &Catalog, policy: &PolicyRow) -> Uses {
    let mut uses = policy.uses.clone();
    uses.functions.retain(|&oid| catalog.user.functions.by_oid(oid).is_none_or(|it| it.schema != "shardwire"));
    uses
}

pub fn plan_policies<'a>(catalog: &'a Catalog, oid: Oid, proofs: &mut Proofs<'a>) -> Option<PolicyPlan> {
    let table = catalog.relation_by_oid(oid).filter(|table| table.has_row_security)?;
    let (mut plan, mut is_needed) = (PolicyPlan::default(), false);
    for policy in &catalog.rows_of(oid).policies {
        let mut summary: EffectSummary = catalog.graph.total(Resolver(catalog).uses(&own_uses(catalog, policy)));
        // A policy stores nothing, so it may read the clock.
        summary.behavior.volatility = Volatility::Immutable;
        let (is_misplaced, uses_sharded) =
            (misplaced_use(table, &summary).is_some(), summary.behavior.reach.touches().sharded);
        is_needed |= is_misplaced || uses_sharded || policy.is_adapted();
        let mut staging = Staging { catalog, table, label: format!("policy \"{}\"", policy.name), lookups: Vec::new() };
        for (clause, stored) in ["USING", "WITH CHECK"].into_iter().zip(&policy.expressions) {
            let Some(stored) = stored else { continue };
            let (written, installed) = unwrapped(stored);
            let is_local = !is_misplaced && (!uses_sharded || proofs.prove_policy(table, written));
            let staged = if is_local { None } else { staging.rewrite(written, &mut plan.refusals) };
            let version = staged.as_deref().map(hash);
            if version.as_deref() != installed {
                let wrapped =
                    version.zip(staged).map(|(version, it)| format!("{WRAPPER}{written}{VERSION}{version}', {it})"));
                let (name, expression) = (quote::name(&policy.name), wrapped.as_deref().unwrap_or(written));
                let statement = format!("ALTER POLICY {name} ON {} {clause} ({expression})", table.sql());
                plan.pending.push((statement, installed.is_some()));
            }
        }
        if !staging.lookups.is_empty() {
            let (name, command) = (policy.name.clone(), policy.command);
            plan.staged.push(StagedPolicy { name, command, lookups: staging.lookups });
        }
    }
    is_needed.then_some(plan)
}

/// The expression as its user wrote it, and the version of what the shards evaluate instead.
fn unwrapped(stored: &str) -> (&str, Option<&str>) {
    let parts = stored.strip_prefix(WRAPPER).and_then(|rest| rest.rsplit_once(VERSION));
    parts.map_or((stored, None), |(written, rest)| (written, rest.split('\'').next()))
}

fn hash(text: &str) -> String {
    format!("{:016x}", HashFunction::SipHash.hash(&Key::Text(text.as_bytes().into())))
}

struct Staging<'a> {
    catalog: &'a Catalog,
    table: &'a Relation,
    label: String,
    lookups: Vec<Lookup>,
}

/// What a policy does that no look-up can stand for.
type Obstacle = String;

impl<'a> Staging<'a> {
    /// What the shards are to evaluate, if not the expression itself.
    fn rewrite(&mut self, written: &str, refusals: &mut Vec<Error>) -> Option<String> {
        const START: &str = "SELECT WHERE ";
        let known = self.lookups.len();
        let unreadable = || "has syntax that the router does not know".to_owned();
        let rewritten = OwnedStatement::new(&format!("{START}{written}")).map_err(|_| unreadable()).and_then(|owned| {
            let code = owned.statement();
            let edits = self.edits(&code, &parse::parse(&code).map_err(|_| unreadable())?)?;
            Ok((!edits.is_empty()).then(|| spliced(code.text, edits).split_off(START.len())))
        });
        rewritten.unwrap_or_else(|obstacle| {
            self.lookups.truncate(known);
            let message = format!("{} on {} {obstacle}", self.label, self.table);
            refusals.push(Error::refused(format!("{message}, so statements that it applies to are refused"), HINT));
            Some(format!("shardwire.refuse_policy({})", quote::literal(&message)))
        })
    }

    fn needs_others(&self, reach: Reach) -> bool {
        let is_at_home = self.table.distribution == Distribution::Unsharded;
        reach.touches().sharded
            || reach.touches().unsharded && !is_at_home
            || reach.writes.reference
            || reach.changes_schema
    }

    fn edits(&mut self, code: &Statement, whole: &Query) -> Result<Vec<Edit>, Obstacle> {
        let (catalog, mut edits) = (self.catalog, Vec::new());
        for query in Part::Query(whole).queries() {
            let Some(select) = query.select() else { continue };
            let conjuncts = select.filter.as_ref().map_or(&[][..], Expr::conjuncts);
            let mut pending: Vec<_> = select.from.iter().map(|from| (from, conjuncts)).collect();
            while let Some((from, conjuncts)) = pending.pop() {
                match from {
                    From::Table(table) => edits.extend(self.table(code, table, conjuncts, query)?),
                    From::Join(join) => {
                        // A condition on rows that a join may pad with NULLs cannot be applied early.
                        let unless =
                            |kind| if join.kind == kind || join.kind == JoinKind::Full { &[][..] } else { conjuncts };
                        pending.extend([(&join.left, unless(JoinKind::Right)), (&join.right, unless(JoinKind::Left))]);
                    }
                    From::Subquery { .. } | From::Functions { .. } => {}
                }
            }
        }
        for expr in Part::Query(whole).exprs() {
            match &expr.kind {
                ExprKind::Call(call) => edits.extend(self.call(code, call, expr, whole)?),
                ExprKind::Operator(name) => {
                    let mut operators = catalog.user.operators.named(name.rsplit('.').next().unwrap_or(name));
                    if operators.any(|operator| self.needs_others(operator.behavior.reach)) {
                        return Err(format!("uses operator {name}, which needs rows of other shards"));
                    }
                }
                _ => {}
            }
        }
        Ok(edits)
    }

    fn table(
        &mut self,
        code: &Statement,
        table: &Table,
        conjuncts: &[Expr],
        query: &Query,
    ) -> Result<Option<Edit>, Obstacle> {
        let catalog = self.catalog;
        let needs_others = |it: &&Relation| self.needs_others(catalog.graph.total(Node::Read(it.oid)).behavior.reach);
        let Some(relation) = self.relation(table).filter(needs_others) else { return Ok(None) };
        let renames = table.alias.as_ref().is_some_and(|alias| !alias.columns.is_empty());
        if renames || !table.sample.is_empty() || !query.locks.is_empty() {
            return Err(format!("locks, samples or renames the columns of {relation}, whose rows lie on other shards"));
        }
        let alias = alias_of(table);
        let tokens = || 0..code.tokens.len();
        let is_whole = tokens().any(|at| code.is_symbol(at, "*") && code.is_symbol(at.wrapping_sub(1), "."));
        // The role may lack the right to read other columns. A domain may forbid NULL.
        let column = |column: &TableColumn| {
            let is_named = tokens().any(|at| code.name(at).is_some_and(|name| name == column.name));
            let is_read = is_whole || is_named || catalog.base_type(column.type_oid) != column.type_oid;
            if is_read { quote::name(&column.name) } else { "NULL".into() }
        };
        let columns: Vec<_> = relation.columns.iter().map(column).collect();
        let own = conjuncts.iter().filter(|conjunct| self.is_about(conjunct, alias));
        let filter: Vec<_> =
            ["true"].into_iter().chain(own.map(|conjunct| code.slice(conjunct.span.range()))).collect();
        let (name, alias) = (code.slice(table.name_span.range()), quote::name(alias));
        let sql = format!("SELECT {} FROM {name} {alias} WHERE {}", columns.join(", "), filter.join(" AND "));
        let rows = self.staged(&format!("NULL::{}", relation.sql()), sql, true);
        Ok(bytes(code, table.span.range()).map(|old| (old, format!("{rows} {alias}"))))
    }

    fn call(&mut self, code: &Statement, call: &Call, expr: &Expr, whole: &Query) -> Result<Option<Edit>, Obstacle> {
        let (name, functions) = (&call.name.name, self.functions(call));
        let is_at_home = self.table.distribution == Distribution::Unsharded;
        let locks = |function: &&Function| function.effects.uses_advisory_locks() && !is_at_home;
        if !functions.iter().any(|function| self.needs_others(function.reach) || locks(function)) {
            return Ok(None);
        }
        if Part::Expr(expr).exprs().any(|part| matches!(part.kind, ExprKind::Column(..) | ExprKind::Star(..))) {
            return Err(format!("passes a column to function \"{name}\", which needs rows of other shards"));
        }
        if functions.iter().any(|function| !function.reach.writes.is_empty() || locks(function)) {
            return Err(format!("calls function \"{name}\" for each row, which may write or lock on other shards"));
        }
        let is_source =
            |from: &From| matches!(from, From::Functions { calls, .. } if calls.iter().any(|it| it.span == expr.span));
        let gives_rows = functions.iter().any(|it| it.returns_set) || Part::Query(whole).sources().any(is_source);
        let sql = format!("SELECT {}", code.slice(call.span.range()));
        let rows = self.staged(&format!("({sql} LIMIT 0)"), sql, false);
        // Without the `COALESCE`, `ANY` would take the subquery for its own.
        Ok(bytes(code, call.span.range())
            .map(|old| (old, if gives_rows { rows } else { format!("COALESCE((SELECT {rows}))") })))
    }

    /// Adds a look-up, and returns the call that gives its rows. `sample` is an expression of their type.
    fn staged(&mut self, sample: &str, sql: String, is_row: bool) -> String {
        let (id, label) = (hash(&sql), quote::literal(&format!("{} on {}", self.label, self.table)));
        let rows =
            format!("shardwire.staged_rows({sample}, (SELECT shardwire.staged_lookup('{id}', CURRENT_USER, {label})))");
        self.lookups.push(Lookup { id, sql, is_row });
        rows
    }

    /// Whether a condition uses no rows from outside itself but those of this table, and may be evaluated once more.
    fn is_about(&self, condition: &Expr, alias: &str) -> bool {
        let inner: Vec<&Table> = Part::Expr(condition).tables().collect();
        let is_known = |name: &String| name == alias || inner.iter().any(|table| alias_of(table) == name);
        let varies = |function: &&Function| {
            let behavior = if function.is_built_in() { function.behavior() } else { self.summary(function).behavior };
            behavior.volatility == Volatility::Volatile || !behavior.reach.writes.is_empty()
        };
        inner.iter().all(|table| self.relation(table).is_some())
            && Part::Expr(condition).exprs().all(|expr| match &expr.kind {
                ExprKind::Column(path, _) => matches!(&path[..], [table, _] if is_known(table)),
                ExprKind::Star(path, _) => path.iter().all(is_known),
                ExprKind::Call(call) => !self.functions(call).iter().any(varies),
                _ => true,
            })
    }

    fn summary(&self, function: &Function) -> EffectSummary {
        self.catalog.graph.total(Node::Call(function.oid))
    }

    /// Postgres prints every name outside `pg_catalog` with its schema.
    fn relation(&self, table: &Table) -> Option<&'a Relation> {
        self.catalog.relation(table.name.schema.as_deref(), &table.name.name, &[])
    }

    fn functions(&self, call: &Call) -> Vec<&'a Function> {
        self.catalog.functions(call.name.schema.as_deref(), &call.name.name, &[])
    }
}

fn alias_of(table: &Table) -> &str {
    table.alias.as_ref().and_then(|alias| alias.name.as_ref()).unwrap_or(&table.name.name)
}
