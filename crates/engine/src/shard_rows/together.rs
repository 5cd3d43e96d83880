//! Opens the queries of one step on its shards, with the snapshots that the statement must see.

use super::{FetchState, Pace, Portal, ShardRows, as_role};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_base::wire::Parameter;
use shardwire_base::wire::frontend::Subject;
use shardwire_cluster::connection::{Connection, ReplyAction, Request};
use shardwire_sql::digest::Digest;
use shardwire_sql::lexer::{OwnedStatement, Statement};
use shardwire_sql::quote;
use shardwire_txn::transaction::Transaction;

/// The portal from which `shardwire.open_cursor` takes a cursor's name and query.
const QUERY: &[u8] = b"shardwire.query";

const LONGEST_KEPT_TEXT: usize = 8 << 10;
const LONGEST_VALUE: usize = 256;

impl ShardRows {
    /// Queues one of the router's own queries, which stays prepared. It is sent when its first batch is asked for.
    pub fn open_own(txn: &mut Transaction, shard: ShardId, request: &Request<'_>) -> Result<Self> {
        let portal = Portal { name: txn.new_portal_name(), formats: Vec::new(), is_cursor: false };
        txn.connection(shard)?.open_repeated(portal.name.as_bytes(), request, 0);
        Ok(Self { state: FetchState::Suspended, ..Self::new(txn, shard, Some(portal), Pace::Client) })
    }

    /// Queues what opens a cursor for `query` with the snapshot of the portal `holder`.
    pub fn borrow_snapshot(
        holder: &str,
        cursor: &str,
        role: Option<&str>,
        query: &Statement<'_>,
        request: &Request<'_>,
        connection: &mut Connection,
    ) {
        let sql = format!("SELECT {}, {}", quote::literal(cursor), with_values(query));
        connection.open_portal(QUERY, &Request { sql: &sql, result_formats: &[], ..*request });
        as_role(role, connection, |connection| connection.execute(holder.as_bytes(), 1, &[], ReplyAction::Swallow));
        connection.close(Subject::Portal, QUERY, ReplyAction::Swallow);
    }

    /// Like [`Self::open_as`], for requests in shard order.
    pub async fn open_together(
        role: Option<&str>,
        txn: &mut Transaction,
        requests: &[(ShardId, Request<'_>)],
        pace: Pace,
    ) -> Result<Vec<Self>> {
        let shards: ShardSet = requests.iter().map(|&(shard, _)| shard).collect();
        let (mut opened, name) = (Vec::with_capacity(requests.len()), txn.new_portal_name());
        let portal = |request: &Request<'_>, is_cursor| Portal {
            name: name.clone(),
            formats: request.result_formats.to_vec(),
            is_cursor,
        };
        if let Some(holder) = txn.snapshot_holder(&shards).map(str::to_owned) {
            for (shard, request) in requests {
                let query = OwnedStatement::new(request.sql)?;
                // Postgres lets no query that locks rows borrow a snapshot.
                if query.statement().locks_rows() {
                    break;
                }
                Self::borrow_snapshot(&holder, &name, role, &query.statement(), request, txn.connection(*shard)?);
                opened.push(Self::of_portal(txn, *shard, portal(request, true), pace).await?);
            }
            if !opened.is_empty() {
                return Ok(opened);
            }
        }
        let settings = txn.settings();
        let context = role
            .is_none()
            .then(|| Digest::of((txn.catalog().generation, settings.meaning, settings.search_path_digest)));
        if shards.len() > 1 && txn.needs_statement_snapshot() {
            let bind = |shard, connection: &mut Connection| {
                let request = requests.iter().find(|request| request.0 == shard);
                let (_, request) = request.ok_or_else(|| Error::internal("a shard has no query"))?;
                match context.filter(|_| can_stay_prepared(request)) {
                    Some(context) => connection.open_repeated(name.as_bytes(), request, context),
                    None => as_role(role, connection, |connection| connection.open_portal(name.as_bytes(), request)),
                }
                Ok(())
            };
            let formats = requests.first().map_or(&[][..], |(_, request)| request.result_formats);
            if pace == Pace::AtOnce && txn.run_together(&shards, &name, formats, bind).await? {
                return Ok(shards.iter().map(|shard| Self::new(txn, shard, None, pace)).collect());
            }
            txn.bind_together(&shards, &name, bind).await?;
            for (shard, request) in requests {
                opened.push(Self::of_portal(txn, *shard, portal(request, false), pace).await?);
            }
            return Ok(opened);
        }
        for (shard, request) in requests {
            if shards.len() == 1 && txn.needs_statement_snapshot() {
                txn.turn_to(*shard).await?;
            }
            match context.filter(|_| pace == Pace::AtOnce && can_stay_prepared(request)) {
                Some(context) => {
                    txn.connection(*shard)?.send_repeated(request, context, ReplyAction::Keep);
                    txn.connection(*shard)?.flush().await?;
                    opened.push(Self::new(txn, *shard, None, pace));
                }
                None => opened.push(Self::open_as(role, txn, *shard, request, pace).await?),
            }
        }
        Ok(opened)
    }
}

/// Whether a shard may keep the query's plan. One for moved rows depends on their number, and Postgres reads a word such
/// as `'today'` only when it parses.
fn can_stay_prepared(request: &Request<'_>) -> bool {
    let is_short = |parameter: &Parameter| parameter.value.as_ref().is_none_or(|value| value.len() <= LONGEST_VALUE);
    request.sql.len() <= LONGEST_KEPT_TEXT && request.parameters.iter().all(is_short) && {
        let text = request.sql.to_ascii_lowercase();
        !["now", "today", "tomorrow", "yesterday"].iter().any(|word| text.contains(word))
    }
}

/// An expression for the query's text with its parameters written out, since a function cannot pass on values of
/// arbitrary types.
fn with_values(query: &Statement<'_>) -> String {
    let (mut parts, mut written) = (Vec::new(), 0);
    for (at, token) in query.tokens.iter().enumerate() {
        if let Some(number) = query.parameter(at) {
            parts.push(quote::literal(&query.text[written..token.span().start]));
            parts.push(format!("shardwire.literal(${number})"));
            written = token.span().end;
        }
    }
    parts.push(quote::literal(&query.text[written..]));
    format!("pg_catalog.array_to_string(ARRAY[{}]::pg_catalog.text[], '')", parts.join(", "))
}
