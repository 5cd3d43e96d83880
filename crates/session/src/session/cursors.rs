//! SQL cursors. One over a single shard is that shard's own; one over several is a paused plan in the router.

use std::ops::RangeInclusive;
use std::sync::Arc;

use bytes::{BufMut, Bytes};

use super::{Session, relay};
use crate::portal::{self, Bound, History, Life, Portal, Progress, Relayed, Run, State};
use crate::prepared::{Naming, Prepared};
use crate::spool::Spool;
use shardwire_base::access::Access;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;
use shardwire_base::sqlstate;
use shardwire_base::wire::frontend::{Formats, Subject};
use shardwire_base::wire::{Column, Format};
use shardwire_cluster::connection::{ReplyAction, Request};
use shardwire_engine::read::Budget;
use shardwire_planner::{Arguments, Destination};
use shardwire_sql::command::{Declare, Direction};
use shardwire_sql::lexer::{OwnedStatement, Statement};
use shardwire_sql::quote;

impl Session {
    pub(super) async fn declare(
        &mut self,
        declare: &Declare,
        statement: &Statement<'_>,
        bound: Option<&Bound>,
    ) -> Result<()> {
        let (types, parameters) = bound.map_or((&[][..], &[][..]), |bound| (bound.prepared.types(), &bound.parameters));
        if !declare.hold && !self.txn.in_block() {
            self.txn.require_block("DECLARE CURSOR")?;
        }
        self.make_way(declare.name.as_bytes()).await?;
        let source = OwnedStatement::new(statement.slice(declare.query.clone()))?;
        let prepared = Prepared::new(source, types.to_vec(), Naming::Unnamed);
        let query = prepared.statement();
        let route = self.route(&query, types).await?;
        let state = match self.hinted_destination(&route, &Arguments { statement: &query, parameters, types })? {
            Destination::Distributed => {
                // Postgres rejects what a cursor cannot be, such as a write.
                self.txn.describe(statement.sql(), types).await?;
                // Drivers that ask for binary here ask for it in FETCH too.
                let binary = declare.binary || bound.is_some_and(|bound| bound.formats.contains(&Format::Binary));
                let formats = Formats::from_iter(binary.then_some(Format::Binary));
                let mut run =
                    self.plan_run(Bound { prepared, parameters: parameters.to_vec(), formats }, route).await?;
                run.declared_binary = declare.binary;
                self.start_cursor(&mut run, declare).await?;
                State::Distributed(run)
            }
            destination => {
                let shard = if let Destination::Shard(shard) = destination { Some(shard) } else { None };
                let participant = self.relay_to(shard, route.access).await?;
                participant.expect(&route.effects);
                relay::expect(participant, &route);
                if declare.hold {
                    participant.expect_held_cursor();
                    participant.unpreparable = true;
                }
                let shard = participant.shard;
                participant.send(&Request { sql: statement.sql(), types, parameters, result_formats: &[] });
                self.socket.unless_gone(self.txn.participant(shard)?.settle()).await?;
                State::Relayed(Relayed {
                    shard,
                    formats: Formats::from_elem(Format::Binary, 1),
                    session_effects: None,
                    incidental: false,
                })
            }
        };
        let life = if declare.hold { Life::HeldOnCommit } else { Life::Transaction };
        self.portals.put(declare.name.as_bytes(), Portal { serial: self.txn.next_serial(), life, state });
        Ok(())
    }

    async fn start_cursor(&mut self, run: &mut Run, declare: &Declare) -> Result<()> {
        let store = declare.hold || declare.scroll == Some(true);
        self.start_run(run, !store).await?;
        let query = run.bound.prepared.statement();
        let locks_rows =
            (0..query.tokens.len()).any(|at| query.is_word(at, "for") && query.is_any(at + 1, "update share no key"));
        let may_go_back = declare.scroll.unwrap_or(!locks_rows);
        if store {
            if may_go_back {
                run.history = History::NotKept;
            }
            return self.store_rest(run, &[]).await;
        }
        if may_go_back {
            run.history = History::Kept { rows: Vec::new(), budget: Budget::new(&self.txn), is_past_end: false };
        }
        self.pause_run(run).await
    }

    /// Readies a cursor that has only gone forward to go anywhere.
    async fn rewind(&mut self, run: &mut Run) -> Result<()> {
        match std::mem::replace(&mut run.history, History::NotKept) {
            History::Kept { rows, is_past_end, .. } => {
                let position = run.position + i64::from(is_past_end);
                self.store_rest(run, &rows).await.map(|()| run.position = position)
            }
            History::Forbidden => Err(only_forward()),
            History::NotKept => {
                Err(Error::refused("a cursor over several shards cannot go back this late", "Declare it with SCROLL."))
            }
        }
    }

    async fn store_rest(&mut self, run: &mut Run, passed: &[Bytes]) -> Result<()> {
        let (usage, limit) = (&self.service.common.temp_files, self.txn.database().server().temp_file_bytes);
        let mut rows = Box::new(Spool::new(Budget::new(&self.txn), Arc::clone(usage), limit));
        for row in passed {
            rows.push(row).await?;
        }
        while let Some(row) = self.next_row(run).await? {
            rows.push(&row).await?;
        }
        rows.seal().await?;
        self.finish_run(run).await?;
        (run.progress, run.position) = (Progress::Stored(rows), 0);
        Ok(())
    }

    pub(super) fn is_distributed(&self, cursor: &str) -> bool {
        matches!(self.portals.get(cursor.as_bytes()), Some(Portal { state: State::Distributed(_), .. }))
    }

    pub(super) fn cursor_shard(&self, cursor: &str) -> Result<ShardId> {
        match self.portals.get(cursor.as_bytes()).map(|portal| &portal.state) {
            Some(State::Relayed(relayed)) => Ok(relayed.shard),
            _ => self.shard_of_unknown_cursor().ok_or_else(|| portal::missing("cursor", cursor.as_bytes())),
        }
    }

    /// Where a cursor that a function opened would be: on the only shard that is held, or else the lowest.
    pub(super) fn shard_of_unknown_cursor(&self) -> Option<ShardId> {
        self.txn.participants().first().map(|participant| participant.shard)
    }

    pub(super) async fn cursor_columns(&mut self, cursor: &str, fetch: &Prepared) -> Result<Option<Vec<Column>>> {
        if let Some(Portal { state: State::Distributed(run), .. }) = self.portals.get(cursor.as_bytes()) {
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
            State::Distributed(run) => self.move_in(run, direction, send.then_some(formats)).await,
            _ => Err(portal::missing("cursor", name)),
        };
        // A cursor that holds its rows is none the worse for an error.
        if moved.is_ok() || portal.life == Life::Held {
            self.portals.put(name, portal);
        }
        Ok(format!("{} {}", if send { "FETCH" } else { "MOVE" }, moved?))
    }

    async fn move_in(&mut self, run: &mut Run, direction: Direction, formats: Option<&[Format]>) -> Result<i64> {
        if let Some(formats) = formats {
            self.use_formats(run, formats).await?;
        }
        if !matches!(run.progress, Progress::Stored(_)) {
            if let Some((skipped, wanted)) = forward(run.position, direction) {
                self.pass_rows(run, skipped, false).await?;
                let passed = self.pass_rows(run, wanted, formats.is_some()).await?;
                return self.pause_run(run).await.map(|()| passed);
            }
            self.rewind(run).await?;
        } else if matches!(run.history, History::Forbidden) && forward(run.position, direction).is_none() {
            return Err(only_forward());
        }
        let Progress::Stored(rows) = &mut run.progress else { return Err(Error::internal("a cursor lost its rows")) };
        let from = run.position;
        let mut visited = scroll(&mut run.position, rows.len() as i64, direction);
        let count = (visited.end() - visited.start() + 1).max(0);
        while formats.is_some()
            && let Some(position) = if run.position < from { visited.next_back() } else { visited.next() }
        {
            self.socket.out().put_slice(&rows.get(position as usize - 1).await?.unwrap_or_default());
            self.socket.flush_if_full().await?;
        }
        Ok(count)
    }

    /// Shards have been asked for rows in one format. Another is possible only by starting again, unnoticed.
    async fn use_formats(&mut self, run: &mut Run, formats: &[Format]) -> Result<()> {
        let columns = run.columns().map_or(0, <[_]>::len);
        if (0..columns).all(|at| Format::at(formats, at) == Format::at(&run.bound.formats, at)) {
            return Ok(());
        }
        let wrote = self.txn.participants().iter().any(|participant| participant.may_have_written);
        if run.position > 0 || wrote || !matches!(run.progress, Progress::Open(_)) {
            let hint = "Fetch in the format that the cursor was declared with.";
            return Err(Error::refused("a cursor over several shards cannot change its result format", hint));
        }
        self.finish_run(run).await?;
        run.bound.formats = formats.into();
        self.start_run(run, true).await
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
            State::Relayed(relayed) => {
                self.enter().await?;
                let participant = self.txn.join_one(relayed.shard, Access::Read).await?;
                participant.close(Subject::Portal, name, ReplyAction::Swallow);
                if portal.life != Life::Transaction {
                    participant.expect_held_cursor();
                }
                Ok(())
            }
            State::Distributed(mut run) => self.finish_run(&mut run).await.map(drop),
            State::Command(_) | State::Spent => Ok(()),
        }
    }
}

/// How many rows to skip and how many to yield, if the move needs none that were passed.
fn forward(position: i64, direction: Direction) -> Option<(i64, i64)> {
    match direction {
        Direction::Count(count @ 1..) => Some((0, count)),
        Direction::Relative(count @ 1..) => Some((count - 1, 1)),
        Direction::Absolute(target) if target > position => Some((target - position - 1, 1)),
        Direction::Count(0) | Direction::Absolute(0) if position == 0 => Some((0, 0)),
        _ => None,
    }
}

fn only_forward() -> Error {
    Error::new(sqlstate::OBJECT_NOT_IN_PREREQUISITE_STATE, "cursor can only scan forward")
        .with_hint("Declare it with SCROLL option to enable backward scan.")
}

/// Moves a cursor over `count` rows, where 0 is before the first and `count + 1` after the last. Returns the
/// positions of the rows that it yields, lowest first.
fn scroll(position: &mut i64, count: i64, direction: Direction) -> RangeInclusive<i64> {
    let from = *position;
    let target = match direction {
        Direction::Count(step) | Direction::Relative(step) => from.saturating_add(step),
        Direction::Absolute(at @ 0..) => at,
        Direction::Absolute(from_end) => count + 1 + from_end,
    };
    let to = target.clamp(0, count + 1);
    *position = to;
    let (first, last) = match direction {
        Direction::Count(1..) => (from + 1, to),
        Direction::Count(..=-1) => (to, from - 1),
        _ => (to, to),
    };
    first.max(1)..=last.min(count)
}
