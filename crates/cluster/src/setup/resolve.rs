//! Finds the cluster that a config refers to. The config must list the stored shards, either the present ones or those
//! from before a reshard.

use std::sync::Arc;

use futures_util::future::{join, join_all};

use crate::config::{DatabaseConfig, ServerConfig, ShardUrl};
use crate::control::ControlSession;
use crate::shard::Shard;
use crate::store::{ClusterDocument, Member, ShardIdentity, ShardState, Stored, mismatch};
use crate::topology::Topology;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::ShardId;

const RESTORE: &str = "Restore the list of shards. To add, remove or replace shards, run \"shardwire reshard\".";

#[expect(clippy::large_enum_variant, reason = "returned and matched at once")]
pub enum Found {
    /// No first start has finished on these shards.
    Nothing,
    Cluster {
        topology: Topology,
        /// Whether the config lists shards that a reshard has retired.
        config_is_outdated: bool,
    },
}

/// Reads the stored topology through the config's shards, and changes nothing. Only the home shard has to be up.
pub async fn resolve(config: &DatabaseConfig, server: &ServerConfig) -> Result<Found> {
    let listed = Shard::unclaimed(&config.shards, server)?;
    let (home, others) = listed.split_first().ok_or_else(|| Error::internal("a database has no shards"))?;
    let (session, mut answers) = join(home.session(), join_all(others.iter().map(|shard| shard.identity()))).await;
    let session = session?;
    let identity = ShardIdentity::read(&session).await.map_err(|error| home.tag_error(error))?;
    answers.insert(0, Ok(identity.clone()));
    let Some(identity) = identity else {
        return match listed.iter().zip(&answers).find_map(|(shard, answer)| Some((shard, answer.clone().ok()??))) {
            Some((shard, identity)) => Err(mismatch(
                format!("{home} has no shard map, but {shard} is already shard {} of a cluster", identity.shard),
                format!("{RESTORE} {START_AFRESH}"),
            )),
            None => Ok(Found::Nothing),
        };
    };
    if identity.shard != ShardId::HOME {
        return Err(misplaced(home, &identity));
    }
    let stored = Stored::read(&session).await?;
    match stored.state {
        ShardState::Pending => return Ok(Found::Nothing),
        ShardState::Incoming => {
            let message = format!("{home} is the target of a reshard that has not finished");
            return Err(mismatch(message, "Run the same \"shardwire reshard\" again, with the old config."));
        }
        ShardState::Ready | ShardState::Resharding => {}
    }
    Stored::await_standbys(&session).await?;
    addressed(follow(stored, &identity.token, &home.url(), server).await?, &listed, &answers, config, server)
}

/// The stored topology, with the config's URL for each shard that the config lists. `answers` are their identities.
pub(super) fn addressed(
    stored: Stored,
    listed: &[Arc<Shard>],
    answers: &[Result<Option<ShardIdentity>>],
    config: &DatabaseConfig,
    server: &ServerConfig,
) -> Result<Found> {
    let home_url = listed.first().ok_or_else(|| Error::internal("a database has no shards"))?.url();
    let members = listed_members(&stored.document, listed, answers)?;
    let urls = stored.document.members.iter().enumerate().map(|(position, member)| {
        let in_config = config.shards.get(position).filter(|_| members.get(position) == Some(member));
        in_config.cloned().map_or_else(|| member.url(&home_url), Ok)
    });
    let urls = urls.collect::<Result<Vec<_>>>()?;
    let config_is_outdated = members != stored.document.members;
    Ok(Found::Cluster { topology: Topology::at(stored, urls, server)?, config_is_outdated })
}

pub(super) const START_AFRESH: &str =
    "To use a database in a new cluster, run DROP SCHEMA shardwire CASCADE in it first.";

impl Stored {
    /// Waits until the synchronous standbys have replicated a cutover that was read from this home shard. Call it
    /// before acting on a new map.
    ///
    /// After a restart or a cancel, Postgres can show a commit that no standby has yet. A failover would then bring the
    /// old shards back, without the writes that the new ones took. Once a later commit is replicated, so are all before
    /// it, so this makes one. That is needed only until the reshard has deleted its job, which is such a commit too.
    pub async fn await_standbys(home: &ControlSession) -> Result<()> {
        let sql = "SELECT pg_logical_emit_message(true, 'shardwire', '') FROM shardwire.reshard, shardwire.cluster
               WHERE state = 'ready'";
        home.commit_replicated(sql).await.map(drop)
    }
}

/// Follows the maps on retired home shards to the present home shard, and returns what is stored there. `token`
/// identifies the shard that `stored` was read from.
pub async fn follow(mut stored: Stored, token: &str, home: &ShardUrl, server: &ServerConfig) -> Result<Stored> {
    let mut token = token.to_owned();
    while let Some(next) = stored.document.members.first().filter(|member| member.token != token).cloned() {
        let shard = Shard::new(ShardId::HOME, next.url(home)?, None, server)?;
        let session = shard.session().await?;
        if ShardIdentity::read(&session).await?.is_none_or(|identity| identity.token != next.token) {
            let message = format!("the database was resharded, but {shard} is no longer its home shard");
            return Err(mismatch(message, "Use the config that \"shardwire reshard\" printed."));
        }
        let theirs = Stored::read(&session).await?;
        if theirs.revision < stored.revision {
            return Err(Error::internal(format!("{shard} has an older map than the shard that points to it")));
        }
        (stored, token) = (theirs, next.token);
    }
    Ok(stored)
}

/// The stored members that the config's list stands for: those of the latest epoch that matches it.
fn listed_members(
    document: &ClusterDocument,
    listed: &[Arc<Shard>],
    answers: &[Result<Option<ShardIdentity>>],
) -> Result<Vec<Member>> {
    let epochs = || std::iter::once(&document.members).chain(document.former_members.iter().rev());
    let check = |members: &[Member]| {
        for (position, (shard, answer)) in listed.iter().zip(answers).enumerate() {
            let member = members.get(position);
            let url = shard.url();
            let is_at = |member: &Member| member.url(&url).is_ok_and(|stored| stored.same_database(&url));
            match (answer, member) {
                (Ok(Some(identity)), Some(member)) if identity.token == member.token => {}
                (Ok(Some(identity)), _) if identity.cluster != document.cluster => {
                    return Err(mismatch(format!("{shard} belongs to another cluster"), RESTORE));
                }
                (Ok(Some(identity)), _) if identity.shard != shard.id => return Err(misplaced(shard, identity)),
                (_, None) => {}
                (Ok(Some(_)), _) => return Err(mismatch(format!("{shard} is not in the current shard map"), RESTORE)),
                (Ok(None), _) => {
                    let message = format!("{shard} has never been a shard, so it lacks that shard's rows");
                    return Err(mismatch(message, RESTORE));
                }
                // An unreachable shard's identity is checked when it comes back. Until then, its address says which
                // member it is.
                (Err(_), Some(member)) if is_at(member) || !epochs().flatten().any(is_at) => {}
                (Err(_), _) => return Err(mismatch(format!("{shard} is down, and was not at this position"), RESTORE)),
            }
        }
        if listed.len() != members.len() {
            let message = format!("the config lists {} shards, but the rows are on {}", listed.len(), members.len());
            let stored: Vec<_> = members.iter().map(|member| member.address.as_str()).collect();
            return Err(mismatch(message, RESTORE).with_detail(format!("The shards are {}.", stored.join(", "))));
        }
        Ok(members.to_vec())
    };
    epochs().find_map(|members| check(members).ok()).map_or_else(|| check(&document.members), Ok)
}

fn misplaced(shard: &Shard, identity: &ShardIdentity) -> Error {
    let (url, position) = (shard.url(), identity.shard);
    mismatch(
        format!("{url} is shard {position}, but the config lists it at position {}", shard.id),
        format!("Put it back at position {position}, counting from 0. {RESTORE}"),
    )
}
