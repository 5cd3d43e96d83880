//! Expressions, declarations and assignments.

use std::sync::Arc;

use super::{Frame, NULL_NOT_ALLOWED};
use crate::routine::bound_sql::type_sql;
use crate::routine::convert::{literal, snippet};
use crate::routine::machine::Machine;
use crate::routine::value::{DataType, Field, Row, Value, record_literal};
use crate::routine::variables::Variables;
use crate::routine::{BoundSql, postgres_error};
use shardwire_base::error::Result;
use shardwire_base::{sqlstate, type_oid};
use shardwire_sql::lexer::OwnedStatement;
use shardwire_sql::parse::{self, ExprKind, Span};
use shardwire_sql::plpgsql::{Declaration, Declared, Path, Selector, TypeName};
use shardwire_sql::quote;

const REFCURSOR: u32 = 1790;

/// The path that an expression consists of, if it is nothing else.
pub fn as_path(expression: &str) -> Option<Path> {
    let text = OwnedStatement::new(expression).ok()?;
    let statement = text.statement();
    let length = statement.tokens.len();
    let name = |at| statement.name(at).map(String::from).or_else(|| Some(format!("${}", statement.parameter(at)?)));
    let is_dotted = length % 2 == 1 && (1..length).step_by(2).all(|at| statement.is_symbol(at, "."));
    is_dotted.then(|| (0..length).step_by(2).map(name).collect())?
}

/// The value of an expression that Postgres would give back as it is: a variable, or a plain number or boolean.
fn at_hand(expression: &str, variables: &Variables) -> Result<Option<Value>> {
    if let Some(path) = as_path(expression).filter(|path| variables.find(path).is_some_and(|(_, rest)| rest.len() <= 1))
    {
        return variables.get(&path).map(Some);
    }
    let number = expression.parse::<i32>().ok().map(|number| Value::new(type_oid::INT4, number));
    Ok(number.or(expression.to_ascii_lowercase().parse().ok().map(Value::boolean)))
}

impl Machine<'_> {
    pub(super) async fn evaluate(&mut self, frame: &Frame<'_>, expression: &str) -> Result<Value> {
        if let Some(value) = at_hand(expression, &frame.variables)? {
            return Ok(value);
        }
        let query = self.substitute(&format!("SELECT {expression}"), &frame.variables).await?;
        let table = self.run(&query, 0).await?;
        if table.columns.len() != 1 {
            return Err(postgres_error(
                sqlstate::SYNTAX_ERROR,
                format!("query returned {} columns", table.columns.len()),
            ));
        }
        if table.rows.len() > 1 {
            return Err(postgres_error(sqlstate::CARDINALITY_VIOLATION, "query returned more than one row"));
        }
        let mut value = table.value();
        if value.data_type.is_anonymous() && value.data_type.fields.is_none() {
            value.data_type.fields = self.fields_of_record(&query).await?.map(Into::into);
        }
        Ok(value)
    }

    /// The fields of the one record that a query returns, if Postgres can tell them.
    async fn fields_of_record(&mut self, query: &BoundSql) -> Result<Option<Vec<Field>>> {
        let text = OwnedStatement::new(&query.sql)?;
        let Ok(tree) = parse::parse(&text.statement()) else { return Ok(None) };
        let (Some(item), sql) = (tree.items().first(), |span: Span| text.statement().slice(span.range())) else {
            return Ok(None);
        };
        let ExprKind::Row = item.expr.kind else {
            return self.try_columns_of(&format!("SELECT ({}).*", sql(item.expr.span)), &query.arguments.types).await;
        };
        // Postgres cannot select from a row that has an untyped literal.
        let list: Vec<_> = item.expr.args.iter().map(|field| sql(field.span)).collect();
        let mut fields = self.try_columns_of(&format!("SELECT {}", list.join(", ")), &query.arguments.types).await?;
        fields.iter_mut().flatten().zip(1..).for_each(|(field, number)| field.name = format!("f{number}"));
        Ok(fields)
    }

    pub(super) async fn evaluate_as(&mut self, frame: &Frame<'_>, expression: &str, oid: u32) -> Result<Value> {
        let value = self.evaluate(frame, expression).await?;
        self.convert(value, &DataType::of(oid)).await
    }

    pub(super) async fn holds(&mut self, frame: &Frame<'_>, condition: &str) -> Result<bool> {
        Ok(self.evaluate_as(frame, condition, type_oid::BOOL).await?.is_true())
    }

    pub(super) async fn declare(&mut self, frame: &mut Frame<'_>, declaration: &Declaration) -> Result<()> {
        let name = &declaration.name;
        match &declaration.kind {
            Declared::Alias(path) => {
                let (slot, _) = frame.variables.require(path)?;
                frame.variables.alias(name, slot);
            }
            Declared::Cursor(cursor) => {
                // Before Postgres 16, a declared cursor starts with its variable's name.
                let is_named = self.txn().settings().server_version() < Some(16);
                let value = Value { data_type: DataType::of(REFCURSOR), text: is_named.then(|| name.clone()) };
                let (slot, depth) = (frame.variables.declare(name, value), frame.variables.scopes.len());
                frame.variables.slots[slot].cursor = Some((Arc::new(cursor.clone()), depth));
            }
            Declared::Variable { of, collation, is_constant, is_not_null, default } => {
                let mut data_type = self.type_named(of, &frame.variables).await?;
                data_type.collate(collation.as_ref().or(frame.variables.collation.as_ref()), &self.catalog());
                let value = match default {
                    Some(default) => self.evaluate(frame, default).await?,
                    None => Value::null(DataType::TEXT),
                };
                let slot = frame.variables.declare(name, Value::null(data_type));
                let variable = &mut frame.variables.slots[slot];
                (variable.is_constant, variable.is_not_null) = (*is_constant, *is_not_null);
                self.assign_slot(frame, slot, value).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn type_named(&mut self, name: &TypeName, variables: &Variables) -> Result<DataType> {
        let catalog = self.catalog();
        let (path, is_array) = match name {
            TypeName::Sql(sql) if sql.eq_ignore_ascii_case("record") => return Ok(DataType::of(type_oid::RECORD)),
            TypeName::Sql(sql) => {
                // A column's description shows only the type under a domain, but a parameter's shows the domain.
                let described = self.describe(&format!("SELECT $1::{sql}"), &[]).await?;
                let oid = described.parameter_types.first().copied().unwrap_or(type_oid::TEXT);
                let column = described.columns.iter().flatten().find(|column| column.type_oid == oid);
                let modifier = column.map_or(-1, |column| column.type_modifier);
                return self.with_fields(DataType { modifier, ..DataType::of(oid) }).await;
            }
            TypeName::Like { path, is_array } => (path, *is_array),
        };
        let mut data_type = match (variables.find(path), &path[..]) {
            (Some((slot, [])), _) => variables.slots[slot].declared.clone(),
            (Some(_), _) => variables.get(path)?.data_type,
            (None, [table @ .., column]) => {
                let search_path = &self.txn().settings().search_path;
                let relation = table
                    .split_last()
                    .and_then(|(name, rest)| catalog.relation(rest.last().map(String::as_str), name, search_path));
                match relation.and_then(|it| it.columns.get(it.column_position(column)?)) {
                    Some(column) => DataType { modifier: column.typmod, ..DataType::of(column.type_oid) },
                    None => {
                        let table: Vec<_> = table.iter().map(|part| quote::name(part)).collect();
                        let sql = format!("SELECT (NULL::{}).{}", table.join("."), quote::name(column));
                        self.columns_of(&sql, &[]).await?.pop().map_or(DataType::TEXT, |field| field.data_type)
                    }
                }
            }
            (None, []) => DataType::TEXT,
        };
        if let Some(array) = catalog.type_by_oid(data_type.oid).and_then(|it| it.array).filter(|_| is_array) {
            (data_type.oid, data_type.fields) = (array, None);
        }
        self.with_fields(data_type).await
    }

    pub(super) async fn assignment(
        &mut self,
        frame: &mut Frame<'_>,
        target: &[String],
        selectors: &[Selector],
        expression: &str,
    ) -> Result<()> {
        let value = self.evaluate(frame, expression).await?;
        let inner_fields = frame.variables.require(target)?.1.get(1..).unwrap_or_default();
        if selectors.is_empty() && inner_fields.is_empty() {
            return self.assign(frame, target, value).await;
        }
        // No SQL expression changes a part of an array, a `jsonb` or a nested record.
        let (catalog, whole) = (self.catalog(), &target[..target.len() - inner_fields.len()]);
        let mut part: String = inner_fields.iter().map(|name| format!(".{}", quote::name(name))).collect();
        for selector in selectors {
            let (bounds, mut printed) = (
                match selector {
                    Selector::Field(name) => {
                        part += &format!(".{}", quote::name(name));
                        continue;
                    }
                    Selector::Index(index) => vec![Some(index)],
                    Selector::Slice(lower, upper) => vec![lower.as_ref(), upper.as_ref()],
                },
                Vec::new(),
            );
            for bound in bounds {
                printed.push(match bound {
                    Some(bound) => literal(&self.evaluate(frame, bound).await?, &catalog)?,
                    None => String::new(),
                });
            }
            part += &format!("[{}]", printed.join(":"));
        }
        let old = frame.variables.get(whole)?;
        let name = match old.text {
            Some(_) => self.type_with_modifier(&old.data_type).await?,
            None => type_sql(catalog.base_type(old.data_type.oid), &catalog)?.to_owned(),
        };
        let declaration = format!("v {name} := {};", literal(&old, &catalog)?);
        let step = format!("v{part} := {};", literal(&value, &catalog)?);
        let text = self.compute(&snippet(&declaration, &step, "pg_catalog.format('%s', v)")).await?;
        self.assign(frame, whole, Value::new(catalog.base_type(old.data_type.oid), text)).await
    }

    /// Sets a variable or a field of one.
    pub(super) async fn assign(&mut self, frame: &mut Frame<'_>, target: &[String], value: Value) -> Result<()> {
        let (slot, [name, ..]) = frame.variables.require(target)? else {
            let (slot, _) = frame.variables.require(target)?;
            return self.assign_slot(frame, slot, value).await;
        };
        let value = self.convert(value, &frame.variables.get(target)?.data_type).await?;
        let record = &mut frame.variables.slots[slot].value;
        let fields = record.fields();
        let texts = record
            .data_type
            .field_list()
            .iter()
            .zip(&fields)
            .map(|(field, old)| if field.name == *name { &value } else { old });
        record.text = Some(record_literal(texts.map(|value| value.text.as_deref())));
        Ok(())
    }

    async fn assign_slot(&mut self, frame: &mut Frame<'_>, slot: usize, value: Value) -> Result<()> {
        let variable = &mut frame.variables.slots[slot];
        if variable.is_not_null && value.text.is_none() {
            let message = format!("null value cannot be assigned to variable \"{}\" declared NOT NULL", variable.name);
            return Err(postgres_error(NULL_NOT_ALLOWED, message));
        }
        variable.value = self.convert(value, &variable.declared).await?;
        Ok(())
    }

    /// Assigns a query's row as `INTO` does: to one record, or column by column.
    pub(super) async fn assign_row(
        &mut self,
        frame: &mut Frame<'_>,
        targets: &[Path],
        columns: &[Field],
        row: Row,
    ) -> Result<()> {
        if let [only] = targets
            && let (slot, []) = frame.variables.require(only)?
            && frame.variables.slots[slot].declared.is_composite(&self.catalog())
        {
            self.check_count(&row, frame.variables.slots[slot].declared.field_list().len())?;
            return self.assign_slot(frame, slot, Value::record(columns, &row)).await;
        }
        self.check_count(&row, targets.len())?;
        self.assign_each(frame, targets, Value::all_of(columns, row)).await
    }

    /// Whether `plpgsql.extra_errors` asks for this check.
    pub(super) fn has_extra_check(&mut self, check: &str) -> bool {
        let asked = self.txn().settings().get("plpgsql.extra_errors").unwrap_or_default();
        asked.split(',').any(|name| [check, "all"].iter().any(|known| name.trim().eq_ignore_ascii_case(known)))
    }

    fn check_count(&mut self, row: &Row, targets: usize) -> Result<()> {
        if row.is_empty() || targets == 0 || row.len() == targets || !self.has_extra_check("strict_multi_assignment") {
            return Ok(());
        }
        Err(postgres_error(super::DATATYPE_MISMATCH, "number of source and target fields in assignment does not match"))
    }

    pub(super) async fn assign_each(
        &mut self,
        frame: &mut Frame<'_>,
        targets: &[Path],
        values: Vec<Value>,
    ) -> Result<()> {
        for (target, value) in
            targets.iter().zip(values.into_iter().chain(std::iter::repeat(Value::null(DataType::TEXT))))
        {
            self.assign(frame, target, value).await?;
        }
        Ok(())
    }
}
