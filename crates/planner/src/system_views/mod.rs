//! Has the system views and functions describe the whole cluster and the client, and not one shard and its connection.
//!
//! Each use in a statement's text is replaced by a stand-in, which reads one [`Fact`] that the router supplies as text.
//! The stand-ins for functions are made by `5_system_views.sql`.

mod calls;
mod relations;

pub use self::calls::with_encoding;
use crate::Context;
use crate::splice::Edits;
use shardwire_base::placement::Distribution;
use shardwire_base::wire::Parameters;
use shardwire_sql::lexer::Statement;
use shardwire_sql::parse::Span;
use shardwire_sql::quote;

/// Stands for the fact in a stand-in's SQL. No name or statement can hold this character.
const FACT: &str = "\0";

/// What the router finds out before the statement runs. All but the first are JSON.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fact {
    ClientPid,
    /// One array with the items of the arrays that the shards give for these queries.
    FromShards {
        home: String,
        others: String,
    },
    /// The router's databases: `datname`, `oid` unless it is the shard's own, `may_use`, and perhaps `size`.
    Databases {
        with_sizes: bool,
    },
    /// The rows of `pg_stat_activity`.
    Activity,
    /// By the ID of a process on the home shard, that of the client that holds it. The client's own is under `own`.
    Holders,
    /// By process ID, those that it waits for.
    Blockers,
    /// By process ID, whether the client may signal it.
    SignalRights,
}

/// The names of the client's database.
#[derive(Clone, Copy)]
pub struct DatabaseNames<'a> {
    /// The one that the client connected to.
    pub asked: &'a str,
    /// The one in the config. It differs for a client of the stand-in for `postgres`.
    pub configured: &'a str,
}

struct StandIn {
    span: Span,
    sql: String,
    fact: Option<Fact>,
}

pub struct StandIns(Vec<StandIn>);

struct Finder<'a> {
    statement: &'a Statement<'a>,
    parameters: &'a Parameters,
    context: &'a Context<'a>,
    /// `None` if every shard's database has the name that the client uses.
    names: Option<DatabaseNames<'a>>,
}

/// Whether a statement of this shape may need stand-ins.
pub(crate) fn are_used_by(statement: &Statement, context: &Context) -> bool {
    let names = Some(DatabaseNames { asked: "", configured: "" });
    !StandIns::find(statement, &[], names, context).0.is_empty()
}

impl StandIns {
    pub fn find(
        statement: &Statement,
        parameters: &Parameters,
        names: Option<DatabaseNames>,
        context: &Context,
    ) -> Self {
        // The arguments of a `CALL` can have no subquery.
        let tokens = if statement.is_word(0, "call") { 0 } else { statement.tokens.len() };
        let finder = Finder { statement, parameters, context, names };
        let relations = (0..tokens).filter_map(|at| finder.relation(at)).flatten();
        Self((0..tokens).filter_map(|at| finder.call(at)).chain(relations).collect())
    }

    /// Each once.
    pub fn facts(&self) -> Vec<&Fact> {
        let mut facts = Vec::new();
        for fact in self.0.iter().filter_map(|stand_in| stand_in.fact.as_ref()) {
            if !facts.contains(&fact) {
                facts.push(fact);
            }
        }
        facts
    }

    /// The statement with its stand-ins, if it has any. `texts` is SQL for the value of each of [`Self::facts`].
    pub fn apply(&self, statement: &Statement, texts: &[String]) -> Option<String> {
        let (facts, mut edits) = (self.facts(), Edits::default());
        for StandIn { span, sql, fact } in &self.0 {
            let text = facts.iter().zip(texts).find(|(known, _)| Some(**known) == fact.as_ref());
            edits.replace(*span, sql.replace(FACT, text.map_or("", |(_, text)| text)));
        }
        (!edits.is_empty()).then(|| edits.apply(statement))
    }
}

impl Finder<'_> {
    /// The name that ends at this token, and its schema if it has one.
    fn qualified(&self, at: usize) -> (Span, Option<String>) {
        match at.checked_sub(2).filter(|_| self.statement.is_symbol(at - 1, ".")) {
            Some(start) => (Span::new(start, at + 1), Some(self.statement.name(start).unwrap_or_default().into())),
            None => (Span::new(at, at + 1), None),
        }
    }

    fn has_several_shards(&self) -> bool {
        self.context.map.shard_count() > 1
    }

    /// SQL for an array of the sharded tables, each as `schema.name`. The others have all their rows on the home shard.
    fn sharded_tables(&self) -> String {
        let tables =
            self.context.catalog.relations().filter(|it| matches!(it.distribution, Distribution::Sharded { .. }));
        let names: Vec<_> = tables.map(|table| quote::literal(&format!("{}.{}", table.schema, table.name))).collect();
        format!("ARRAY[{}]::pg_catalog.text[]", names.join(", "))
    }
}

impl Fact {
    fn from_each(sql: String) -> Self {
        Self::FromShards { home: sql.clone(), others: sql }
    }
}

/// SQL for the fact as `jsonb`. As a subquery it is parsed once, and not for each row.
fn json() -> String {
    format!("(SELECT {FACT}::pg_catalog.jsonb)")
}

/// SQL for all shards' figures, added up under each relation's OID.
fn totals() -> String {
    format!("(SELECT shardwire.totals({FACT}::pg_catalog.jsonb))")
}
