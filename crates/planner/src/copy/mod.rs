//! Plans `COPY`. The shards are sent the user's own statement wherever they can be, so they judge its options.

mod cursor;
mod load;
mod options;
mod syntax;
mod unload;

pub use self::load::{CopyIn, KeyField, Placement};
pub use self::options::Columns;
pub use self::options::{Format, Options};
use self::syntax::{Copy, Direction, Subject};
pub use self::unload::{CopyOut, Producer};
use super::{Context, Destination, Probes, Route, router};
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_catalog::{Generated, Relation, TableColumn, WriteCommand};
use shardwire_sql::lexer::{OwnedStatement, Statement};

#[derive(Debug)]
pub enum Planned {
    In(CopyIn),
    Out(CopyOut),
}

pub fn route(statement: &Statement, context: &Context) -> Result<Route> {
    let mut route = Route::fixed(Destination::Distributed, Access::Read);
    let Some(copy) = syntax::parse(statement) else { return Ok(route) };
    match &copy.subject {
        Subject::Query(span) => {
            let query = router::route(&OwnedStatement::new(statement.slice(span.clone()))?.statement(), context)?;
            (route.access, route.effects, route.unknown_names) = (query.access, query.effects, query.unknown_names);
        }
        Subject::Table { name, .. } => match relation(name, context) {
            Some(table) if copy.direction == Direction::In => {
                (route.access, route.effects) = (Access::Write, load::effects(table));
            }
            Some(_) => {}
            None => route.unknown_names = true,
        },
    }
    Ok(router::with_session_effects(route, statement, context))
}

pub fn plan(statement: &Statement, context: &Context, probes: &mut Probes) -> Result<Planned> {
    let copy = syntax::parse(statement).ok_or_else(|| {
        Error::refused("this form of COPY is not supported", "Write COPY table (columns) FROM STDIN WITH (options).")
    })?;
    let options = Options::new(&copy.options)?;
    let (name, columns) = match &copy.subject {
        Subject::Query(span) => {
            return unload::query(statement, &copy, span.clone(), options, context, probes).map(Planned::Out);
        }
        Subject::Table { name, columns } => (name, columns.as_deref()),
    };
    let table = relation(name, context);
    let fault = table.and_then(|table| match copy.direction {
        Direction::In => table.write_fault(WriteCommand::Insert),
        Direction::Out => table.fault.as_ref(),
    });
    if let Some(fault) = fault {
        return Err(fault.clone());
    }
    match copy.direction {
        Direction::In => load::plan(statement, &copy, table, columns, options, context).map(Planned::In),
        Direction::Out => unload::table(statement, &copy, table, columns, options, context).map(Planned::Out),
    }
}

fn relation<'a>(name: &cursor::TableName, context: &Context<'a>) -> Option<&'a Relation> {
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
