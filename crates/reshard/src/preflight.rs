//! Finds, without changing anything, what would make a reshard fail or lose something. It reports all of it at once.

use std::collections::HashMap;
use std::path::Path;

use tokio_postgres::Row;

use super::job::Job;
use super::{ReshardPlan, dump, settings, target};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::Distribution;
use shardwire_base::sqlstate;
use shardwire_cluster::setup;
use shardwire_cluster::shard::Shard;
use shardwire_cluster::store::mismatch;
use shardwire_cluster::verify;

/// `interrupted` is an earlier run of the same command, whose leftovers do not count.
pub async fn check(plan: &ReshardPlan, pg_dump: &Path, interrupted: Option<&Job>) -> Result<()> {
    let all = plan.from.shards.iter().map(|shard| &**shard).chain(plan.targets());
    setup::check_servers(all).await?;
    let is_sharded = plan.to.shards.len() > 1;
    for function in plan.catalog.refused_functions().iter().filter(|_| is_sharded) {
        tracing::warn!("after the cutover, {}", function.message());
    }
    let mut problems: Vec<Error> =
        if is_sharded { plan.catalog.problems().cloned().collect() } else { plan.catalog.faults().cloned().collect() };
    let mut unique = plan.keys().filter(|key| key.parent().is_none());
    problems.extend(unique.next().filter(|_| (1..plan.from.shards.len()).contains(&plan.moved.len())).map(|key| {
        Error::refused(
            format!("{key} has claims on the shards that stay, and --replace cannot carry those"),
            "Leave --replace out, so that all shards move.",
        )
    }));
    problems.extend(dump::check_program(pg_dump, plan.first_source()?).await.err());
    for source in &plan.sources {
        problems.extend(obstacles(&source.shard).await?);
    }
    problems.extend(check_slots(plan).await.err());
    problems.extend(check_contents(plan).await.err());
    // If the source cannot prepare transactions either, nothing gets worse, and the operator gets only a warning.
    if can_prepare(plan.first_source()?).await? {
        let message = "max_prepared_transactions is 0, so writes to several shards would start to fail";
        let problem = mismatch(message, "Set it to at least max_connections, and restart the server.");
        problems.extend(without_two_phase_commit(plan).await?.iter().map(|shard| shard.tag_error(problem.clone())));
    }
    let source_version = version(plan.first_source()?).await?;
    for shard in plan.targets() {
        problems.extend(
            check_target(plan, shard, source_version, interrupted).await.err().map(|error| shard.tag_error(error)),
        );
    }
    report(&problems)
}

/// Fails with all the problems, if there are any.
pub fn report(problems: &[Error]) -> Result<()> {
    match problems {
        [] => Ok(()),
        [problem] => Err(problem.clone()),
        _ => {
            let list: Vec<_> = problems.iter().map(|problem| format!("- {problem}").replace('\n', "\n  ")).collect();
            Err(Error::new(sqlstate::CONFIG_FILE_ERROR, format!("the reshard cannot start:\n{}", list.join("\n"))))
        }
    }
}

/// What the source holds that cannot be moved.
pub async fn obstacles(source: &Shard) -> Result<Vec<Error>> {
    let rows = source.control().await?.query_typed(include_str!("obstacles.sql"), &[]).await?;
    let obstacle = |row: &Row| Ok(source.tag_error(mismatch(row.try_get::<_, &str>(0)?, row.try_get::<_, &str>(1)?)));
    rows.iter().map(obstacle).collect()
}

/// The targets on which writes to several shards would be refused.
pub async fn without_two_phase_commit(plan: &ReshardPlan) -> Result<Vec<&Shard>> {
    let mut unable = Vec::new();
    for shard in plan.targets().filter(|_| plan.to.shards.len() > 1) {
        if !can_prepare(shard).await? {
            unable.push(shard);
        }
    }
    Ok(unable)
}

async fn can_prepare(shard: &Shard) -> Result<bool> {
    let sql = "SELECT current_setting('max_prepared_transactions') <> '0'";
    Ok(shard.control().await?.query_typed_one(sql, &[]).await?.try_get(0)?)
}

/// The major version.
pub async fn version(shard: &Shard) -> Result<i32> {
    Ok(shard.control().await?.query_typed_one(verify::schema::MAJOR_VERSION, &[]).await?.try_get(0)?)
}

/// Each source needs a slot, and each server one more for the comparison.
async fn check_slots(plan: &ReshardPlan) -> Result<()> {
    let sql = "SELECT pg_postmaster_start_time() || current_setting('port'), least(
                   current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots),
                   current_setting('max_wal_senders')::int - (SELECT count(*) FROM pg_stat_replication))";
    let mut needed = HashMap::new();
    for source in &plan.sources {
        let row = source.shard.control().await?.query_typed_one(sql, &[]).await?;
        let (count, free) = (needed.entry(row.try_get::<_, String>(0)?).or_insert(1), row.try_get::<_, i64>(1)?);
        *count += 1;
        if *count > free {
            let message =
                format!("its server needs at least {count} free replication slots and senders, and has {free}");
            return Err(source.shard.tag_error(mismatch(message, "Raise max_replication_slots and max_wal_senders.")));
        }
    }
    Ok(())
}

/// Checks that the shards' schemas agree, and that only the home shard has unsharded rows. Anything else would be lost,
/// since one schema is copied, and unsharded rows only from the home shard.
async fn check_contents(plan: &ReshardPlan) -> Result<()> {
    let mut findings: Vec<_> = verify::schema::differences(&plan.from).await?.iter().map(ToString::to_string).collect();
    for table in verify::tables(&plan.from, &plan.catalog).await? {
        if table.distribution == Distribution::Unsharded {
            findings.extend(verify::first_problem(&plan.from, table).await?);
        }
    }
    if findings.is_empty() {
        return Ok(());
    }
    Err(mismatch("the shards do not pass \"verify\"", "Mend that first.").with_detail(findings.join("\n")))
}

async fn check_target(plan: &ReshardPlan, shard: &Shard, source_version: i32, interrupted: Option<&Job>) -> Result<()> {
    let version = version(shard).await?;
    if version < source_version {
        let message = format!("it runs Postgres {version}, which may not take a schema from {source_version}");
        return Err(mismatch(message, "Move to the same version or a later one."));
    }
    let session = shard.session().await?;
    let create = "Give a database made with CREATE DATABASE, and nothing else.";
    match shard.identity().await? {
        Some(identity) if interrupted.is_some_and(|job| job.claimed(&identity)) => {}
        Some(_) => return Err(mismatch("it is, or was, a shard already", create)),
        None => {
            if let Some((kind, name)) = target::objects(&session).await?.first() {
                return Err(mismatch(format!("it is not empty: it has the {kind} {name}"), create));
            }
            let own_defaults = "SELECT FROM pg_default_acl WHERE pg_get_userbyid(defaclrole) = current_user LIMIT 1";
            if session.query_typed_opt(own_defaults, &[]).await?.is_some() {
                let message = "the role has default privileges there, which would change who may use the copied tables";
                return Err(mismatch(message, "Take back what \\ddp lists. Those of the old database are copied."));
            }
        }
    }
    let role = shardwire_sql::quote::name(&shard.url().login.role);
    if !session.query_typed_one("SELECT has_database_privilege(current_database(), 'CREATE')", &[]).await?.try_get(0)? {
        return Err(mismatch("the role may not create schemas", format!("Make {role} the database's owner.")));
    }
    check_public_schema(plan.first_source()?, shard).await?;
    check_prerequisites(plan.first_source()?, shard).await?;
    settings::try_out(plan, shard).await?;
    session.batch_execute("SET session_replication_role = replica").await.map_err(|_| {
        let hint = format!("Run GRANT SET ON PARAMETER session_replication_role TO {role}.");
        mismatch("the role may not turn triggers and foreign keys off while rows arrive", hint)
    })?;
    for login in &plan.logins {
        shard.dial(Some(login), &[]).await?;
    }
    Ok(())
}

async fn check_prerequisites(source: &Shard, target: &Shard) -> Result<()> {
    let list = async |shard: &Shard, sql| -> Result<Vec<String>> {
        let describe = |row: &Row| Ok(format!("the {} {:?}", row.try_get::<_, &str>(0)?, row.try_get::<_, &str>(1)?));
        shard.control().await?.query_typed(sql, &[]).await?.iter().map(describe).collect()
    };
    let offered =
        "SELECT 'role', rolname::text FROM pg_roles UNION ALL SELECT 'extension', name FROM pg_available_extensions";
    let (offered, mut missing) = (list(target, offered).await?, list(source, include_str!("prerequisites.sql")).await?);
    missing.retain(|needed| !offered.contains(needed));
    if missing.is_empty() {
        return Ok(());
    }
    Err(mismatch(format!("its server lacks {}", missing.join(", ")), "The schema uses them, so add them there."))
}

/// Checks that the role may create objects in `public`. A target has that schema already, so the right to create
/// schemas does not cover it.
async fn check_public_schema(source: &Shard, target: &Shard) -> Result<()> {
    let is_used = "SELECT FROM pg_depend d WHERE refclassid = 'pg_namespace'::regclass
                   AND refobjid = to_regnamespace('public') AND classid <> 'pg_extension'::regclass
                   AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (d.classid, d.objid, 'e'))
                   LIMIT 1";
    let is_closed = "SELECT FROM pg_namespace WHERE nspname = 'public' AND NOT has_schema_privilege(oid, 'CREATE')";
    if target.control().await?.query_typed_opt(is_closed, &[]).await?.is_some()
        && source.control().await?.query_typed_opt(is_used, &[]).await?.is_some()
    {
        let hint = format!("Make {} the database's owner.", shardwire_sql::quote::name(&target.url().login.role));
        return Err(mismatch("the role may not create objects in schema public", hint));
    }
    Ok(())
}
