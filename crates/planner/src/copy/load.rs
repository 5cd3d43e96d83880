//! `COPY FROM`: where its rows go, and which omitted columns the router must fill in before they can.

use super::{Format, Options, check_is_on_client, data_columns};
use crate::key_column::{KeyColumn, base_type_sql};
use crate::write::Copies;
use crate::write_target::{catalog_write_refusal, needs_home, reads_clock, recall_refusal};
use crate::{Context, Outline, shard_list};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{Distribution, ShardId, ShardMap, ShardSet};
use shardwire_catalog::{Effects, Generated, Oid, Relation, RelationKind, TableColumn, Volatility, WriteCommand};
use shardwire_sql::lexer::Statement;
use shardwire_sql::parse::Name;
use shardwire_sql::quote;
use shardwire_sql::utility::Copy;

#[derive(Debug)]
pub struct CopyIn {
    pub table: String,
    pub sql: String,
    pub options: Options,
    /// Of the columns that the shards get: those of `fill`, then the client's.
    pub types: Vec<Oid>,
    pub placement: Placement,
    pub fill: Fill,
    pub effects: Effects,
    /// For a table of the home shard whose defaults read the clock: the plan for when another shard has the
    /// transaction's time.
    pub with_given_clock: Option<Result<Box<CopyIn>>>,
}

#[derive(Debug)]
pub enum Placement {
    Home,
    Everywhere(Copies),
    ByKey(KeyField),
}

#[derive(Debug)]
pub struct KeyField {
    pub column: KeyColumn,
    /// Among the columns that the shards get.
    pub position: usize,
}

/// Omitted columns whose defaults the home shard computes. Their values go before the client's in each row.
#[derive(Debug, Default)]
pub struct Fill {
    pub names: Vec<String>,
    /// Gives `$1` rows of values.
    pub sql: String,
    /// Whether each row needs values of its own.
    pub is_volatile: bool,
}

pub(super) fn effects(table: &Relation) -> Effects {
    let mut effects = table.on_write(WriteCommand::Insert).effects.clone();
    table.columns.iter().for_each(|column| effects.merge(&column.default_behavior.effects));
    effects.temporary |= table.is_temporary();
    effects
}

pub(super) fn plan(
    statement: &Statement,
    copy: &Copy,
    table: Option<&Relation>,
    listed: Option<&[String]>,
    options: Options,
    context: &Context,
) -> Result<CopyIn> {
    let mut plan = CopyIn {
        table: table.map(|table| table.name.clone()).unwrap_or_default(),
        sql: statement.sql().to_owned(),
        options,
        types: Vec::new(),
        placement: Placement::Home,
        fill: Fill::default(),
        effects: table.map(effects).unwrap_or_default(),
        with_given_clock: None,
    };
    if let Some(refusal) = table.and_then(catalog_write_refusal).filter(|_| context.map.shard_count() > 1) {
        return Err(refusal);
    }
    let Some(table) = table else { return Ok(plan) };
    if table.distribution != Distribution::Unsharded {
        return plan_rows(plan, statement, copy, table, listed, context);
    }
    check_view(table)?;
    let is_omitted = |column: &&TableColumn| listed.is_some_and(|listed| !listed.contains(&column.name));
    if table.columns.iter().filter(is_omitted).any(reads_clock) {
        let (table_name, sql, effects) = (plan.table.clone(), plan.sql.clone(), plan.effects.clone());
        let (options, types, placement, fill) =
            (Options::new(&copy.options)?, Vec::new(), Placement::Home, Fill::default());
        let start = CopyIn { table: table_name, sql, options, types, placement, fill, effects, with_given_clock: None };
        plan.with_given_clock = Some(plan_rows(start, statement, copy, table, listed, context).map(Box::new));
    }
    Ok(plan)
}

/// Completes a plan for which the router must read the rows.
fn plan_rows(
    mut plan: CopyIn,
    statement: &Statement,
    copy: &Copy,
    table: &Relation,
    listed: Option<&[String]>,
    context: &Context,
) -> Result<CopyIn> {
    check_is_on_client(copy)?;
    if let Some(option) = plan.options.needs_one_server {
        return Err(Error::refused(
            format!("COPY with {option} cannot span several shards"),
            "Leave the option out, and send the data as UTF-8.",
        ));
    }
    let given = data_columns(table, listed)?;
    let is_omitted = |column: &&TableColumn| given.iter().all(|other| other.name != column.name);
    if let Some(refusal) = recall_refusal(table, |_, name| given.iter().all(|column| column.name != name))
        && context.map.shard_count() > 1
    {
        return Err(refusal);
    }
    let filled: Vec<&TableColumn> =
        table.columns.iter().filter(is_omitted).filter(|column| needs_filling(table, column)).collect();
    let columns = [&filled[..], &given].concat();
    if !filled.is_empty() {
        let names = columns.iter().map(|column| quote::name(&column.name)).collect::<Vec<_>>().join(", ");
        let (schema, name) = (quote::name(&table.schema), quote::name(&table.name));
        let (head, tail) = (statement.slice(copy.head.range()), statement.slice(copy.tail.range()));
        plan.sql = format!("{head} {schema}.{name} ({names}) {tail}");
        plan.fill = fill(&filled, context);
    }
    plan.types = columns.iter().map(|column| column.type_oid).collect();
    plan.placement = match KeyColumn::of(table, context.catalog) {
        Some(column) => {
            let position =
                columns.iter().position(|other| other.name == column.name).ok_or_else(|| column.unplaced())?;
            Placement::ByKey(KeyField { column, position })
        }
        None if table.distribution == Distribution::Unsharded => Placement::Home,
        None => {
            check_copies_stay_equal(copy, table, &given, &plan.options, context)?;
            Placement::Everywhere(Copies::of(table))
        }
    };
    Ok(plan)
}

fn needs_filling(table: &Relation, column: &TableColumn) -> bool {
    let varies = match table.key() {
        Some((_, key)) => key.name == column.name || reads_clock(column) || needs_home(column),
        None if table.distribution == Distribution::Unsharded => reads_clock(column),
        None => column.default_behavior.volatility != Volatility::Immutable,
    };
    varies && column.generated != Generated::Expression
}

fn fill(columns: &[&TableColumn], context: &Context) -> Fill {
    let value = |column: &&TableColumn| {
        let default = column.default.as_deref().unwrap_or("NULL");
        format!("({default})::{}", base_type_sql(column, context.catalog))
    };
    let values = columns.iter().map(value).collect::<Vec<_>>().join(", ");
    Fill {
        names: columns.iter().map(|column| column.name.clone()).collect(),
        sql: format!("SELECT {values} FROM pg_catalog.generate_series(1, $1::pg_catalog.int8)"),
        is_volatile: columns.iter().any(|column| column.default_behavior.volatility == Volatility::Volatile),
    }
}

/// The trigger of a view would store every row from the home shard.
fn check_view(table: &Relation) -> Result<()> {
    let tables = table.on_read.reach.touches();
    if matches!(table.kind, RelationKind::View { .. })
        && (tables.sharded || tables.reference)
        && table.has_triggers(WriteCommand::Insert)
    {
        return Err(Error::refused(
            format!("cannot tell which shards a COPY to view \"{}\" belongs on", table.name),
            "Copy to its table.",
        ));
    }
    Ok(())
}

/// `COPY` returns no rows to compare, so whatever each shard would compute for itself must be sure to agree.
fn check_copies_stay_equal(
    copy: &Copy,
    table: &Relation,
    given: &[&TableColumn],
    options: &Options,
    context: &Context,
) -> Result<()> {
    let is_volatile = |called: &Name| {
        let functions = context.catalog.functions(called.schema.as_deref(), &called.name, context.search_path);
        functions.iter().any(|function| function.volatility == Volatility::Volatile)
    };
    let varies = |column: &&TableColumn| column.default_behavior.volatility != Volatility::Immutable;
    let (what, hint) = if copy.filter.iter().flatten().any(is_volatile) {
        ("a volatile function in WHERE", "Filter the file first.")
    } else if options.default.is_some() && options.format != Format::Binary && given.iter().any(varies) {
        ("the DEFAULT option", "Leave the columns that take their defaults out of the column list.")
    } else {
        return Ok(());
    };
    Err(Error::refused(
        format!("COPY with {what} could leave the copies of reference table \"{}\" different", table.name),
        hint,
    ))
}

impl CopyIn {
    /// Whether the data goes to its shard unread.
    pub fn is_passed_through(&self) -> bool {
        matches!(self.placement, Placement::Home) && self.fill.names.is_empty()
    }

    pub fn shards(&self, map: &ShardMap) -> ShardSet {
        match &self.placement {
            Placement::Home => ShardSet::one(ShardId::HOME),
            Placement::Everywhere(_) => map.all_shards().clone(),
            Placement::ByKey(key) => map.shards_of(key.column.colo).clone(),
        }
    }

    pub fn outline(&self, map: &ShardMap) -> Outline {
        let how = match &self.placement {
            Placement::Home => "all rows".into(),
            Placement::Everywhere(_) => "all rows on each".into(),
            Placement::ByKey(key) => format!("rows by {}", key.column.name),
        };
        Outline::new(format!("Copy in to {}, {how}", shard_list(&self.shards(map))))
            .detail("SQL", &self.sql)
            .details("Defaults", (!self.fill.names.is_empty()).then(|| self.fill.sql.clone()))
    }
}
