//! Sharded and omnisharded tables. PgDog puts equal keys on one shard whatever their table, so each key type becomes
//! one colo, which hashes as Postgres does.

use serde::Serialize;

use super::databases::ImportedDatabase;
use super::section::{Notes, Section};
use shardwire_base::error::Result;

#[derive(Serialize)]
pub struct TableSection {
    database: String,
    colo: &'static str,
    schema: Option<String>,
    name: Option<String>,
    column: String,
    data_type: &'static str,
}

#[derive(PartialEq, Serialize)]
pub struct Colo {
    database: String,
    name: &'static str,
    hash: &'static str,
}

const NO_DATABASE: &str = "the config has no such database";

pub fn convert(
    main: &mut Section,
    databases: &mut [ImportedDatabase],
    notes: &mut Notes,
) -> Result<(Vec<TableSection>, Vec<Colo>)> {
    let (mut rules, mut colos) = (Vec::new(), Vec::new());
    for mut entry in main.list("sharded_tables")? {
        match read_rule(&mut entry, &rules, databases)? {
            Ok(rule) => {
                let colo = Colo { database: rule.database.clone(), name: rule.colo, hash: "postgres" };
                colos.extend((!colos.contains(&colo)).then_some(colo));
                rules.push(rule);
                if let Some(hasher) = entry.text("hasher")?.filter(|hasher| hasher != "postgres") {
                    let why = format!("rows placed by {hasher:?} must be dumped and loaded through the router");
                    notes.dropped(format!("{entry}: hasher"), why);
                }
                entry.finish(notes);
            }
            Err(why) => notes.dropped(&entry, why),
        }
    }
    for mut entry in main.list("omnisharded_tables")? {
        let (name, tables) = (entry.required("database")?, entry.names("tables")?);
        match databases.iter_mut().find(|database| database.name == name) {
            Some(database) => database.reference_tables.extend(tables),
            None => notes.dropped(&entry, NO_DATABASE),
        }
        entry.finish(notes);
    }
    for ImportedDatabase { name, .. } in databases.iter().filter(|database| database.is_sharded()) {
        notes.advise(format!(
            "PgDog keeps a table that no rule names on every shard; here its rows are on shard 0 alone. Add such \
             tables to `reference_tables` of {name:?}: \"shardwire verify\" names them."
        ));
    }
    Ok((rules, colos))
}

/// The rule, or why there can be none.
fn read_rule(
    entry: &mut Section,
    earlier: &[TableSection],
    databases: &[ImportedDatabase],
) -> Result<Result<TableSection, String>> {
    let (database, column, schema) = (entry.required("database")?, entry.required("column")?, entry.text("schema")?);
    let name = entry.text("name")?.or(entry.text("table")?);
    let data_type = match entry.text("data_type")?.map(|name| name.to_lowercase()).as_deref() {
        Some("bigint") | None => "bigint",
        Some("varchar" | "text") => "varchar",
        Some("uuid") => "uuid",
        Some(other) => return Ok(Err(format!("key {column:?} has the type {other:?}, which no shard key can have"))),
    };
    let is_repeat = |other: &TableSection| {
        (&other.database, &other.schema, &other.name) == (&database, &schema, &name)
            && (name.is_some() || other.column == column)
    };
    Ok(if databases.iter().all(|known| known.name != database) {
        Err(NO_DATABASE.into())
    } else if earlier.iter().any(is_repeat) {
        Err(format!("an earlier entry gives the same tables their key, so {column:?} is none"))
    } else {
        Ok(TableSection { database, colo: data_type, schema, name, column, data_type })
    })
}
