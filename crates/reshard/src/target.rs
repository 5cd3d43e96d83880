//! Sets a target up, and empties it again. A database is wiped only if this very job claimed it while it was empty.

use std::collections::BTreeMap;

use tokio_postgres::Client;
use tokio_postgres::error::SqlState;

use super::job::Job;
use super::keys::install;
use super::{ReshardPlan, settings};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ShardId, ShardSet};
use shardwire_cluster::control::{APPLICATION_NAME, ControlSession};
use shardwire_cluster::shard::Shard;
use shardwire_cluster::store::{ShardIdentity, ShardState, Stored, mismatch};
use shardwire_sql::lexer::Lexed;
use shardwire_sql::quote;
use shardwire_sql::redact::without_values;

/// Triggers and foreign keys stay off. Checks, generated columns and index expressions are evaluated under the
/// database's settings, and the operators of extension types are found. Rows arrive in forms that read back the same
/// under any time zone and style, but `lc_monetary`, `xmloption` and `array_nulls` would change them, and so stay fixed.
const WRITER_SETTINGS: &str = "SET session_replication_role = replica; SET row_security = off;
    RESET TimeZone; RESET DateStyle; RESET IntervalStyle; RESET extra_float_digits; RESET bytea_output;
    RESET quote_all_identifiers; RESET search_path;
    SELECT pg_catalog.set_config('search_path', pg_catalog.concat_ws(', ', nullif(pg_catalog.current_setting('search_path'), ''),
        pg_catalog.string_agg(DISTINCT extnamespace::pg_catalog.regnamespace::pg_catalog.text, ', ')), false)
    FROM pg_catalog.pg_extension WHERE extnamespace <> 'pg_catalog'::pg_catalog.regnamespace";

const EXTENSIONS_SINCE_CLAIM: &str = "SELECT extname::text FROM pg_extension
    WHERE oid >= 16384 AND age(xmin) BETWEEN 0 AND (SELECT age(xmin) FROM pg_class WHERE oid = 'shardwire.identity'::regclass)";

pub async fn writer(shard: &Shard) -> Result<ControlSession> {
    let session = shard.session().await?;
    session.batch_execute(WRITER_SETTINGS).await.map_err(|error| shard.tag_error(error))?;
    Ok(session)
}

pub async fn writers(plan: &ReshardPlan, targets: &ShardSet) -> Result<BTreeMap<ShardId, ControlSession>> {
    let mut writers = BTreeMap::new();
    for id in targets.iter() {
        writers.insert(id, writer(plan.to.shard(id)?).await?);
    }
    Ok(writers)
}

/// Claims a target and creates the schema on it. Returns the statements that [`finish`] must run after the copy.
pub async fn prepare(plan: &ReshardPlan, shard: &Shard, schema: &str) -> Result<Vec<String>> {
    let prepare = async {
        claim(plan, shard).await?;
        settings::copy(plan, shard).await?;
        let session = writer(shard).await?;
        // The cutover's own commit makes all of it durable.
        session.batch_execute("SET synchronous_commit = off").await?;
        restore(shard, &session, &without_present_schemas(shard, schema).await?).await?;
        install::try_out(plan, shard.id, &session).await?;
        let mut create = Vec::new();
        for row in shard.control().await?.query_typed(include_str!("deferred.sql"), &[]).await? {
            session.batch_execute(row.try_get(0)?).await?;
            create.push(row.try_get(1)?);
        }
        Ok::<_, Error>(create)
    };
    prepare.await.map_err(|error| shard.tag_error(error))
}

/// Runs the schema script a statement at a time, since one transaction cannot hold the locks of a large schema.
async fn restore(shard: &Shard, session: &ControlSession, script: &str) -> Result<()> {
    for statement in Lexed::new(script)?.statements().filter(|statement| !install::is_for_own_trigger(statement)) {
        let Err(error) = session.batch_execute(statement.sql()).await else { continue };
        let is_forbidden = error.code() == Some(&SqlState::INSUFFICIENT_PRIVILEGE);
        let begins = |words: [&str; 3]| words.iter().enumerate().all(|(at, word)| statement.is_word(at, word));
        if is_forbidden && begins(["alter", "default", "privileges"]) {
            tracing::warn!("have a superuser run this on {shard}: {}", statement.sql());
        } else if !(is_forbidden && begins(["comment", "on", "extension"])) {
            return Err(Error::from(error).with_detail(format!("It came from: {:.200}", without_values(&statement))));
        }
    }
    Ok(())
}

/// Removes `CREATE SCHEMA` for the schemas that the target has already. An empty database may have extensions, and the
/// schemas that they are in.
async fn without_present_schemas(shard: &Shard, script: &str) -> Result<String> {
    let sql = "SELECT DISTINCT format(E'\\nCREATE SCHEMA %s;\\n', extnamespace::regnamespace) FROM pg_extension
               WHERE extnamespace >= 16384";
    let rows = shard.control().await?.query_typed(sql, &[]).await?;
    rows.iter().try_fold(script.to_owned(), |script, row| Ok(script.replacen(row.try_get::<_, &str>(0)?, "\n", 1)))
}

async fn claim(plan: &ReshardPlan, shard: &Shard) -> Result<()> {
    let identity = plan.to.stored.document.identities().find(|identity| identity.shard == shard.id);
    let identity = identity.ok_or_else(|| Error::internal("a target is not in the new map"))?;
    let mut session = shard.session().await?;
    session
        .batch_execute(&format!("SELECT pg_advisory_lock({})", shardwire_cluster::store::AdvisoryLock::Setup))
        .await?;
    if ShardIdentity::read(&session).await?.is_some() {
        return Err(mismatch("it is the same database as another target", "Give each --to a database of its own."));
    }
    let transaction = session.transaction().await?;
    identity.claim(&transaction, &plan.to.secret).await?;
    if shard.id == ShardId::HOME {
        Stored { state: ShardState::Incoming, ..plan.to.stored.clone() }.write(&transaction).await?;
        let mut job = Job::new(plan);
        job.note_identities(plan);
        job.write(&transaction).await?;
    }
    Ok(transaction.commit().await?)
}

pub async fn finish(shard: &Shard, statements: &[String]) -> Result<()> {
    let session = writer(shard).await?;
    for statement in statements.iter().map(String::as_str).chain(["ANALYZE"]) {
        session.batch_execute(statement).await.map_err(|error| shard.tag_error(error))?;
    }
    Ok(())
}

/// The kind and the name of each object that an empty database lacks.
pub async fn objects(client: &Client) -> Result<Vec<(String, String)>> {
    let rows = client.query_typed(include_str!("objects.sql"), &[]).await?;
    rows.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?))).collect()
}

pub async fn wipe(shard: &Shard, job: &Job) -> Result<()> {
    let session = shard.session().await?;
    if !ShardIdentity::read(&session).await?.is_some_and(|identity| job.claimed(&identity)) {
        return Ok(());
    }
    // What a killed run had started may still be going.
    let others = "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity WHERE datname = current_database()
                  AND usename = current_user AND backend_type = 'client backend' AND pid <> pg_backend_pid()
                  AND (application_name <> $1 OR state <> 'idle')";
    while session.query_one(others, &[&*APPLICATION_NAME]).await?.try_get::<_, i64>(0)? > 0 {
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    }
    session.batch_execute("SET session_replication_role = replica").await?;
    for row in session.query_typed(EXTENSIONS_SINCE_CLAIM, &[]).await? {
        session.batch_execute(&format!("DROP EXTENSION IF EXISTS {} CASCADE", quote::name(row.try_get(0)?))).await?;
    }
    let mut made = objects(&session).await?;
    // Dropping a schema whole would take the locks of all its tables at once.
    made.sort_by_key(|(kind, _)| kind == "schema");
    for (kind, name) in made {
        let kind = kind.strip_suffix(" object").unwrap_or(&kind).replace('-', " ");
        let dropped = session.batch_execute(&format!("DROP {kind} IF EXISTS {name} CASCADE")).await;
        // The parts of an object, such as an identity column's sequence, go with the whole.
        if let Err(error) = dropped {
            tracing::debug!(%error, name, "not dropped by itself");
        }
    }
    if let Some((kind, name)) = objects(&session).await?.first() {
        return Err(mismatch(format!("cannot drop the {kind} {name}"), "Drop the database, and create it again."));
    }
    // Default privileges that were left in place would apply to everything that the next run creates.
    for row in session.query_typed(include_str!("default_privileges.sql"), &[]).await? {
        session.batch_execute(row.try_get(0)?).await?;
    }
    Ok(session.batch_execute("DROP SCHEMA shardwire CASCADE").await?)
}
