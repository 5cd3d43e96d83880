//! Gives a statement the client's state that its shard connection lacks: the transaction's time, the values of
//! `currval` and `lastval`, and the lists of its statements and cursors. On its first shard, a transaction needs no time.

use futures_util::FutureExt;

use super::Session;
use crate::login::new_password;
use shardwire_base::error::Result;
use shardwire_base::placement::ShardId;
use shardwire_base::wire::Parameter;
use shardwire_cluster::connection::{Reply, Request};
use shardwire_engine::planning;
use shardwire_planner::clock::{self, words::TimeWord};
use shardwire_planner::rewrite::{self, Listings};
use shardwire_planner::{Arguments, Route, system_views};
use shardwire_sql::lexer::{OwnedStatement, Statement};
use shardwire_sql::quote;

/// How many strings are tried one by one, if Postgres cannot infer the types of all of them together.
const MOST_TRIED_WORDS: usize = 16;

/// What runs in place of the client's statement.
pub(super) struct Rewritten {
    pub source: OwnedStatement,
    /// The client's, and then any that were added, which are texts.
    pub parameters: Vec<Parameter>,
    adds_parameters: bool,
    is_changed: bool,
}

/// How a statement will run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Running {
    Relayed(ShardId),
    /// Connections keep it prepared, so its text must not hold values that change.
    Prepared(ShardId),
    /// By a plan, which passes the time to its shards by itself.
    Planned,
    /// On whichever shard is at hand.
    Aside,
}

impl Running {
    fn shard(self) -> Option<ShardId> {
        match self {
            Self::Relayed(shard) | Self::Prepared(shard) => Some(shard),
            Self::Planned | Self::Aside => None,
        }
    }
}

impl Rewritten {
    fn statement(&self) -> Statement<'_> {
        self.source.statement()
    }

    fn set(&mut self, sql: &str) -> Result<()> {
        (self.source, self.is_changed) = (OwnedStatement::new(sql)?, true);
        Ok(())
    }

    /// SQL for a text.
    fn text(&mut self, value: &str) -> String {
        if !self.adds_parameters || self.parameters.len() >= u16::MAX.into() {
            return quote::literal(value);
        }
        self.parameters.push(Parameter::text(value));
        format!("${}", self.parameters.len())
    }
}

impl Session {
    /// `None` if the statement runs as it is.
    #[inline]
    pub(super) async fn rewrite(
        &mut self,
        route: &Route,
        arguments: &Arguments<'_>,
        running: Running,
    ) -> Result<Option<Box<Rewritten>>> {
        if !route.describable
            && running == Running::Planned
            && let Some(source) = Box::pin(new_password::with_verifier(arguments.statement, &mut self.txn)).await?
        {
            let parameters = arguments.parameters.to_vec();
            return Ok(Some(Box::new(Rewritten { source, parameters, adds_parameters: false, is_changed: true })));
        }
        let (needs, shard) = (route.needs, running.shard());
        let is_off_clock = shard.is_none() || self.txn.clock().shard().is_some_and(|own| Some(own) != shard);
        // To its shard, a routine's statement would have a `statement_timestamp()` of its own.
        let is_nested = needs.clock && self.txn.clock().statement.nested_since.is_some();
        let is_off_clock = (is_off_clock || is_nested) && !route.only_settings;
        let words = if is_off_clock && needs.evaluates {
            clock::words::find(arguments.statement, arguments.parameters)
        } else {
            Vec::new()
        };
        let mut rewritten = None;
        let has_stand_ins = needs.currval || needs.setting_names || needs.listings || self.holds(route, running);
        let has_stand_ins = has_stand_ins || needs.system_views || needs.evaluates && self.socket.converts();
        if has_stand_ins || is_off_clock && needs.clock || !words.is_empty() {
            self.drain().await?;
            rewritten = Box::pin(self.rewrite_text(route, arguments, running, is_off_clock, &words)).await?;
        }
        if let Some(shard) = shard.filter(|_| !route.only_settings) {
            self.txn.clock().note_statement(shard, needs.clock);
        }
        Ok(rewritten)
    }

    /// Whether the statement's own notifications must be held, because its transaction may write several shards.
    #[inline]
    fn holds(&self, route: &Route, running: Running) -> bool {
        route.needs.notify
            && (running == Running::Planned
                || self.txn.in_block()
                || self.txn.participants().len() > 1
                || route.effects.changes_keys)
    }

    async fn rewrite_text(
        &mut self,
        route: &Route,
        arguments: &Arguments<'_>,
        running: Running,
        is_off_clock: bool,
        words: &[TimeWord],
    ) -> Result<Option<Box<Rewritten>>> {
        let mut it = Box::new(Rewritten {
            source: OwnedStatement::new(arguments.statement.sql())?,
            parameters: arguments.parameters.to_vec(),
            adds_parameters: matches!(running, Running::Prepared(_))
                && arguments.parameters.len() == arguments.types.len(),
            is_changed: false,
        });
        if !words.is_empty() {
            self.replace_time_words(&mut it, words, arguments.types).await?;
        }
        if is_off_clock && route.needs.clock && !route.needs.evaluates {
            let times = self.start_times(&mut it).await?;
            let fixed = clock::fix_new_values(&it.statement(), &times, &planning::context(&self.txn, arguments.types));
            fixed.map_or(Ok(()), |sql| it.set(&sql))?;
        } else if is_off_clock && route.needs.clock {
            match self.spell_out_clock(&it.statement(), route, arguments.types, running).await {
                Ok(spelled) => {
                    spelled.map_or(Ok(()), |sql| it.set(&sql))?;
                    // The plan of a `COPY` takes no parameters.
                    if (running != Running::Planned || !route.describable) && clock::is_read_by(&it.statement()) {
                        let times = self.start_times(&mut it).await?;
                        it.set(&clock::fix(&it.statement(), &times))?;
                    }
                }
                Err(error) if error.is_refusal() && running.shard().is_some_and(|to| self.txn.clock().move_to(to)) => {}
                Err(error) => return Err(error),
            }
        }
        if route.needs.currval {
            let (currvals, lastval) = self.socket.unless_gone(self.txn.sequence_values()).await?;
            let (currvals, lastval) = (it.text(&currvals), it.text(&lastval));
            it.set(&rewrite::with_sequence_values(&it.statement(), &currvals, &lastval))?;
        }
        if route.needs.setting_names {
            it.set(&rewrite::noting_setting_names(&it.statement()))?;
        }
        if self.holds(route, running) {
            it.set(&rewrite::holding_notifications(&it.statement()))?;
        }
        if route.needs.listings {
            let Listings { statements, cursors, channels } = self.listings();
            let listings =
                Listings { statements: it.text(&statements), cursors: it.text(&cursors), channels: it.text(&channels) };
            it.set(&rewrite::with_listings(
                &it.statement(),
                &listings,
                &planning::context(&self.txn, arguments.types),
            )?)?;
        }
        if let Some(converter) = self.socket.converter().filter(|_| route.needs.evaluates) {
            system_views::with_encoding(&it.statement(), converter.encoding.name())
                .map_or(Ok(()), |sql| it.set(&sql))?;
        }
        if route.needs.system_views && !self.hints.names_shard() {
            let (stand_ins, facts) =
                self.system_views(&it.statement(), &it.parameters, arguments.types).boxed().await?;
            let texts: Vec<_> = facts.iter().map(|fact| it.text(fact)).collect();
            stand_ins.apply(&it.statement(), &texts).map_or(Ok(()), |sql| it.set(&sql))?;
        }
        Ok(it.is_changed.then_some(it))
    }

    /// The statement with the defaults and views that read the clock written into it.
    async fn spell_out_clock(
        &mut self,
        statement: &Statement<'_>,
        route: &Route,
        types: &[u32],
        running: Running,
    ) -> Result<Option<String>> {
        // A plan leaves a default to its shard only if no other shard needs the time in that statement.
        let has_clock = running != Running::Planned || self.txn.clock().shard().is_some();
        let context = planning::context(&self.txn, types);
        let spelled = if has_clock { clock::spell_out_defaults(statement, &context)? } else { None };
        if !route.needs.clock_in_views {
            return Ok(spelled);
        }
        let owned = OwnedStatement::new(spelled.as_deref().unwrap_or(statement.sql()))?;
        let Some(expansion) = clock::expand_views(&owned.statement(), &context)? else { return Ok(spelled) };
        match self.ask_row(&expansion.obstacle).await?.first() {
            None => Ok(Some(expansion.sql)),
            Some(view) => {
                // Postgres's own error comes first if the role may not run the statement at all.
                self.ask_row(&format!("SELECT FROM {view} WHERE false")).await?;
                Err(clock::cannot_expand(view))
            }
        }
    }

    /// SQL for when the transaction and the statement began.
    async fn start_times(&mut self, it: &mut Rewritten) -> Result<[String; 2]> {
        // Reading the clock is a query, after which it would be too late for the shards' snapshots to agree.
        if self.txn.keeps_snapshots() && !self.txn.has_snapshots() && self.txn.clock().shard().is_none() {
            self.use_shards(&self.txn.topology().map.all_shards().clone(), &it.statement(), None).await?;
        }
        let times = self.socket.unless_gone(self.txn.start_times()).await?;
        Ok(times.map(|time| clock::timestamp(&it.text(&format!("{time} microseconds")))))
    }

    /// Replaces values such as `'now'` and `'today'`, where they are dates or times.
    async fn replace_time_words(&mut self, it: &mut Rewritten, words: &[TimeWord], types: &[u32]) -> Result<()> {
        let (mut times, unsure): (Vec<_>, Vec<_>) = words.iter().partition(|word| matches!(word, TimeWord::Typed(_)));
        match self.times_among(it, &unsure, types).await? {
            Some(found) => times.extend(found),
            None if unsure.len() == 1 => {}
            None if unsure.len() > MOST_TRIED_WORDS => return Err(clock::words::too_many()),
            None => {
                for word in unsure {
                    times.extend(self.times_among(it, &[word], types).await?.into_iter().flatten());
                }
            }
        }
        if times.is_empty() {
            return Ok(());
        }
        // The query for the meanings has none of the statement's parameters.
        let adds_parameters = std::mem::take(&mut it.adds_parameters);
        let [now, _] = self.start_times(it).await?;
        it.adds_parameters = adds_parameters;
        let meanings = self.ask_row(&clock::words::query(&now)).await?;
        let mut literals = Vec::new();
        for word in times {
            match word {
                TimeWord::Typed(at) | TimeWord::Untyped(at) => {
                    let value = clock::words::replace(&it.statement().string(at).unwrap_or_default(), &meanings);
                    literals.push((at, quote::literal(&value)));
                }
                TimeWord::Parameter(at) => {
                    let value = it.parameters[at].value.as_deref().unwrap_or_default();
                    it.parameters[at] = Parameter::text(clock::words::replace(value, &meanings));
                }
            }
        }
        it.set(&rewrite::replacing(&it.statement(), literals.into_iter()))
    }

    /// Has Postgres infer the words' types, as those of parameters. `None` if it cannot.
    async fn times_among(
        &mut self,
        it: &Rewritten,
        words: &[TimeWord],
        types: &[u32],
    ) -> Result<Option<Vec<TimeWord>>> {
        if words.is_empty() {
            return Ok(Some(Vec::new()));
        }
        let (mut count, mut literals, mut positions) = (it.parameters.len(), Vec::new(), Vec::new());
        for word in words {
            positions.push(match *word {
                TimeWord::Parameter(at) => at,
                TimeWord::Typed(at) | TimeWord::Untyped(at) => {
                    count += 1;
                    literals.push((at, format!("${count}")));
                    count - 1
                }
            });
        }
        let sql = rewrite::replacing(&it.statement(), literals.into_iter());
        let Some(description) = self.socket.unless_gone(self.txn.try_describe(&sql, types)).await? else {
            return Ok(None);
        };
        let type_of = |at: usize| description.parameter_types.get(at).map(|&oid| self.txn.catalog().base_type(oid));
        let times = words.iter().zip(positions).filter(|(_, at)| type_of(*at).is_some_and(clock::words::is_time_type));
        Ok(Some(times.map(|(word, _)| *word).collect()))
    }

    async fn ask_row(&mut self, sql: &str) -> Result<Vec<String>> {
        let (_, replies) =
            self.socket.unless_gone(self.txn.ask(|connection| connection.send(&Request::new(sql)))).await?;
        Ok(Reply::text_rows(&replies)?.into_iter().take(1).flatten().flatten().collect())
    }
}
