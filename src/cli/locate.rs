//! `shardwire locate`: key → partition → shard, by the stored map. A key whose type is in doubt is not guessed at.

use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::say;
use super::target::DatabaseArgs;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ColoId, KeyType};
use shardwire_base::sqlstate;
use shardwire_catalog::Catalog;
use shardwire_cluster::setup;
use shardwire_cluster::topology::Topology;

#[derive(clap::Args)]
pub struct LocateArgs {
    #[command(flatten)]
    target: DatabaseArgs,
    /// Only this colo [default: each one whose key type fits]
    #[arg(long, value_name = "NAME")]
    colo: Option<String>,
    /// Only the colo of this table
    #[arg(long, value_name = "[SCHEMA.]NAME", conflicts_with_all = ["colo", "offline"])]
    table: Option<String>,
    /// The key's type, if no table or `data_type` tells it
    #[arg(long = "type", value_name = "TYPE", value_parser = key_type_parser())]
    key_type: Option<KeyType>,
    /// Connect to no shard, and use the map that a new cluster would get; wrong after a reshard
    #[arg(long)]
    offline: bool,
    /// Key values, as SQL would read them between quotes
    #[arg(required = true, value_name = "KEY", allow_negative_numbers = true)]
    keys: Vec<String>,
}

fn key_type_parser() -> impl TypedValueParser<Value = KeyType> {
    PossibleValuesParser::new(["text", "integer", "uuid"]).map(|name| match name.as_str() {
        "integer" => KeyType::Integer,
        "uuid" => KeyType::Uuid,
        _ => KeyType::Text,
    })
}

fn invalid(message: String) -> Error {
    Error::new(sqlstate::INVALID_PARAMETER_VALUE, message)
}

pub async fn run(args: LocateArgs) -> Result<()> {
    let (topology, catalog) = if args.offline {
        let config = args.target.file.load()?;
        (setup::preview(args.target.one(&config)?, &config.server)?, None)
    } else {
        let inspection = args.target.inspect().await?;
        (inspection.topology, Some(inspection.catalog))
    };
    let colos = args.colos(&topology, catalog.as_ref())?;
    for text in &args.keys {
        let mut is_located = false;
        for &colo in &colos {
            let known = known_type(colo, &topology, catalog.as_ref());
            let key_type =
                known.or(args.key_type).map_or_else(|| evident_type(text, topology.map.colo_name(colo)), Ok)?;
            let key =
                key_type.read_text(text.as_bytes()).filter(|_| args.key_type.is_none_or(|asked| asked == key_type));
            let Some((key, layout)) = key.zip(topology.map.layout(colo)) else { continue };
            let (partition, shard) = (layout.partition_of(&key).0, topology.shard(layout.shard_of(&key))?);
            say!("{key} in colo {:?} -> partition {partition} of {} -> {shard}", layout.name, layout.partitions());
            is_located = true;
        }
        if !is_located {
            return Err(invalid(format!("{text:?} is not a value of the shard key's type")));
        }
    }
    Ok(())
}

impl LocateArgs {
    fn colos(&self, topology: &Topology, catalog: Option<&Catalog>) -> Result<Vec<ColoId>> {
        let mut colos: Vec<_> = topology.rules.sharded.iter().map(|rule| rule.colo).collect();
        colos.sort();
        colos.dedup();
        let names: Vec<_> = colos.iter().map(|&colo| topology.map.colo_name(colo)).collect();
        if let Some(name) = &self.colo {
            let unknown = || invalid(format!("there is no colo {name:?}")).with_hint(format!("Use one of {names:?}."));
            return Ok(vec![topology.map.colo_named(name).ok_or_else(unknown)?]);
        }
        if let Some((name, catalog)) = self.table.as_ref().zip(catalog) {
            let named = catalog.relations().filter(|t| t.name == *name || format!("{}.{}", t.schema, t.name) == *name);
            let of_table: Vec<_> = named.filter_map(|table| Some(table.key()?.0)).collect();
            colos.retain(|colo| of_table.contains(colo));
            if colos.is_empty() {
                return Err(invalid(format!("there is no sharded table {name:?}")));
            }
        }
        if colos.is_empty() {
            return Err(invalid("this database has no [[sharded_tables]] rule, so every row is on shard 0".into()));
        }
        Ok(colos)
    }
}

fn known_type(colo: ColoId, topology: &Topology, catalog: Option<&Catalog>) -> Option<KeyType> {
    let tables = catalog.into_iter().flat_map(Catalog::relations);
    let of_tables = tables.filter(|table| table.key().is_some_and(|(id, _)| id == colo)).map(|table| table.key_type);
    let declared = topology.rules.sharded.iter().filter(|rule| rule.colo == colo).map(|rule| rule.data_type);
    of_tables.chain(declared).flatten().next()
}

/// What is neither a number nor a uuid can only be text.
fn evident_type(text: &str, colo: &str) -> Result<KeyType> {
    match [KeyType::Integer, KeyType::Uuid].into_iter().find(|other| other.read_text(text.as_bytes()).is_some()) {
        None => Ok(KeyType::Text),
        Some(other) => {
            Err(invalid(format!("{text:?} may be text or {other}, and colo {colo:?} has no table to tell by"))
                .with_hint("Give --type, or add `data_type` to the colo's rule."))
        }
    }
}
