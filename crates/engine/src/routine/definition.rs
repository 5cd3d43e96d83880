//! A routine's definition and the client's rights on it. They are read from a shard for each statement that calls it.

use std::sync::{Arc, OnceLock};

use serde_json::Value as Json;

use super::cache::Cache;
use super::machine::Machine;
use shardwire_base::error::{Error, Result};
use shardwire_base::type_oid;
use shardwire_base::wire::Parameter as WireParameter;
use shardwire_catalog::{Catalog, Oid, SYSTEM_SCHEMA};
use shardwire_cluster::connection::{Connection, Request};
use shardwire_sql::plpgsql::{self, Program, UnreadableLine, VariableConflict};
use shardwire_sql::quote;

const QUERY: &str = include_str!("definition.sql");
const CLEAR_PATH: &str = "SELECT pg_catalog.set_config('shardwire.value', pg_catalog.current_setting('search_path'), true), \
    pg_catalog.set_config('search_path', '', true)";
const RESTORE_PATH: &str =
    "SELECT pg_catalog.set_config('search_path', pg_catalog.current_setting('shardwire.value'), true)";

#[derive(Default)]
pub struct Definition {
    /// As the catalog knows it, or 0 for a `DO` block.
    pub oid: Oid,
    pub schema: String,
    pub name: String,
    /// What an error's context calls it.
    pub title: String,
    pub kind: RoutineKind,
    pub language: String,
    pub source: String,
    pub parameters: Vec<Parameter>,
    pub result: Oid,
    pub returns_set: bool,
    pub is_volatile: bool,
    pub is_strict: bool,
    pub settings: Vec<(String, String)>,
    /// The role that it was read by.
    pub caller: String,
    /// The owner, if it is `SECURITY DEFINER`.
    pub definer: Option<String>,
    pub may_become_owner: bool,
    pub may_execute: bool,
    /// The server's rule, which the body may override.
    pub conflict: VariableConflict,
    program: OnceLock<Result<Program, UnreadableLine>>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum RoutineKind {
    #[default]
    Function,
    Procedure,
    /// An aggregate or a window function.
    Other,
}

pub struct Parameter {
    pub name: Option<String>,
    pub oid: Oid,
    pub is_input: bool,
    pub is_output: bool,
    pub is_variadic: bool,
    pub default: Option<String>,
}

impl Definition {
    pub fn of_block(source: String) -> Self {
        let (title, language) = ("inline_code_block".to_owned(), "plpgsql".into());
        let (kind, result) = (RoutineKind::Procedure, type_oid::VOID);
        Self { name: title.clone(), title, language, source, kind, result, is_volatile: true, ..Self::default() }
    }

    pub fn sql(&self) -> String {
        format!("{}.{}", quote::name(&self.schema), quote::name(&self.name))
    }

    pub fn outputs(&self) -> impl Iterator<Item = &Parameter> {
        self.parameters.iter().filter(|parameter| parameter.is_output)
    }

    /// One that is not volatile can write too, by calling one that is.
    pub fn may_write(&self, catalog: &Catalog) -> bool {
        catalog.function_by_oid(self.oid).is_some_and(|function| !function.reach.writes.is_empty())
    }

    pub fn program(&self) -> Result<&Program> {
        self.program.get_or_init(|| plpgsql::parse(&self.source)).as_ref().map_err(|UnreadableLine(line)| {
            let message = format!("line {line} of {} has PL/pgSQL that the router cannot step through", self.title);
            Error::refused(message, "Nest its statements less deeply, or send them to the router one by one.")
        })
    }

    /// `None` if the catalog lacks the routine or one of its types.
    fn read(row: &Json, name: &str, catalog: &Catalog, search_path: &[String]) -> Option<Self> {
        let text = |value: &Json| value.as_str().map(str::to_owned);
        let oid = |name: &Json| Some(catalog.type_named(name[0].as_str(), name[1].as_str()?, &[])?.oid);
        let parameter = |row: &Json| {
            let mode = row["mode"].as_str().unwrap_or("i");
            Some(Parameter {
                name: text(&row["name"]).filter(|name| !name.is_empty()),
                oid: oid(&row["type"])?,
                is_input: matches!(mode, "i" | "b" | "v"),
                is_output: matches!(mode, "o" | "b" | "t"),
                is_variadic: mode == "v",
                default: text(&row["default"]),
            })
        };
        let parameters: Vec<_> = row["parameters"].as_array()?.iter().map(parameter).collect::<Option<_>>()?;
        let (schema, source) = (text(&row["schema"])?, text(&row["source"])?);
        let inputs = || parameters.iter().filter(|parameter| parameter.is_input).map(|parameter| &parameter.oid);
        let overloads = catalog.functions(Some(&schema), name, &[]);
        let is_visible = schema == SYSTEM_SCHEMA || search_path.contains(&schema);
        let qualifier = if is_visible { String::new() } else { format!("{schema}.") };
        let settings = row["settings"].as_array().into_iter().flatten().filter_map(|it| it.as_str()?.split_once('='));
        Some(Self {
            oid: overloads.iter().find(|function| function.argument_types.iter().eq(inputs()))?.oid,
            title: format!("{qualifier}{name}({})", row["signature"].as_str()?.replace("public.", "")),
            kind: match row["kind"].as_str()? {
                "f" => RoutineKind::Function,
                "p" => RoutineKind::Procedure,
                _ => RoutineKind::Other,
            },
            source: if row["is_parsed"] == true { statements_of(&source) } else { source },
            language: text(&row["language"])?,
            result: oid(&row["result"])?,
            returns_set: row["returns_set"] == true,
            is_volatile: row["volatility"] == "v",
            is_strict: row["is_strict"] == true,
            settings: settings.map(|(name, value)| (name.to_ascii_lowercase(), value.to_owned())).collect(),
            caller: text(&row["caller"])?,
            definer: text(&row["definer"]),
            may_become_owner: row["may_become_owner"] == true,
            may_execute: row["may_execute"] == true,
            conflict: row["conflict"].as_str().and_then(VariableConflict::named).unwrap_or_default(),
            name: name.to_owned(),
            schema,
            parameters,
            program: OnceLock::new(),
        })
    }
}

/// The statements of a body that Postgres prints as `RETURN ..` or `BEGIN ATOMIC .. END`.
fn statements_of(body: &str) -> String {
    match body.strip_prefix("RETURN") {
        Some(value) => format!("SELECT{value}"),
        None => body.trim_start_matches("BEGIN ATOMIC").trim_end_matches("END").replace(";\n RETURN ", ";\n SELECT "),
    }
}

impl Machine<'_> {
    /// Every routine of this name, in any schema.
    pub async fn definitions(&mut self, name: &str) -> Result<Vec<Arc<Definition>>> {
        let key = Cache::key(name, self.txn());
        if let Some(known) = self.cache().definitions.get(key) {
            return Ok(known);
        }
        let parameters = [WireParameter::text(name)];
        let queue = |connection: &mut Connection| {
            connection.run(CLEAR_PATH);
            connection.send(&Request { parameters: &parameters, ..Request::new(QUERY) });
            connection.run(RESTORE_PATH);
        };
        let rows = self.ask(queue).await?;
        let rows: Vec<Json> =
            rows.iter().flatten().flatten().filter_map(|row| serde_json::from_str(row).ok()).collect();
        let read = |txn: &shardwire_txn::transaction::Transaction| -> Vec<_> {
            let read = |row| Definition::read(row, name, txn.catalog(), &txn.settings().search_path);
            rows.iter().filter_map(read).map(Arc::new).collect()
        };
        let mut found = read(self.txn());
        if found.len() < rows.len() {
            Box::pin(self.txn().refresh_catalog(&[name.to_owned()])).await?;
            found = read(self.txn());
        }
        Ok(self.cache().definitions.keep(key, found))
    }
}
