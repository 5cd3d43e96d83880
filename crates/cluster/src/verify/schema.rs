//! Compares the shards' schemas, object by object, in terms that hold no OID.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use futures_util::future::try_join_all;
use tokio_postgres::Client;

use crate::topology::Topology;
use shardwire_base::error::{Error, Result};

pub const MAJOR_VERSION: &str = "SELECT current_setting('server_version_num')::int / 10000";

/// Definitions by object, such as `table public.orders`.
type Outline = BTreeMap<String, String>;

pub struct Difference {
    pub object: String,
    /// The home shard has it, and the other does not.
    pub is_missing: bool,
    problem: String,
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.object.replace(char::is_control, " "), self.problem)
    }
}

async fn outline(client: &Client) -> Result<Outline> {
    let rows = client.query_typed(include_str!("outline.sql"), &[]).await?;
    rows.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?))).collect()
}

/// How each shard differs from the home shard.
pub async fn differences(topology: &Topology) -> Result<Vec<Difference>> {
    let mut loads = Vec::new();
    for shard in &topology.shards {
        loads.push(async move {
            let control = shard.control().await?;
            let outline = outline(&control).await.map_err(|error| shard.tag_error(error))?;
            let version: i32 = control.query_typed_one(MAJOR_VERSION, &[]).await?.try_get(0)?;
            Ok::<_, Error>((version, (shard.to_string(), outline)))
        });
    }
    let (versions, mut outlines): (BTreeSet<_>, Vec<_>) = try_join_all(loads).await?.into_iter().unzip();
    // Each version of Postgres prints queries in its own way.
    if versions.len() > 1 {
        outlines.iter_mut().for_each(|(_, outline)| outline.retain(|object, _| !object.starts_with("query of ")));
    }
    let Some(((home, expected), others)) = outlines.split_first() else { return Ok(Vec::new()) };
    Ok(others.iter().flat_map(|(shard, found)| compare((home, expected), (shard, found))).collect())
}

/// Each argument is a shard's name and the outline of its schema.
fn compare((first, expected): (&str, &Outline), (second, found): (&str, &Outline)) -> Vec<Difference> {
    let changed = expected.iter().filter_map(|(object, definition)| match found.get(object) {
        None => Some((object, format!("is on {first}, but not on {second}"))),
        Some(other) if other != definition => {
            Some((object, format!("differs: {first} has {definition:?}, and {second} has {other:?}")))
        }
        Some(_) => None,
    });
    let extra = found.keys().filter(|object| !expected.contains_key(*object));
    (changed.chain(extra.map(|object| (object, format!("is on {second}, but not on {first}")))))
        .map(|(object, problem)| Difference {
            object: object.clone(),
            is_missing: !found.contains_key(object),
            problem,
        })
        .collect()
}
