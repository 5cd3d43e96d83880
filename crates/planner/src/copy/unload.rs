//! `COPY TO`: the shards' own output one after the other, or the rows of a plan written out by the router.

use std::sync::Arc;

use super::{Options, check_is_on_client, data_columns};
use crate::write::{self, Write};
use crate::{Arguments, Context, Destination, Outline, Probes, Read, shard_list};
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{Distribution, ShardId, ShardMap, ShardSet};
use shardwire_base::sqlstate;
use shardwire_catalog::{Effects, Oid, Relation};
use shardwire_sql::lexer::{OwnedStatement, Statement};
use shardwire_sql::parse::{self, Body, Span};
use shardwire_sql::quote;
use shardwire_sql::utility::Copy;

#[derive(Debug)]
pub struct CopyOut {
    /// What the shards run. For a plan it copies no row, and gives what goes before and after the rows.
    pub sql: String,
    pub options: Options,
    pub producer: Producer,
    pub access: Access,
    pub effects: Effects,
}

#[derive(Debug)]
pub enum Producer {
    /// With the types of the columns, where some shard may know them by other OIDs.
    Shards(ShardSet, Vec<Oid>),
    /// With the names of the columns.
    Read(Arc<Read>, Vec<String>),
    Write(Arc<Write>, Vec<String>),
}

pub(super) fn table(
    statement: &Statement,
    copy: &Copy,
    table: Option<&Relation>,
    listed: Option<&[String]>,
    options: Options,
    context: &Context,
) -> Result<CopyOut> {
    let producer = match table.map(|table| (table, &table.distribution)) {
        Some((table, &Distribution::Sharded { colo, .. })) => {
            check_is_on_client(copy)?;
            check_policies(table, context)?;
            let types = data_columns(table, listed)?.iter().map(|column| column.type_oid).collect();
            Producer::Shards(context.map.shards_of(colo).clone(), types)
        }
        _ => Producer::Shards(ShardSet::one(ShardId::HOME), Vec::new()),
    };
    Ok(CopyOut {
        sql: statement.sql().to_owned(),
        options,
        producer,
        access: Access::Read,
        effects: Effects::default(),
    })
}

fn check_policies(table: &Relation, context: &Context) -> Result<()> {
    let is_ready = context.catalog.policy_plan(table.oid).is_none_or(|plan| plan.is_installed());
    if is_ready { Ok(()) } else { Err(table.policies_not_ready()) }
}

pub(super) fn query(
    statement: &Statement,
    copy: &Copy,
    span: Span,
    options: Options,
    context: &Context,
    probes: &mut Probes,
) -> Result<CopyOut> {
    let owned = OwnedStatement::new(statement.slice(span.range()))?;
    let query = owned.statement();
    let route = crate::router::route(&query, context)?;
    let destination = route.destination(&Arguments { statement: &query, parameters: &[], types: &[] }, context.map);
    let one_shard = match destination {
        Destination::Anywhere => Some(ShardId::HOME),
        Destination::Shard(shard) => Some(shard),
        Destination::Distributed => None,
    };
    if one_shard != Some(ShardId::HOME) {
        check_is_on_client(copy)?;
    }
    let columns = probes.columns(query.sql(), &[])?;
    let (sql, producer) = match one_shard {
        Some(shard) => {
            let types = columns.iter().map(|column| column.type_oid).collect();
            (statement.sql().to_owned(), Producer::Shards(ShardSet::one(shard), types))
        }
        None => {
            let names: Vec<String> = columns.into_iter().map(|column| column.name).collect();
            let nulls =
                names.iter().map(|name| format!("NULL AS {}", quote::name(name))).collect::<Vec<_>>().join(", ");
            let sql = format!("COPY (SELECT {nulls} WHERE false) {}", statement.slice(copy.tail.range()));
            (sql, planned(&query, names, &options, context, probes)?)
        }
    };
    Ok(CopyOut { sql, options, producer, access: route.access, effects: route.effects })
}

fn planned(
    query: &Statement,
    names: Vec<String>,
    options: &Options,
    context: &Context,
    probes: &mut Probes,
) -> Result<Producer> {
    if options.encoding.is_some() {
        return Err(Error::refused(
            "COPY of a query over several shards cannot convert to another ENCODING",
            "Copy it as UTF-8 and convert the file, or copy a whole table.",
        ));
    }
    let is_change = |body: &Body| matches!(body, Body::Change(_));
    let writes = parse::parse(query).is_ok_and(|query| {
        is_change(&query.body) || query.with.iter().flat_map(|with| &with.ctes).any(|cte| is_change(&cte.query.body))
    });
    match writes {
        true if names.is_empty() => {
            Err(Error::new(sqlstate::FEATURE_NOT_SUPPORTED, "COPY query must have a RETURNING clause"))
        }
        true => Ok(Producer::Write(Arc::new(write::plan(query, context, probes)?), names)),
        false => Ok(Producer::Read(Arc::new(Read::plan(query.sql(), context, probes)?), names)),
    }
}

impl CopyOut {
    pub fn shards(&self, arguments: &Arguments, map: &ShardMap) -> ShardSet {
        match &self.producer {
            Producer::Shards(shards, _) => shards.clone(),
            Producer::Read(read, _) => read.shards(arguments, map),
            Producer::Write(write, _) => write.shards(arguments, map),
        }
    }

    pub fn outline(&self, arguments: &Arguments, map: &ShardMap) -> Outline {
        match &self.producer {
            Producer::Shards(shards, _) => {
                Outline::new(format!("Copy out from {}", shard_list(shards))).detail("SQL", &self.sql)
            }
            Producer::Read(read, _) => Outline::new("Copy out").child(read.outline(arguments, map, &|_| Vec::new())),
            Producer::Write(write, _) => Outline::new("Copy out").child(write.outline(arguments, map, &|_| Vec::new())),
        }
    }
}
