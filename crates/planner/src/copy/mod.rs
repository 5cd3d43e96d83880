//! Plans `COPY`. The shards are sent the user's own statement wherever they can be, so they judge its options.

mod load;
mod options;
mod unload;

pub use self::load::{CopyIn, KeyField, Placement};
pub use self::options::Columns;
pub use self::options::{Format, Options};
pub use self::unload::{CopyOut, Producer};
use super::{Context, Destination, Probes, Route, router, unreadable};
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_catalog::{Generated, Relation, TableColumn, WriteCommand};
use shardwire_sql::lexer::{OwnedStatement, Statement};
use shardwire_sql::parse::{Name, Unreadable};
use shardwire_sql::utility::{self, Copy, CopyDirection, CopySubject, Kind};

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "it is taken apart at once")]
pub enum Planned {
    In(CopyIn),
    Out(CopyOut),
}

pub fn route(statement: &Statement, context: &Context) -> Result<Route> {
    let mut route = Route::fixed(Destination::Distributed, Access::Read);
    let Ok(copy) = parse(statement) else { return Ok(route) };
    match &copy.subject {
        CopySubject::Query(span) => {
            let query = router::route(&OwnedStatement::new(statement.slice(span.range()))?.statement(), context)?;
            (route.access, route.effects, route.unknown_names) = (query.access, query.effects, query.unknown_names);
        }
        CopySubject::Table { name, .. } => match relation(name, context) {
            Some(table) if copy.direction == CopyDirection::In => {
                (route.access, route.effects) = (Access::Write, load::effects(table));
            }
            Some(_) => {}
            None => route.unknown_names = true,
        },
    }
    Ok(router::with_session_effects(route, statement, context))
}

pub fn plan(statement: &Statement, context: &Context, probes: &mut Probes) -> Result<Planned> {
    let copy = parse(statement).map_err(|problem| unreadable::utility_refusal(statement, problem))?;
    let options = Options::new(&copy.options)?;
    let (name, columns) = match &copy.subject {
        CopySubject::Query(span) => {
            return unload::query(statement, &copy, *span, options, context, probes).map(Planned::Out);
        }
        CopySubject::Table { name, columns } => (name, columns.as_deref()),
    };
    let table = relation(name, context);
    let fault = table.and_then(|table| match copy.direction {
        CopyDirection::In => table.write_fault(WriteCommand::Insert),
        CopyDirection::Out => table.fault.as_ref(),
    });
    if let Some(fault) = fault {
        return Err(fault.clone());
    }
    match copy.direction {
        CopyDirection::In => load::plan(statement, &copy, table, columns, options, context).map(Planned::In),
        CopyDirection::Out => unload::table(statement, &copy, table, columns, options, context).map(Planned::Out),
    }
}

fn parse(statement: &Statement) -> Result<Copy, Unreadable> {
    match utility::parse(statement)?.kind {
        Kind::Copy(copy) => Ok(copy),
        _ => Err(Unreadable::Syntax(0)),
    }
}

fn relation<'a>(name: &Name, context: &Context<'a>) -> Option<&'a Relation> {
    context.catalog.relation(name.schema.as_deref(), &name.name, context.search_path)
}

/// A file on a server is one shard's file.
fn check_is_on_client(copy: &Copy) -> Result<()> {
    if !copy.is_on_server {
        return Ok(());
    }
    Err(Error::refused(
        "COPY with a file or a program on the server cannot span several shards",
        "Use FROM STDIN or TO STDOUT, as psql's \\copy does.",
    ))
}

/// The columns of the data, in its order.
fn data_columns<'a>(table: &'a Relation, listed: Option<&[String]>) -> Result<Vec<&'a TableColumn>> {
    let named = |name: &String| {
        let unknown = || {
            Error::new(
                sqlstate::UNDEFINED_COLUMN,
                format!("column \"{name}\" of relation \"{}\" does not exist", table.name),
            )
        };
        table.columns.iter().find(|column| column.name == *name).ok_or_else(unknown)
    };
    match listed {
        Some(names) => names.iter().map(named).collect(),
        None => Ok(table.columns.iter().filter(|column| column.generated != Generated::Expression).collect()),
    }
}
