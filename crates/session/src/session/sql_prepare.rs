//! SQL's `PREPARE`, `EXECUTE` and `DEALLOCATE`, over the same statements as the protocol's.

use std::sync::Arc;

use super::Session;
use super::rewriting::Running;
use crate::portal::BoundStatement;
use crate::prepared::{Naming, Prepared};
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::type_oid;
use shardwire_base::wire::{Parameter, backend};
use shardwire_cluster::connection::{Reply, Request};
use shardwire_planner::{Arguments, Destination, Transport};
use shardwire_sql::command::Command;
use shardwire_sql::lexer::OwnedStatement;

impl Session {
    /// `types` is the parenthesised list as written, or empty. `text` is the whole message.
    pub(super) async fn sql_prepare(&mut self, name: &str, types: &str, body: &str, text: &str) -> Result<()> {
        let probe = format!("sw_prepare_{}", rand::random::<u64>());
        let read_types = format!(
            "SELECT t::pg_catalog.oid FROM pg_catalog.pg_prepared_statements, pg_catalog.unnest(parameter_types) t \
             WHERE name = '{probe}'"
        );
        let (shard, replies) = self
            .socket
            .unless_gone(self.txn.ask(|connection| {
                connection.run(&format!("PREPARE {probe} {types} AS {body}"));
                connection.send(&Request::new(&read_types));
                connection.run(&format!("DEALLOCATE {probe}"));
            }))
            .await
            .map_err(|error| error.without_field(b'P'))?;
        let oids = self.txn.catalog().oids(shard);
        let to_home = |oid| oids.map_or(oid, |oids| oids.type_to_home(oid));
        let types = Reply::text_rows(&replies)?
            .into_iter()
            .flatten()
            .filter_map(|oid| oid?.parse().ok())
            .map(to_home)
            .collect();
        let prepared = Prepared::new(OwnedStatement::new(body)?, types, Naming::Named);
        prepared.sql_prepare.get_or_init(|| text.to_owned());
        if let Some(hint) = self.hints.commented.take() {
            prepared.hint.get_or_init(|| hint);
        }
        self.description_of(&prepared).await?;
        self.statements.add(name.as_bytes(), prepared, self.txn.database().server().max_prepared_statements)
    }

    /// Turns an `EXECUTE` into the statement that it names, bound to its arguments.
    pub(super) async fn resolve_execute(&mut self, bound: BoundStatement) -> Result<BoundStatement> {
        let Some(Command::Execute { name, arguments, before, has_data }) = &bound.prepared.command else {
            return Ok(bound);
        };
        // As in Postgres, a missing statement is reported when the portal runs.
        let Ok(mut prepared) = self.statements.get(name.as_bytes()) else { return Ok(bound) };
        if prepared.command.is_some() {
            return Err(Error::refused("EXECUTE of a session command is not supported", "Send the command itself."));
        }
        let arguments = bound.prepared.statement().slice(arguments.clone());
        let parameters =
            if prepared.types().is_empty() { Vec::new() } else { self.evaluate(&prepared, name, arguments).await? };
        if self.hints.commented.is_none() {
            self.hints.commented = prepared.commented_hint()?;
        }
        if !before.is_empty() {
            let (before, query) = (bound.prepared.statement().slice(before.clone()), prepared.statement().sql());
            let sql = match has_data {
                true => format!("{before} {query}"),
                // Postgres starts the query even so, and its tag counts the rows.
                false => format!("{before} SELECT * FROM ({query}) AS prepared LIMIT 0"),
            };
            prepared = Prepared::new(OwnedStatement::new(&sql)?, prepared.types().to_vec(), Naming::Unnamed);
        }
        Ok(BoundStatement { prepared, parameters, formats: bound.formats })
    }

    /// Has Postgres compute the arguments, with the casts and the errors of a real `EXECUTE`.
    async fn evaluate(&mut self, prepared: &Arc<Prepared>, name: &str, arguments: &str) -> Result<Vec<Parameter>> {
        self.drain().await?;
        self.enter().await?;
        let arguments = self.tableless(arguments).await?;
        let probe = "sw_arguments";
        // The output of `xml` rewrites its declaration, and a cast to text does not.
        let column =
            |(number, &oid)| format!("${number}{}", if oid == type_oid::XML { "::pg_catalog.text" } else { "" });
        let columns: Vec<_> = (1_usize..).zip(prepared.types()).map(column).collect();
        let (select, execute) = (format!("SELECT {}", columns.join(", ")), format!("EXECUTE {probe} {arguments}"));
        let format = |&oid| Transport::exact_format(oid, self.txn.catalog());
        let formats: Vec<_> = prepared.types().iter().map(format).collect();
        let request = Request { result_formats: &formats, ..Request::new(&execute) };
        let asking = self.txn.ask(|connection| connection.send_with_probe(probe, &select, prepared.types(), &request));
        let (_, replies) = self.socket.unless_gone(asking).await.map_err(|error| {
            let message = error.message().replace(probe, name);
            error.without_field(b'P').with_field(b'M', message)
        })?;
        let Some(Reply::Row(row)) = replies.first() else { return Err(Error::protocol("a shard sent no arguments")) };
        let values = backend::row_values(row)?.zip(formats);
        values
            .map(|(value, format)| Ok(Parameter { value: value?.map(|value| row.slice_ref(value)), format }))
            .collect()
    }

    /// The arguments are computed on whichever shard is at hand, so they must not depend on it. Returns SQL for them.
    async fn tableless(&mut self, arguments: &str) -> Result<String> {
        let select = OwnedStatement::new(&format!("SELECT {arguments}"))?;
        let statement = select.statement();
        let route = self.route(&statement, &[]).await?;
        let arguments = Arguments { statement: &statement, parameters: &[], types: &[] };
        if self.destination(&route, &arguments)? == Destination::Distributed
            || route.access == Access::Write
            || !route.effects.is_empty()
        {
            let hint = "Compute the value in a statement of its own, and pass the result.";
            return Err(Error::refused(
                "an argument of EXECUTE that reads or changes the database is not supported",
                hint,
            ));
        }
        self.txn.expect_sequence_use(&route.effects, route.needs.currval, false);
        let rewritten = self.rewrite(&route, &arguments, Running::Aside).await?;
        let select = rewritten.as_ref().map_or(statement, |it| it.source.statement());
        Ok(select.slice(1..select.tokens.len()).to_owned())
    }

    pub(super) fn deallocate(&mut self, name: Option<&str>) -> Result<&'static str> {
        let Some(name) = name else {
            self.statements.remove_named();
            return Ok("DEALLOCATE ALL");
        };
        self.statements.get(name.as_bytes())?;
        self.statements.remove(name.as_bytes());
        Ok("DEALLOCATE")
    }
}
