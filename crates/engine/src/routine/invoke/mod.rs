//! One call of a routine: its parameters, its `SET` clauses, and the role that it runs as.

mod printing;
mod role;

use futures_util::future::BoxFuture;

use crate::copy::unless_gone;
use crate::routine::binding::{Binding, is_pseudo};
use crate::routine::bound_sql::type_sql;
use crate::routine::definition::{Definition, RoutineKind};
use crate::routine::machine::Machine;
use crate::routine::value::{DataType, Field, Table, Value};
use crate::routine::variables::Variables;
use crate::routine::{Arguments, BoundSql};
use shardwire_base::error::{Error, Result};
use shardwire_cluster::connection::Request;
use shardwire_txn::settings::{self, ROLE};

impl Machine<'_> {
    /// Returns one column of the routine's result type, with one row unless it returns a set.
    pub fn invoke<'a>(&'a mut self, binding: &'a Binding, arguments: Vec<Value>) -> BoxFuture<'a, Result<Table>> {
        Box::pin(async move {
            let definition = &*binding.overload.definition;
            let values = self.parameter_values(binding, arguments).await?;
            let inputs =
                || definition.parameters.iter().zip(&values).filter(|(it, _)| it.is_input).map(|(_, value)| value);
            if definition.is_strict && inputs().any(|value| value.text.is_none()) {
                let mut result = self.result_of(definition, &binding.result);
                return if definition.returns_set { Ok(result) } else { result.push(vec![None]).map(|()| result) };
            }
            if let Some(result) = self.invoke_on_shard(binding, inputs().collect()).await? {
                return Ok(result);
            }
            let mut variables = Variables::new(&definition.name);
            variables.collation.clone_from(&binding.collation);
            let mut number = 0;
            for (parameter, value) in definition.parameters.iter().zip(values) {
                // SQL numbers only the inputs, and cannot name the others.
                if parameter.is_input || definition.language != "sql" {
                    number += 1;
                    let slot = variables.declare(&format!("${number}"), value);
                    parameter.name.iter().for_each(|name| variables.alias(name, slot));
                }
            }
            if is_pseudo(definition.result, &self.catalog()) && definition.outputs().next().is_none() {
                variables.declare("$0", Value::null(binding.result.clone()));
            }
            self.enter(definition, None, variables, &binding.result).await
        })
    }

    pub fn result_of(&mut self, definition: &Definition, result: &DataType) -> Table {
        Table::new(vec![Field { name: definition.name.clone(), data_type: result.clone() }], self.txn())
    }

    /// A value for each parameter, which for a mere output is NULL.
    async fn parameter_values(&mut self, binding: &Binding, arguments: Vec<Value>) -> Result<Vec<Value>> {
        let (catalog, overload, mut values) = (self.catalog(), &binding.overload, Vec::new());
        for (at, (parameter, data_type)) in
            overload.definition.parameters.iter().zip(&binding.parameter_types).enumerate()
        {
            let given: Vec<_> =
                overload.positions.iter().zip(&arguments).filter(|(to, _)| **to == at).map(|(_, it)| it).collect();
            let data_type = self.with_fields(data_type.clone()).await?;
            let value = match (given.first().copied(), &parameter.default) {
                (Some(_), _) if parameter.is_variadic && overload.packs_array => {
                    let mut arguments = Arguments::default();
                    let elements = given.iter().map(|it| arguments.value(it, &catalog)).collect::<Result<Vec<_>>>()?;
                    self.run(&arguments.with(format!("SELECT ARRAY[{}]", elements.join(", "))), 0).await?.value()
                }
                (Some(value), _) if parameter.is_input => value.clone(),
                (None, Some(default)) if !default.starts_with("NULL::") => {
                    self.run(&BoundSql::new(format!("SELECT {default}"), &[], Vec::new()), 0).await?.value()
                }
                _ => {
                    values.push(Value::null(data_type));
                    continue;
                }
            };
            let keeps_type = is_pseudo(data_type.oid, &catalog) && !data_type.is_anonymous();
            values.push(if keeps_type { value } else { self.convert(value, &data_type).await? });
        }
        Ok(values)
    }

    /// Leaves the call to Postgres if one shard can run it, or if its code is not SQL or PL/pgSQL.
    async fn invoke_on_shard(&mut self, binding: &Binding, inputs: Vec<&Value>) -> Result<Option<Table>> {
        let (catalog, definition) = (self.catalog(), &*binding.overload.definition);
        let is_readable = matches!(definition.language.as_str(), "sql" | "plpgsql");
        let has_record = inputs.iter().any(|value| value.data_type.is_anonymous())
            || (binding.result.is_anonymous() && definition.outputs().count() < 2);
        if is_readable && (definition.kind != RoutineKind::Function || has_record || !self.is_keyed(definition)) {
            return Ok(None);
        }
        let (mut arguments, mut list, mut collated) = (Arguments::default(), Vec::new(), None);
        for (value, parameter) in inputs.into_iter().zip(definition.parameters.iter().filter(|it| it.is_input)) {
            let (mut value, name) = (value.clone(), type_sql(value.data_type.oid, &catalog)?);
            let collation = value.data_type.collation.take();
            let sql = arguments.value(&value, &catalog)?;
            list.push(match value.text {
                _ if parameter.is_variadic => format!("VARIADIC {sql}"),
                None => format!("{sql}::{name}"),
                Some(_) => sql,
            });
            collated = collation.map(|collation| (list.len() - 1, collation)).or(collated);
        }
        // One argument gives the call its collation, and the others stay plain enough to be keys.
        collated.into_iter().for_each(|(at, collation)| list[at] += &format!(" COLLATE {collation}"));
        let query = arguments.with(format!("SELECT {}({})", definition.sql(), list.join(", ")));
        let rows = match is_readable {
            true if self.needs_steps(&query).await? => return Ok(None),
            true => self.run_as_it_is(&query, 0).await?.rows,
            // The planner cannot tell it from its overload that needs several shards.
            false if definition.kind == RoutineKind::Function && catalog.uses_no_table(definition.oid) => {
                let request =
                    Request { types: &arguments.types, parameters: &arguments.values, ..Request::new(&query.sql) };
                self.ask(|connection| connection.send(&request)).await?
            }
            false => {
                let message =
                    format!("{} in language {} would see only one shard", definition.title, definition.language);
                return Err(Error::refused(message, "Write it in SQL or PL/pgSQL, or give its overloads other names."));
            }
        };
        let mut result = self.result_of(definition, &binding.result);
        rows.into_iter().try_for_each(|row| result.push(row)).map(|()| Some(result))
    }

    fn is_keyed(&mut self, definition: &Definition) -> bool {
        let (catalog, key) = (self.catalog(), definition.oid.into());
        let known = self.cache().keyed.get(key);
        known.unwrap_or_else(|| self.cache().keyed.keep(key, catalog.key_argument(definition.oid).is_some()))
    }

    /// Runs a routine's body under its own settings, and as `role` unless it has a definer.
    pub async fn enter(
        &mut self,
        definition: &Definition,
        role: Option<&str>,
        mut variables: Variables,
        result: &DataType,
    ) -> Result<Table> {
        self.check_depth()?;
        if let Some(owner) = definition.definer.as_ref().filter(|_| !definition.may_become_owner) {
            let message = format!(
                "{} is SECURITY DEFINER and needs several shards, but this login cannot SET ROLE to its owner \"{owner}\"",
                definition.title
            );
            return Err(Error::refused(message, "Keep its statements under the shard key of one argument."));
        }
        // Postgres starts the timer with the client's statement, and a shard would apply this one to each step.
        let mut settings: Vec<_> =
            definition.settings.iter().filter(|(name, _)| name != "statement_timeout").cloned().collect();
        settings.extend(definition.definer.as_deref().or(role).map(|role| (ROLE.to_owned(), role.to_owned())));
        if !settings.is_empty() {
            Box::pin(self.reprint_arguments(&mut variables, &settings)).await?;
        }
        settings.iter().try_for_each(|(name, value)| settings::check(name, value))?;
        let (may_write, (txn, client)) = (definition.may_write(&self.catalog()), self.host.parts());
        let snapshot = match definition.is_volatile {
            true => txn.suspend_caller_snapshot(),
            false => unless_gone(client, Box::pin(txn.keep_caller_snapshot(may_write))).await?,
        };
        let outer_role = self.host.state().outer_role.clone();
        let own_role = self.txn().settings().get(ROLE).unwrap_or("none").to_owned();
        let saved = self.txn().enter_settings(&settings);
        if definition.definer.is_some() || role.is_some() {
            self.host.state().outer_role.get_or_insert(own_role);
        }
        let (may_commit, loops) = (self.may_commit, self.loops.len());
        self.may_commit &=
            definition.kind == RoutineKind::Procedure && definition.language != "sql" && settings.is_empty();
        self.host.state().context.push(String::new());
        let outcome = match definition.language.as_str() {
            "sql" => Box::pin(self.run_sql_function(definition, variables, result)).await,
            _ => Box::pin(self.run_plpgsql(definition, variables, result)).await,
        };
        let outcome = self.leave_context(outcome);
        self.loops.truncate(loops);
        (self.may_commit, self.host.state().outer_role) = (may_commit, outer_role);
        self.txn().leave_caller_snapshot(snapshot, outcome.is_ok());
        self.txn().leave_settings(saved, outcome.is_ok());
        let mut table = outcome?;
        if !settings.is_empty() {
            Box::pin(self.reprint_result(&mut table, &settings)).await?;
        }
        Ok(table)
    }
}
