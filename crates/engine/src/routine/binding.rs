//! Finds the routine that a call means, and the types of its parameters and its result.
//!
//! Postgres has accepted the call, and resolves its untyped arguments. It does not name the overload that it chose, so
//! its rules are followed here, and a call that they leave open is refused.

use std::sync::Arc;

use super::definition::{Definition, Parameter, RoutineKind};
use super::machine::Machine;
use super::value::DataType;
use shardwire_base::error::{Error, Result};
use shardwire_base::type_oid;
use shardwire_catalog::{Catalog, Oid, SYSTEM_SCHEMA, TypeKind};
use shardwire_sql::parse::Name;
use shardwire_sql::quote;

/// A call without its values.
pub struct CallSignature<'a> {
    pub name: &'a Name,
    pub is_procedure: bool,
    pub arguments: Vec<Argument>,
    /// What follows the call in `FROM` to define the fields of its records, as in `AS (a int)`.
    pub column_definitions: &'a str,
}

pub struct Argument {
    pub name: Option<String>,
    pub is_variadic: bool,
    /// 0 for a literal without a type, and until the type is needed.
    pub oid: Oid,
}

/// A routine, with each argument of a call assigned to a parameter.
#[derive(Clone)]
pub struct Overload {
    pub definition: Arc<Definition>,
    /// For each argument, the position of its parameter.
    pub positions: Vec<usize>,
    /// The arguments of the `VARIADIC` parameter are its elements.
    pub packs_array: bool,
}

pub struct Binding {
    pub overload: Overload,
    /// What each argument is cast to.
    pub argument_types: Vec<Oid>,
    pub parameter_types: Vec<DataType>,
    /// For a routine with several outputs, a record of them.
    pub result: DataType,
    /// That of the arguments, if it is not the default.
    pub collation: Option<String>,
}

impl CallSignature<'_> {
    /// The call with a parameter for each argument.
    pub fn sql(&self) -> String {
        let argument = |(at, argument): (usize, &Argument)| {
            let name = argument.name.as_ref().map(|name| format!("{} => ", quote::name(name))).unwrap_or_default();
            format!("{}{name}${}", if argument.is_variadic { "VARIADIC " } else { "" }, at + 1)
        };
        let name: Vec<_> = self.name.schema.iter().chain([&self.name.name]).map(|part| quote::name(part)).collect();
        format!(
            "{}({})",
            name.join("."),
            self.arguments.iter().enumerate().map(argument).collect::<Vec<_>>().join(", ")
        )
    }
}

impl Binding {
    /// The parameters and the result take on the collation of the arguments.
    pub fn collate(&mut self, collation: Option<String>, catalog: &Catalog) {
        for data_type in self.parameter_types.iter_mut().chain([&mut self.result]) {
            data_type.collate(collation.as_ref(), catalog);
        }
        self.collation = collation;
    }
}

impl Overload {
    /// `None` if the names and the number of the arguments do not fit.
    fn of(definition: &Arc<Definition>, call: &CallSignature) -> Option<Self> {
        let is_passed = |(_, parameter): &(usize, &Parameter)| parameter.is_input || call.is_procedure;
        let passed: Vec<_> = definition.parameters.iter().enumerate().filter(is_passed).collect();
        let is_spelled_out = call.arguments.iter().any(|argument| argument.is_variadic || argument.name.is_some());
        let rest = passed.last().filter(|(_, last)| last.is_variadic && !is_spelled_out);
        let position = |(at, argument): (usize, &Argument)| match &argument.name {
            Some(_) => passed.iter().find(|(_, parameter)| parameter.name == argument.name),
            None => passed.get(at).or(rest),
        };
        let positions: Vec<_> =
            call.arguments.iter().enumerate().map(|it| Some(position(it)?.0)).collect::<Option<_>>()?;
        let is_complete = passed.iter().all(|(at, parameter)| positions.contains(at) || parameter.default.is_some());
        is_complete.then(|| Self { definition: Arc::clone(definition), positions, packs_array: rest.is_some() })
    }

    /// The declared type of each argument.
    fn declared(&self, catalog: &Catalog) -> Vec<Oid> {
        let parameters = self.positions.iter().filter_map(|&at| self.definition.parameters.get(at));
        let declared = |parameter: &Parameter| match parameter.oid {
            oid if !(parameter.is_variadic && self.packs_array) => oid,
            ANY_ARRAY => ANY_ELEMENT,
            COMPATIBLE_ARRAY => COMPATIBLE,
            oid => element_of(oid, catalog).unwrap_or(oid),
        };
        parameters.map(declared).collect()
    }

    /// Whether a call can be bound without the types of its arguments.
    pub fn is_plain(&self, catalog: &Catalog) -> bool {
        !self.definition.parameters.iter().any(|parameter| is_pseudo(parameter.oid, catalog))
    }
}

const ANY_ARRAY: Oid = 2277;
const ANY_ELEMENT: Oid = 2283;
const COMPATIBLE: Oid = 5077;
const COMPATIBLE_ARRAY: Oid = 5078;
const COMPATIBLE_NON_ARRAY: Oid = 5079;

pub fn is_pseudo(oid: Oid, catalog: &Catalog) -> bool {
    catalog.type_by_oid(oid).is_some_and(|found| found.kind == TypeKind::Pseudo)
}

pub fn element_of(oid: Oid, catalog: &Catalog) -> Option<Oid> {
    if let TypeKind::Array { element } = catalog.type_by_oid(oid)?.kind { Some(element) } else { None }
}

fn array_of(oid: Oid, catalog: &Catalog) -> Oid {
    catalog.type_by_oid(oid).and_then(|found| found.array).unwrap_or(oid)
}

impl Machine<'_> {
    /// The routines that the call could mean, whatever the types of its arguments.
    pub async fn overloads(&mut self, call: &CallSignature<'_>) -> Result<Vec<Overload>> {
        let (definitions, catalog) = (self.definitions(&call.name.name).await?, self.catalog());
        let path = &self.txn().settings().search_path;
        let rank = |schema: &str| match &call.name.schema {
            Some(given) => (given == schema || given.starts_with("pg_temp_") && schema == "pg_temp").then_some(0),
            None if schema == "pg_temp" => None,
            None => path.iter().position(|it| it == schema).map(|at| at + 1).or((schema == SYSTEM_SCHEMA).then_some(0)),
        };
        let ranked = definitions.iter().filter_map(|it| Some((rank(&it.schema)?, Overload::of(it, call)?)));
        let mut ranked: Vec<_> = ranked.collect();
        ranked.sort_by_key(|(rank, overload)| (*rank, overload.packs_array));
        let mut visible: Vec<Overload> = Vec::new();
        for (_, overload) in ranked {
            if visible.iter().all(|earlier| earlier.declared(&catalog) != overload.declared(&catalog)) {
                visible.push(overload);
            }
        }
        Ok(visible)
    }

    /// The arguments' types must be filled in, unless there is one overload and that is plain.
    pub async fn bind(&mut self, call: &CallSignature<'_>, mut overloads: Vec<Overload>) -> Result<Binding> {
        let catalog = self.catalog();
        let sql = format!("{} {}", if call.is_procedure { "CALL" } else { "SELECT" }, call.sql());
        let mut given: Vec<_> = call.arguments.iter().map(|argument| argument.oid).collect();
        match &overloads[..] {
            [only] if only.is_plain(&catalog) => given = only.declared(&catalog),
            _ => given = self.describe(&sql, &given).await?.parameter_types.clone(),
        }
        if overloads.len() > 1 {
            overloads = self.best_overloads(overloads, &given).await?;
        }
        let Ok([overload]) = <[_; 1]>::try_from(overloads) else {
            let message = format!("the router cannot tell which of the routines named {} is called", call.name.name);
            return Err(Error::refused(
                message,
                "Cast each argument to its parameter's type, or rename the overloads.",
            ));
        };
        let (definition, declared) = (&overload.definition, overload.declared(&catalog));
        let common = self.common_type(&declared, &given).await?;
        let resolve = |(&declared, &given): (&Oid, &Oid)| match declared {
            COMPATIBLE | COMPATIBLE_NON_ARRAY => common,
            COMPATIBLE_ARRAY => array_of(common, &catalog),
            _ if is_pseudo(declared, &catalog) => given,
            _ => declared,
        };
        let argument_types: Vec<_> = declared.iter().zip(&given).map(resolve).collect();
        let mut types: Vec<_> = definition.parameters.iter().map(|parameter| DataType::of(parameter.oid)).collect();
        for (&at, &oid) in overload.positions.iter().zip(&argument_types) {
            let is_packed = overload.packs_array && definition.parameters[at].is_variadic;
            types[at] = DataType::of(if is_packed { array_of(oid, &catalog) } else { oid });
        }
        let result = self.result_type(call, definition, &given, &mut types).await?;
        Ok(Binding { overload, argument_types, parameter_types: types, result, collation: None })
    }

    /// Also resolves the outputs among `parameters` that are polymorphic.
    async fn result_type(
        &mut self,
        call: &CallSignature<'_>,
        definition: &Definition,
        given: &[Oid],
        parameters: &mut [DataType],
    ) -> Result<DataType> {
        let (catalog, outputs) = (self.catalog(), definition.outputs().count());
        let is_record = outputs > 1 || (outputs == 1 && definition.kind == RoutineKind::Procedure);
        let result = match definition.result {
            _ if is_record && call.is_procedure => {
                DataType::record(self.columns_of(&format!("CALL {}", call.sql()), given).await?)
            }
            type_oid::RECORD if is_record || !call.column_definitions.is_empty() => {
                let definitions = if is_record { "" } else { call.column_definitions };
                DataType::record(self.columns_of(&format!("SELECT * FROM {} {definitions}", call.sql()), given).await?)
            }
            oid if oid != type_oid::VOID && oid != type_oid::RECORD && is_pseudo(oid, &catalog) => {
                let columns = self.columns_of(&format!("SELECT {}", call.sql()), given).await?;
                DataType::of(columns.first().map_or(oid, |column| column.data_type.oid))
            }
            oid => DataType::of(oid),
        };
        let outputs = definition.parameters.iter().zip(parameters).filter(|(parameter, _)| parameter.is_output);
        for (at, (_, data_type)) in outputs.enumerate().filter(|(_, (it, _))| is_pseudo(it.oid, &catalog)) {
            *data_type = result.field_list().get(at).map_or(&result, |field| &field.data_type).clone();
        }
        self.with_fields(result).await
    }

    /// The type that the arguments of `anycompatible` parameters are brought to.
    async fn common_type(&mut self, declared: &[Oid], given: &[Oid]) -> Result<Oid> {
        let catalog = self.catalog();
        let member = |(&declared, &given): (&Oid, &Oid)| match (declared, &catalog.type_by_oid(given)?.kind) {
            (COMPATIBLE | COMPATIBLE_NON_ARRAY, _) => Some(given),
            (COMPATIBLE_ARRAY, TypeKind::Array { element }) | (5080, TypeKind::Range { element }) => Some(*element),
            _ => None,
        };
        let members: Vec<_> = declared.iter().zip(given).filter_map(member).collect();
        if members.is_empty() {
            return Ok(type_oid::TEXT);
        }
        let list: Vec<_> = (1..=members.len()).map(|number| format!("${number}")).collect();
        let columns = self.columns_of(&format!("SELECT COALESCE({})", list.join(", ")), &members).await?;
        Ok(columns.first().map_or(type_oid::TEXT, |column| column.data_type.oid))
    }

    /// Keeps the overloads that accept these types, and of those the ones with the most exact matches, and then with
    /// the most preferred types.
    async fn best_overloads(&mut self, overloads: Vec<Overload>, given: &[Oid]) -> Result<Vec<Overload>> {
        let (catalog, mut scored) = (self.catalog(), Vec::new());
        for overload in overloads {
            let (mut exact, mut preferred, mut fits) = (0, 0, true);
            for (declared, &given) in overload.declared(&catalog).into_iter().zip(given) {
                // A description shows only the type under a domain, so an exact match of one cannot be told.
                if declared != given && catalog.base_type(declared) == given {
                    return Ok(Vec::new());
                }
                match self.coercion(given, declared).await?.as_str() {
                    "exact" => exact += 1,
                    "preferred" => preferred += 1,
                    other => fits &= other == "implicit",
                }
            }
            scored.extend(fits.then_some(((exact, preferred), overload)));
        }
        let best = scored.iter().map(|(score, _)| *score).max();
        Ok(scored.into_iter().filter(|(score, _)| Some(*score) == best).map(|(_, overload)| overload).collect())
    }

    /// How an argument becomes a parameter's type: `exact`, `preferred`, `implicit`, or anything else if it cannot.
    async fn coercion(&mut self, given: Oid, declared: Oid) -> Result<String> {
        let catalog = self.catalog();
        if given == declared {
            return Ok("exact".into());
        }
        let (given, declared) = (catalog.base_type(given), catalog.base_type(declared));
        let Some((source, target)) = catalog.type_by_oid(given).zip(catalog.type_by_oid(declared)) else {
            return Ok(String::new());
        };
        let is_array = matches!(source.kind, TypeKind::Array { .. });
        let fits = match (target.name.as_str(), &target.kind) {
            ("anyarray" | "anycompatiblearray", TypeKind::Pseudo) => is_array,
            ("anynonarray" | "anycompatiblenonarray", TypeKind::Pseudo) => !is_array,
            ("anyenum", TypeKind::Pseudo) => source.kind == TypeKind::Enum,
            ("anyrange" | "anycompatiblerange", TypeKind::Pseudo) => matches!(source.kind, TypeKind::Range { .. }),
            ("anymultirange" | "anycompatiblemultirange", _) => matches!(source.kind, TypeKind::Multirange { .. }),
            ("record", TypeKind::Pseudo) => matches!(source.kind, TypeKind::Composite { .. }),
            (name, TypeKind::Pseudo) => name.starts_with("any"),
            (_, TypeKind::Composite { .. }) if given == type_oid::RECORD => true,
            _ => {
                let (source, target) = (quote::literal(&source.sql), quote::literal(&target.sql));
                let sql = format!(
                    "SELECT CASE WHEN t.typispreferred AND t.typcategory = s.typcategory THEN 'preferred' ELSE 'implicit' END \
                     FROM pg_catalog.pg_type s, pg_catalog.pg_type t, pg_catalog.pg_cast \
                     WHERE s.oid = {source}::pg_catalog.regtype AND t.oid = {target}::pg_catalog.regtype \
                     AND castcontext = 'i' AND (castsource, casttarget) IN ((s.oid, t.oid), (s.typelem, t.typelem))"
                );
                return self.ask_once(None, &sql).await;
            }
        };
        Ok(if fits { "implicit" } else { "" }.into())
    }
}
