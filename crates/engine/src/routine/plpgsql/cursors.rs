//! `OPEN`, `FETCH`, `MOVE` and `CLOSE`. A routine's cursor is one of the client's, so a function can return it.

use super::commands::Prepared;
use super::{Frame, NULL_NOT_ALLOWED};
use crate::routine::machine::Machine;
use crate::routine::value::{Table, Value};
use crate::routine::{BoundSql, postgres_error};
use shardwire_base::error::{Error, Result};
use shardwire_base::{sqlstate, type_oid};
use shardwire_sql::plpgsql::{Command, Cursor, CursorArgument, Path};
use shardwire_sql::quote;

/// The quoted name of the portal that a cursor variable refers to.
fn portal_of(frame: &Frame<'_>, cursor: &[String]) -> Result<String> {
    let is_null = || postgres_error(NULL_NOT_ALLOWED, format!("cursor variable \"{}\" is null", cursor.join(".")));
    Ok(quote::name(&frame.variables.get(cursor)?.text.ok_or_else(is_null)?))
}

impl Machine<'_> {
    /// Returns the portal's quoted name.
    pub(super) async fn open_cursor(
        &mut self,
        frame: &mut Frame<'_>,
        cursor: &[String],
        mut scroll: Option<bool>,
        command: Option<&Command>,
        arguments: &[CursorArgument],
    ) -> Result<String> {
        let (slot, _) = frame.variables.require(cursor)?;
        let prepared = match (command, frame.variables.slots[slot].cursor.clone()) {
            (Some(command), _) => self.prepare_query(frame, command).await?,
            (None, Some((declared, depth))) => {
                scroll = declared.scroll;
                self.prepare_declared(frame, &declared, depth, arguments).await?
            }
            (None, None) => {
                return Err(postgres_error(sqlstate::SYNTAX_ERROR, "the cursor was declared without a query"));
            }
        };
        if prepared.changes_rows {
            let message = format!("{} opens a cursor over a data change", frame.definition.title);
            return Err(Error::refused(message, "Read its rows with FOR .. IN."));
        }
        if frame.variables.slots[slot].value.text.is_none() {
            if frame.variables.slots[slot].is_constant {
                return Err(postgres_error("22005", format!("variable \"{}\" is declared CONSTANT", cursor.join("."))));
            }
            self.host.state().unnamed_cursors += 1;
            // A shard numbers the cursors of the functions that it runs in the same way.
            let name = format!("<unnamed portal {} of the router>", self.host.state().unnamed_cursors);
            frame.variables.slots[slot].value.text = Some(name);
        }
        let (portal, BoundSql { sql, arguments }) = (portal_of(frame, cursor)?, prepared.query);
        let scroll = scroll.map_or("", |scrolls| if scrolls { "SCROLL" } else { "NO SCROLL" });
        self.run_as_it_is(&BoundSql { sql: format!("DECLARE {portal} {scroll} CURSOR FOR {sql}"), arguments }, 0)
            .await?;
        Ok(portal)
    }

    /// The query sees its parameters, and the variables of the `depth` scopes around its declaration.
    async fn prepare_declared(
        &mut self,
        frame: &mut Frame<'_>,
        cursor: &Cursor,
        depth: usize,
        arguments: &[CursorArgument],
    ) -> Result<Prepared> {
        let mut values: Vec<(&str, Value)> = Vec::new();
        for (at, argument) in arguments.iter().enumerate() {
            let by_name = cursor.parameters.iter().find(|(name, _)| argument.name.as_ref() == Some(name));
            let Some((name, of)) = by_name.or(cursor.parameters.get(at)) else { continue };
            let (value, data_type) =
                (self.evaluate(frame, &argument.value).await?, self.type_named(of, &frame.variables).await?);
            values.push((name, self.convert(value, &data_type).await?));
        }
        let hidden = frame.variables.scopes.split_off(depth.min(frame.variables.scopes.len()));
        frame.variables.open(None);
        values.into_iter().for_each(|(name, value)| _ = frame.variables.declare(name, value));
        let prepared = self.prepare(frame, &cursor.query, None).await;
        frame.variables.close_to(frame.variables.scopes.len() - 1);
        frame.variables.scopes.extend(hidden);
        prepared
    }

    pub(super) async fn fetch(
        &mut self,
        frame: &mut Frame<'_>,
        cursor: &[String],
        direction: &str,
        count: Option<&str>,
        targets: &[Path],
    ) -> Result<()> {
        let portal = portal_of(frame, cursor)?;
        let is_null = || postgres_error(NULL_NOT_ALLOWED, "relative or absolute cursor position is null");
        let count = match count {
            Some(count) => self.evaluate_as(frame, count, type_oid::INT4).await?.text.ok_or_else(is_null)?,
            None => String::new(),
        };
        let verb = if targets.is_empty() { "MOVE" } else { "FETCH" };
        let mut table = self.run_text(format!("{verb} {direction} {count} FROM {portal}")).await?;
        frame.row_count = table.row_count();
        frame.set_found(frame.row_count > 0);
        self.assign_row(frame, targets, &table.columns, table.rows.pop().unwrap_or_default()).await
    }

    pub(super) async fn close_cursor(&mut self, frame: &mut Frame<'_>, cursor: &[String]) -> Result<()> {
        self.run_text(format!("CLOSE {}", portal_of(frame, cursor)?)).await.map(drop)
    }

    pub(super) async fn run_text(&mut self, sql: String) -> Result<Table> {
        self.run_as_it_is(&BoundSql::new(sql, &[], Vec::new()), 0).await
    }
}
