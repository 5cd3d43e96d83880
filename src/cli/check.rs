//! `shardwire check`: succeeds only if `serve` would start and reach every shard. It changes nothing.

use futures_util::future::join_all;

use super::say;
use super::target::DatabaseArgs;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ColoId, Distribution};
use shardwire_base::sqlstate;
use shardwire_cluster::config::{Config, DatabaseConfig};
use shardwire_cluster::database::{ConfigMatch, Database, Inspection, roles};
use shardwire_cluster::restricted_roles;
use shardwire_cluster::setup;
use shardwire_cluster::shard::Shard;
use shardwire_cluster::topology::Topology;
use shardwire_cluster::verify;

#[derive(clap::Args)]
pub struct CheckArgs {
    #[command(flatten)]
    target: DatabaseArgs,
    /// Check only the file, and connect to no shard
    #[arg(long)]
    offline: bool,
}

pub async fn run(args: CheckArgs) -> Result<()> {
    let config = args.target.file.load()?;
    say!("{} is valid", args.target.file.config.display());
    let mut problems = 0;
    for database in args.target.each(&config)? {
        if let Some(preset) = &database.preset {
            let tables: Vec<_> = preset.reference_tables.iter().map(ToString::to_string).collect();
            say!("\n# The preset of {:?} stands for this line in its entry, and for the entries below.", database.name);
            say!("reference_tables = [{}]\n\n{}", tables.join(", "), preset.entries);
        }
        if args.offline {
            continue;
        }
        say!("database {:?}", database.name);
        for problem in check(database, &config).await.unwrap_or_else(|error| vec![error]) {
            eprintln!("problem: {problem}");
            problems += 1;
        }
    }
    match problems {
        0 => Ok(()),
        1 => Err(Error::new(sqlstate::CONFIG_FILE_ERROR, "found 1 problem")),
        _ => Err(Error::new(sqlstate::CONFIG_FILE_ERROR, format!("found {problems} problems"))),
    }
}

async fn check(config: &DatabaseConfig, whole: &Config) -> Result<Vec<Error>> {
    let inspection = match Database::inspect(config, &whole.server).await {
        Ok(inspection) => inspection,
        Err(error) => return unusable_shards(config, whole, error).await,
    };
    let Inspection { topology, catalog, standing } = &inspection;
    let mut problems = Vec::new();
    for shard in &topology.shards {
        problems.extend(check_shard(shard, config, topology.shards.len()).await.err());
    }
    describe(&inspection);
    if problems.is_empty() {
        let together = match standing {
            ConfigMatch::NeverStarted => topology.check_first_start().await.map(drop),
            _ => setup::check_servers(topology.shards.iter().map(|shard| &**shard)).await,
        };
        // A first start stops at the schema's first fault, and all of those are listed below.
        problems.extend(together.err().filter(|error| !catalog.faults().any(|fault| fault == error)));
        problems.extend(compare_schemas(topology).await.unwrap_or_else(|error| vec![error]));
    }
    problems.extend(restricted_roles::find(whole, &config.name, &topology.shards).await);
    if let Some(auth_query) = &config.auth_query {
        match roles::find_unusable(topology, auth_query).await {
            Ok(findings) => findings.iter().for_each(|finding| say!("  warning: {finding}")),
            Err(error) => problems.push(error),
        }
    }
    // With one shard any policy or default works, so problems with them matter only to a later reshard.
    let (found, foreseen): (Vec<_>, Vec<_>) = catalog
        .problems()
        .partition(|&problem| topology.shards.len() > 1 || catalog.faults().any(|fault| fault == problem));
    for warning in foreseen.into_iter().chain(catalog.refused_functions()) {
        say!("  warning: with several shards, {}", warning.message());
    }
    problems.extend(found.into_iter().cloned());
    Ok(problems)
}

/// Lists every shard that cannot be reached. Reading the cluster stopped at the first error, `first`, so this tries
/// each shard.
async fn unusable_shards(config: &DatabaseConfig, whole: &Config, first: Error) -> Result<Vec<Error>> {
    let shards = Shard::unclaimed(&config.shards, &whole.server)?;
    let sessions = join_all(shards.iter().map(|shard| shard.session())).await;
    let mut problems: Vec<_> = sessions.into_iter().filter_map(Result::err).collect();
    if !problems.iter().any(|problem| problem.message() == first.message()) {
        problems.insert(0, first);
    }
    problems.extend(restricted_roles::find(whole, &config.name, &shards).await);
    Ok(problems)
}

/// Routers read the schema from the home shard alone, so they cannot judge code that another shard has in its place.
async fn compare_schemas(topology: &Topology) -> Result<Vec<Error>> {
    let mut problems = Vec::new();
    for difference in verify::schema::differences(topology).await? {
        if ["trigger ", "rule ", "policy "].iter().any(|kind| difference.object.starts_with(kind))
            && !difference.is_missing
        {
            let error = Error::new(sqlstate::CONFIG_FILE_ERROR, difference.to_string());
            problems.push(error.with_hint("Drop it on that shard, and create it through the router."));
        } else {
            say!("  warning: {difference}");
        }
    }
    Ok(problems)
}

async fn check_shard(shard: &Shard, config: &DatabaseConfig, shard_count: usize) -> Result<()> {
    let sql = "SELECT split_part(current_setting('server_version'), ' ', 1),
                   current_setting('max_prepared_transactions')::int, current_setting('max_connections')::int";
    let row = shard.control().await?.query_typed_one(sql, &[]).await?;
    for login in &config.logins {
        shard.dial(Some(login), &[]).await?;
    }
    say!("  {shard}: ok, Postgres {}", row.try_get::<_, &str>(0)?);
    if shard_count > 1 && row.try_get::<_, i32>(1)? == 0 {
        say!("    warning: max_prepared_transactions is 0, so a transaction that writes several shards is refused");
    }
    let (wanted, allowed) = (config.pool_size * (1 + config.logins.len()), row.try_get::<_, i32>(2)?);
    if wanted as i64 >= allowed.into() {
        say!("    warning: one router's pools may open {wanted} connections, and max_connections is {allowed}");
    }
    Ok(())
}

fn describe(Inspection { topology, catalog, standing }: &Inspection) {
    let count = |matches: &dyn Fn(Distribution) -> bool| {
        catalog.relations().filter(|table| matches(table.distribution)).count()
    };
    for (layout, id) in topology.map.layouts().iter().zip((0..).map(ColoId)) {
        if topology.rules.sharded.iter().any(|rule| rule.colo == id) {
            let shares: Vec<_> = topology.shards.iter().map(|shard| layout.partitions_on(shard.id)).collect();
            let tables = count(&|table| matches!(table, Distribution::Sharded { colo, .. } if colo == id));
            let hash = layout.describe_hash();
            say!("  colo {:?}: tables {tables}, hash {hash}, partitions by shard {shares:?}", layout.name);
        }
    }
    say!("  reference tables: {}", count(&|table| table == Distribution::Reference));
    let epoch = topology.map.epoch;
    match standing {
        ConfigMatch::NeverStarted => say!("  map: none yet; the first start will store this one"),
        ConfigMatch::Current => say!("  map: epoch {epoch}, as configured"),
        ConfigMatch::NewRules => {
            say!("  map: epoch {epoch}; the next start will store the new rules, which move no row")
        }
        ConfigMatch::Outdated => {
            say!("  map: epoch {epoch}; a reshard has replaced the configured shards with those above")
        }
    }
}
