//! `DECLARE`, `FETCH` and `CLOSE`. A cursor over a single shard is that shard's own. One over several is a
//! paused plan in the router.

use std::sync::Arc;

use super::Session;
use super::dispatch::{Dispatch, Timing};
use super::rewriting::Running;
use crate::portal::{self, BoundStatement, PlanRun, Portal, PortalLife, PortalState, Relayed};
use crate::prepared::{Naming, Prepared};
use crate::session_effects::SessionEffects;
use shardwire_base::access::Access;
use shardwire_base::error::Result;
use shardwire_base::placement::ShardId;
use shardwire_base::wire::frontend::{Formats, Subject};
use shardwire_base::wire::{Column, Format};
use shardwire_cluster::connection::{Reply, ReplyAction, Request};
use shardwire_engine::{CursorRow, planning};
use shardwire_planner::write::{CursorUse, Updatable};
use shardwire_planner::{Arguments, Route};
use shardwire_sql::command::{Declare, Direction};
use shardwire_sql::lexer::{OwnedStatement, Statement};
use shardwire_sql::quote;

impl Session {
    pub(super) async fn declare(
        &mut self,
        declare: &Declare,
        statement: &Statement<'_>,
        bound: Option<&BoundStatement>,
    ) -> Result<()> {
        let (types, parameters) = bound.map_or((&[][..], &[][..]), |bound| (bound.prepared.types(), &bound.parameters));
        if !declare.hold && !self.is_in_clients_block() {
            // Postgres finds what is wrong with the query before it looks for a transaction block.
            self.txn.describe(statement.sql(), types).await?;
            self.txn.require_block("DECLARE CURSOR")?;
        }
        self.free_portal_name(declare.name.as_bytes()).await?;
        let source = OwnedStatement::new(statement.slice(declare.query.clone()))?;
        let prepared = Prepared::new(source, types.to_vec(), Naming::Unnamed);
        let query = prepared.statement();
        let route = self.route(&query, types).await?;
        // In a routine that reads with its caller's snapshot, it takes a plan to borrow that.
        let dispatch = match self.txn.caller_snapshot() {
            Some(_) => Dispatch::Distribute,
            None => self.dispatch(&route, &Arguments { statement: &query, parameters, types }, Timing::Later).await?,
        };
        let state = match dispatch {
            Dispatch::Distribute => {
                // Postgres rejects what a cursor cannot be, such as a write.
                self.txn.describe(statement.sql(), types).await?;
                // Drivers that ask for binary here ask for it in FETCH too.
                let binary = declare.binary || bound.is_some_and(|bound| bound.formats.contains(&Format::Binary));
                let formats = Formats::from_iter(binary.then_some(Format::Binary));
                let bound = BoundStatement { prepared, parameters: parameters.to_vec(), formats };
                let mut run = self.plan_cursor(bound, route, declare.hold).await?;
                run.start_cursor(declare, &mut self.run_context()).await?;
                PortalState::Distributed(run)
            }
            Dispatch::Relay(shard, _) => {
                let arguments = Arguments { statement: &query, parameters, types };
                SessionEffects::check_cursor(&route, self.txn.catalog())?;
                let (sql, parameters) = match self.rewrite(&route, &arguments, Running::Relayed(shard)).await? {
                    Some(it) => {
                        let head = statement.slice(0..declare.query.start);
                        (format!("{head} {}", it.source.statement().text), it.parameters)
                    }
                    // `pg_cursors` shows the semicolon too.
                    None if statement.text.strip_suffix(';') == Some(statement.sql()) => {
                        (statement.text.to_owned(), parameters.to_vec())
                    }
                    None => (statement.sql().to_owned(), parameters.to_vec()),
                };
                let participant = self.txn.participant(shard)?;
                participant.expect(&route.effects);
                if declare.hold {
                    participant.expect_held_cursor();
                    participant.unpreparable = true;
                }
                participant.send(&Request { sql: &sql, types, parameters: &parameters, result_formats: &[] });
                self.socket.unless_gone(participant.settle()).await?;
                PortalState::Relayed(Relayed {
                    shard,
                    formats: Formats::from_elem(Format::Binary, 1),
                    session_effects: None,
                    incidental: false,
                    chosen_by: None,
                })
            }
        };
        let life = if declare.hold { PortalLife::HeldOnCommit } else { PortalLife::Transaction };
        self.add_portal(declare.name.as_bytes(), life, state);
        self.portals.note_declared(declare, statement.text);
        Ok(())
    }

    /// Adds the hidden columns that `WHERE CURRENT OF` needs, if the role may read them and the query can have them.
    async fn plan_cursor(&mut self, bound: BoundStatement, route: Arc<Route>, is_held: bool) -> Result<Box<PlanRun>> {
        if self.steps_through(&route) {
            let mut run = self.plan_run(bound, route).await?;
            return Box::pin(self.declare_routines(&mut run, is_held)).await.map(|()| run);
        }
        let types = bound.prepared.types();
        let (mut updatable, sql) =
            Updatable::of(bound.prepared.statement().sql(), &planning::context(&self.txn, types));
        if let Some(sql) = sql {
            let question = updatable.is_readable();
            let (_, replies) = self.txn.ask(|connection| connection.send(&Request::new(&question))).await?;
            if Reply::text_rows(&replies)?.into_iter().flatten().flatten().any(|value| value == "t") {
                let prepared = Prepared::new(OwnedStatement::new(&sql)?, types.to_vec(), Naming::Unnamed);
                let (parameters, formats) = (bound.parameters.clone(), bound.formats.clone());
                match self.plan_run(BoundStatement { prepared, parameters, formats }, Arc::clone(&route)).await {
                    Ok(run) => return Ok(run.with_positions(updatable)),
                    Err(error) if error.is_refusal() && !error.is_from_postgres() => {}
                    Err(error) => return Err(error),
                }
            }
            updatable = Updatable { tables: Vec::new(), has_others: true };
        }
        Ok(self.plan_run(bound, route).await?.with_positions(updatable))
    }

    /// Where the cursor of a `WHERE CURRENT OF` stands.
    pub(super) fn cursor_row(&self, cursor: &CursorUse) -> Result<CursorRow> {
        match self.portals.get(cursor.name.as_bytes()) {
            Some(Portal { state: PortalState::Distributed(run), life, .. }) => {
                run.current_row(cursor, *life, &self.txn)
            }
            _ => self.cursor_shard(&cursor.name).map(CursorRow::OnShard),
        }
    }

    pub(super) fn is_distributed(&self, cursor: &str) -> bool {
        matches!(self.portals.get(cursor.as_bytes()), Some(Portal { state: PortalState::Distributed(_), .. }))
    }

    pub(super) fn cursor_shard(&self, cursor: &str) -> Result<ShardId> {
        match self.portals.get(cursor.as_bytes()).map(|portal| &portal.state) {
            Some(PortalState::Relayed(relayed)) => Ok(relayed.shard),
            _ => self.shard_of_unknown_cursor().ok_or_else(|| portal::missing("cursor", cursor.as_bytes())),
        }
    }

    /// Where a cursor that a function opened would be: on the only shard that is held, or else the lowest.
    pub(super) fn shard_of_unknown_cursor(&self) -> Option<ShardId> {
        self.txn.participants().first().map(|participant| participant.shard())
    }

    pub(super) async fn cursor_columns(&mut self, cursor: &str, fetch: &Prepared) -> Result<Option<Vec<Column>>> {
        if let Some(Portal { state: PortalState::Distributed(run), .. }) = self.portals.get(cursor.as_bytes()) {
            return Ok(run.columns().map(<[_]>::to_vec));
        }
        let Ok(shard) = self.cursor_shard(cursor) else { return Ok(None) };
        self.enter().await?;
        let participant = self.relay_to(Some(shard), Access::Read).await?;
        participant.ask_description(fetch.statement().text, &[]);
        Ok(participant.description().await?.columns)
    }

    /// `FETCH` or `MOVE` in a cursor over several shards. Returns the command tag.
    pub(super) async fn fetch(
        &mut self,
        cursor: &str,
        direction: Direction,
        send: bool,
        formats: &[Format],
    ) -> Result<String> {
        let name = cursor.as_bytes();
        let mut portal = self.portals.take(name).ok_or_else(|| portal::missing("cursor", name))?;
        let moved = match &mut portal.state {
            PortalState::Distributed(run) => self.move_cursor(run, direction, send.then_some(formats)).await,
            _ => Err(portal::missing("cursor", name)),
        };
        // A committed cursor `WITH HOLD` has stored its rows, so it stays usable after the router's own refusals.
        if let (Err(error), PortalState::Distributed(run)) = (&moved, &mut portal.state)
            && (portal.life != PortalLife::Held || !error.is_refusal())
        {
            run.fail(name);
        }
        self.portals.put(name, portal);
        Ok(format!("{} {}", if send { "FETCH" } else { "MOVE" }, moved?))
    }

    async fn move_cursor(
        &mut self,
        run: &mut PlanRun,
        direction: Direction,
        formats: Option<&[Format]>,
    ) -> Result<i64> {
        if run.awaits_routines() {
            formats.into_iter().for_each(|formats| run.bound.formats = formats.into());
            Box::pin(self.run_routines(run, false)).await?;
        }
        run.move_cursor(direction, formats, &mut self.run_context()).await
    }

    pub(super) async fn close_cursors(&mut self, cursor: Option<&str>) -> Result<&'static str> {
        let Some(cursor) = cursor else {
            for name in self.portals.names() {
                self.close_portal(&name).await?;
            }
            return Ok("CLOSE CURSOR ALL");
        };
        if self.portals.get(cursor.as_bytes()).is_some() {
            self.close_portal(cursor.as_bytes()).await?;
        } else {
            let shard = self.cursor_shard(cursor)?;
            self.txn.query(shard, &format!("CLOSE {}", quote::name(cursor)), &[]).await?;
        }
        Ok("CLOSE CURSOR")
    }

    pub(super) async fn close_portal(&mut self, name: &[u8]) -> Result<()> {
        let Some(portal) = self.portals.take(name) else { return Ok(()) };
        match portal.state {
            PortalState::Relayed(relayed) => {
                self.enter().await?;
                let participant = self.txn.join_one(relayed.shard, Access::Read).await?;
                participant.close(Subject::Portal, name, ReplyAction::Swallow);
                if portal.life != PortalLife::Transaction {
                    participant.expect_held_cursor();
                }
                Ok(())
            }
            PortalState::Distributed(mut run) => self.finish_run(&mut run).await,
            PortalState::Command(_) | PortalState::Spent => Ok(()),
        }
    }
}
