//! Runs a trigger's function with `NEW`, `OLD`, the `TG_` variables and its transition tables.

use super::definition::Definition;
use super::machine::Machine;
use super::value::{DataType, Value, array_literal};
use super::variables::{TransitionTable, Variables};
use shardwire_base::error::{Error, Result};
use shardwire_base::{sqlstate, type_oid};
use shardwire_catalog::Oid;
use shardwire_sql::quote;

const NAME: Oid = 19;

/// One firing of a trigger. Rows are record literals of the table's type.
#[derive(Clone, Debug, Default)]
pub struct TriggerCall {
    pub function: Oid,
    pub table: Oid,
    pub name: String,
    pub arguments: Vec<String>,
    /// As in `TG_WHEN`, `TG_LEVEL` and `TG_OP`.
    pub when: &'static str,
    pub level: &'static str,
    pub operation: &'static str,
    pub new: Option<String>,
    pub old: Option<String>,
    pub transition_tables: Vec<(String, Vec<String>)>,
    /// The role that noted the firing on a shard. Without one, it is the client's present role.
    pub role: Option<String>,
}

impl Machine<'_> {
    pub async fn fire(&mut self, call: &TriggerCall) -> Result<Option<String>> {
        let catalog = self.catalog();
        let gone = || Error::new(sqlstate::UNDEFINED_OBJECT, format!("trigger \"{}\" no longer exists", call.name));
        let table = catalog.relation_by_oid(call.table).ok_or_else(gone)?;
        let row_type = catalog.type_named(Some(&table.schema), &table.name, &[]).ok_or_else(gone)?.oid;
        let function = catalog.function_by_oid(call.function).ok_or_else(gone)?;
        let definitions = self.definitions(&function.name).await?;
        let definition = definitions.iter().find(|definition| definition.oid == call.function).ok_or_else(gone)?;
        if definition.language != "plpgsql" {
            let message = format!("trigger \"{}\" on {table} needs several shards, but is not in PL/pgSQL", call.name);
            return Err(Error::refused(message, "Write its function in PL/pgSQL."));
        }
        let role = self.role_for(call, definition).await?;
        let data_type = self.with_fields(DataType::of(row_type)).await?;
        let mut variables = Variables::new(&definition.name);
        for (name, row) in [("new", &call.new), ("old", &call.old)] {
            variables.declare(name, Value { data_type: data_type.clone(), text: row.clone() });
        }
        let arguments = array_literal(call.arguments.iter().map(|argument| Some(argument.as_str())));
        let arguments = call.arguments.len().checked_sub(1).map(|last| format!("[0:{last}]={arguments}"));
        let facts = [
            ("tg_name", Value::new(NAME, &call.name)),
            ("tg_when", Value::new(type_oid::TEXT, call.when)),
            ("tg_level", Value::new(type_oid::TEXT, call.level)),
            ("tg_op", Value::new(type_oid::TEXT, call.operation)),
            ("tg_relid", Value::new(type_oid::OID, call.table)),
            ("tg_relname", Value::new(NAME, &table.name)),
            ("tg_table_name", Value::new(NAME, &table.name)),
            ("tg_table_schema", Value::new(NAME, &table.schema)),
            ("tg_nargs", Value::new(type_oid::INT4, call.arguments.len())),
            ("tg_argv", Value { data_type: DataType::of(type_oid::TEXT_ARRAY), text: arguments }),
        ];
        for (name, value) in facts {
            variables.declare(name, value);
        }
        let transition =
            |(name, rows): &(String, Vec<String>)| TransitionTable { name: name.clone(), row_type, rows: rows.clone() };
        variables.transition_tables = call.transition_tables.iter().map(transition).collect();
        Ok(self.enter(definition, role, variables, &data_type).await?.value().text)
    }

    /// The role to change to, unless the function does so itself. Any role can note any firing, so the function must
    /// get no more rights than that role has.
    async fn role_for<'c>(&mut self, call: &'c TriggerCall, definition: &Definition) -> Result<Option<&'c str>> {
        let expected = definition.definer.as_ref().unwrap_or(&definition.caller);
        let Some(role) = call.role.as_deref().filter(|role| role != expected) else { return Ok(None) };
        if definition.definer.is_some() {
            let message = format!("a firing of trigger \"{}\" was not noted by its function", call.name);
            return Err(Error::new(sqlstate::INSUFFICIENT_PRIVILEGE, message));
        }
        let right = if self.txn().settings().server_version() < Some(16) { "MEMBER" } else { "SET" };
        let question = format!("SELECT pg_catalog.pg_has_role(SESSION_USER, {}, '{right}')", quote::literal(role));
        if self.ask_value(None, &question).await? == "t" {
            return Ok(Some(role));
        }
        Err(Error::refused(
            format!(
                "trigger \"{}\" fired as role \"{role}\" and needs other shards, but this login cannot SET ROLE to it",
                call.name
            ),
            "Grant that role to the shard login, or change the rows of the trigger's table yourself and not by a cascade.",
        ))
    }
}
