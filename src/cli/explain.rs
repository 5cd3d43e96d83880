//! `shardwire explain`: the plan of a statement, and why it takes those shards. The statement is described, never run.

use tokio_postgres::Client;
use tokio_postgres::types::{Kind, Type};

use super::say;
use super::target::DatabaseArgs;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::sqlstate;
use shardwire_base::wire::{Column, Description, Parameter};
use shardwire_planner::{self as planner, Arguments, Context, Destination, Plan, Probes};
use shardwire_sql::lexer::{Lexed, Statement};
use shardwire_sql::quote;

#[derive(clap::Args)]
pub struct ExplainArgs {
    #[command(flatten)]
    target: DatabaseArgs,
    /// The schemas to look names up in
    #[arg(long, value_name = "SCHEMA,..", value_delimiter = ',', default_value = "public")]
    search_path: Vec<String>,
    /// One statement, or several
    #[arg(value_name = "SQL")]
    sql: String,
    /// The values of $1, $2 and so on; a key without its value could be on any shard
    #[arg(value_name = "VALUE", allow_negative_numbers = true)]
    values: Vec<String>,
}

pub async fn run(args: ExplainArgs) -> Result<()> {
    let inspection = args.target.inspect().await?;
    let client = inspection.topology.shard(ShardId::HOME)?.control().await?;
    let schemas: Vec<String> = args.search_path.iter().map(|schema| quote::name(schema)).collect();
    client.batch_execute(&format!("SET search_path TO {}", schemas.join(", "))).await?;
    let parameters: Vec<Parameter> = args.values.iter().map(Parameter::text).collect();
    let (map, lexed) = (&inspection.topology.map, Lexed::new(&args.sql)?);
    if lexed.statements().next().is_none() {
        return Err(Error::new(sqlstate::SYNTAX_ERROR, "there is no statement to explain"));
    }
    for statement in lexed.statements() {
        let context =
            Context { catalog: &inspection.catalog, map, search_path: &args.search_path, parameter_types: &[] };
        let route = planner::route(&statement, &context)?;
        let types =
            if route.describable { describe(statement.sql(), &[], &client).await?.parameter_types } else { vec![] };
        let arguments = Arguments { statement: &statement, parameters: &parameters, types: &types };
        let outline = match route.destination(&arguments, map) {
            Destination::Distributed => {
                let plan = plan_by(&statement, &Context { parameter_types: &types, ..context }, &client).await?;
                plan.root.outline(&arguments, map, &|_| Vec::new())
            }
            _ => route.outline(&arguments, map),
        };
        outline.lines().iter().for_each(|line| say!("{line}"));
    }
    Ok(())
}

/// Plans a statement over several shards, with a connection of the router's own to describe its parts.
pub async fn plan_by(statement: &Statement<'_>, context: &Context<'_>, client: &Client) -> Result<Plan> {
    let mut probes = Probes::default();
    loop {
        let planned = planner::plan(statement, context, &mut probes);
        let wanted = probes.take_wanted()?;
        if wanted.is_empty() {
            return planned;
        }
        for (sql, types) in wanted {
            let columns = describe(&sql, &types, client).await?.columns.unwrap_or_default();
            probes.answer((sql, types), columns);
        }
    }
}

pub async fn describe(sql: &str, types: &[u32], client: &Client) -> Result<Description> {
    let types: Vec<Type> =
        types.iter().map(|&oid| Type::new(String::new(), oid, Kind::Simple, String::new())).collect();
    let prepared = client.prepare_typed(sql, &types).await?;
    let column = |column: &tokio_postgres::Column| Column {
        type_oid: column.type_().oid(),
        type_modifier: column.type_modifier(),
        ..Column::text(column.name())
    };
    let columns = Some(prepared.columns().iter().map(column).collect());
    Ok(Description { parameter_types: prepared.params().iter().map(Type::oid).collect(), columns })
}
