//! `shardwire explain`: the plan of a statement, and why it takes those shards. The statement is described, never run.

use std::sync::Arc;

use bytes::BytesMut;
use futures_util::TryStreamExt;
use tokio_postgres::types::{Format, IsNull, Kind, ToSql, Type, to_sql_checked};
use tokio_postgres::{Client, Row};

use super::say;
use super::target::DatabaseArgs;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::sqlstate;
use shardwire_base::wire::{Column, Description, Parameter, Parameters};
use shardwire_engine::planner_thread::Planning;
use shardwire_planner::{self as planner, Answer, Arguments, Context, Destination, Plan, Wanted};
use shardwire_sql::lexer::Lexed;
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
    let catalog = Arc::new(inspection.catalog);
    let client = inspection.topology.shard(ShardId::HOME)?.control().await?;
    let schemas: Vec<String> = args.search_path.iter().map(|schema| quote::name(schema)).collect();
    client.batch_execute(&format!("SET search_path TO {}", schemas.join(", "))).await?;
    let parameters: Vec<Parameter> = args.values.iter().map(Parameter::text).collect();
    let (map, lexed) = (&inspection.topology.map, Lexed::new(&args.sql)?);
    if lexed.statements().next().is_none() {
        return Err(Error::new(sqlstate::SYNTAX_ERROR, "there is no statement to explain"));
    }
    for statement in lexed.statements() {
        let context = Context { catalog: &catalog, map, search_path: &args.search_path, parameter_types: &[] };
        let route = planner::route(&statement, &context)?;
        let types =
            if route.describable { describe(statement.sql(), &[], &client).await?.parameter_types } else { vec![] };
        let arguments = Arguments { statement: &statement, parameters: &parameters, types: &types };
        let outline = match route.destination(&arguments, map) {
            Destination::Distributed => {
                let planning = Planning::start(
                    &statement,
                    Arc::clone(&catalog),
                    map.clone(),
                    args.search_path.clone(),
                    types.clone(),
                );
                let plan = plan_by(planning, &parameters, &client, "").await?;
                plan.root.outline(&arguments, map, &|_| Vec::new())
            }
            _ => route.outline(&arguments, map),
        };
        outline.lines().iter().for_each(|line| say!("{line}"));
    }
    Ok(())
}

/// Answers the planner's questions with a connection of the router's own. `given` are values of parameters, as text, and
/// `comment` is appended to each query that is run.
pub async fn plan_by(mut planning: Planning, given: &Parameters, client: &Client, comment: &str) -> Result<Plan> {
    while let Some(question) = planning.question().await {
        let mut answer = Answer::default();
        match question.wanted {
            Wanted::Columns => {
                answer.columns = describe(&question.sql, &question.types, client).await?.columns.unwrap_or_default()
            }
            Wanted::Rows(_) => {
                let parameters = question.parameters(given).into_iter().map(TextParameter).zip(named(&question.types));
                let sql = format!("{}{comment}", question.sql);
                let rows: Vec<Row> = client.query_typed_raw(&sql, parameters).await?.try_collect().await?;
                let text = |row: &Row| (0..row.len()).map(|at| row.try_get(at)).collect::<Result<_, _>>();
                answer.rows = rows.iter().map(text).collect::<Result<_, _>>()?;
            }
        }
        planning.answer(answer);
    }
    planning.finish().await
}

/// A value of any type, which Postgres reads from its text.
#[derive(Debug)]
struct TextParameter(Parameter);

impl ToSql for TextParameter {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, Box<dyn std::error::Error + Sync + Send>> {
        out.extend_from_slice(self.0.value.as_deref().unwrap_or_default());
        Ok(if self.0.value.is_some() { IsNull::No } else { IsNull::Yes })
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    fn encode_format(&self, _: &Type) -> Format {
        Format::Text
    }

    to_sql_checked!();
}

fn named(types: &[u32]) -> Vec<Type> {
    types.iter().map(|&oid| Type::new(String::new(), oid, Kind::Simple, String::new())).collect()
}

pub async fn describe(sql: &str, types: &[u32], client: &Client) -> Result<Description> {
    let prepared = client.prepare_typed(sql, &named(types)).await?;
    let column = |column: &tokio_postgres::Column| Column {
        type_oid: column.type_().oid(),
        type_modifier: column.type_modifier(),
        ..Column::text(column.name())
    };
    let columns = Some(prepared.columns().iter().map(column).collect());
    Ok(Description { parameter_types: prepared.params().iter().map(Type::oid).collect(), columns })
}
