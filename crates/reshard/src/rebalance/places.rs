//! Knows where on its shard each row of the moving units is stored, since no index leads from a partition to its rows.
//!
//! One scan of the keys finds the rows. From before that scan, a trigger notes every place at which a row comes or
//! goes, and those places are read again. So once nobody writes a unit's rows any more, its list is exact.

use std::collections::HashMap;
use std::fmt::Write as _;
use std::pin::pin;

use futures_util::TryStreamExt;
use tokio_postgres::Client;
use tokio_postgres::types::Type;

use super::table::ShardedTable;
use crate::copy::first_field;
use crate::source::patiently;
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{Layout, Unit};
use shardwire_base::sqlstate;
use shardwire_catalog::Oid;
use shardwire_cluster::control::ControlSession;

/// Routers take a trigger of this form for their own, and show it to no client.
const TRIGGER: &str = "shardwire_0000000000000000_moves";
const TAKE_CHANGES: &str = "WITH taken AS (DELETE FROM shardwire.changed_rows RETURNING *)
    SELECT relation, pg_catalog.array_agg(DISTINCT place)::pg_catalog.text FROM taken GROUP BY relation";
const FILES: &str =
    "SELECT name::pg_catalog.regclass::pg_catalog.oid, pg_catalog.pg_relation_filenode(name::pg_catalog.regclass)
    FROM pg_catalog.unnest($1) name";

/// A `ctid`: the block in the upper bits, and the position within it in the lowest 16.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Place(u64);

impl Place {
    /// Reads all places in a text such as `{"(0,1)","(7,2)"}`.
    fn parse_all(text: &[u8]) -> impl Iterator<Item = Self> {
        let digits = text.split(|byte| !byte.is_ascii_digit()).filter(|digits| !digits.is_empty());
        let mut numbers =
            digits.map(|digits| digits.iter().fold(0u64, |n, digit| n.wrapping_mul(10) + u64::from(digit - b'0')));
        std::iter::from_fn(move || Some(Self(numbers.next()? << 16 | numbers.next()?)))
    }

    /// An SQL condition that holds for the rows at these places.
    pub fn condition(places: &[Self]) -> String {
        let mut list = String::new();
        for Self(place) in places {
            write!(list, "\"({},{})\",", place >> 16, place & 0xffff).ok();
        }
        format!("ctid = ANY ('{{{}}}'::pg_catalog.tid[])", list.trim_end_matches(','))
    }
}

#[derive(Default)]
struct TablePlaces {
    /// Has an entry for each unit that is still to move. A place in it counts unless `changed` contradicts.
    by_unit: HashMap<Unit, Vec<Place>>,
    /// What was last seen at each place that has changed since the scan.
    changed: HashMap<Place, Option<Unit>>,
}

pub struct Places<'a> {
    tables: &'a [ShardedTable],
    /// Only its division into units matters.
    layout: Layout,
    /// The OID and the file of each table. `VACUUM FULL`, `CLUSTER` and `TRUNCATE` make a new file, and fire no trigger.
    files: Vec<(Oid, Oid)>,
    places: Vec<TablePlaces>,
    moved: Vec<Unit>,
}

/// Has the tables note the changes of all other sessions.
pub async fn start_noting(session: &ControlSession, tables: &[ShardedTable]) -> Result<()> {
    let own: i32 = session.query_typed_one("SELECT pg_catalog.pg_backend_pid()", &[]).await?.try_get(0)?;
    for ShardedTable { sql, .. } in tables {
        let create = format!(
            "CREATE TRIGGER {TRIGGER} AFTER INSERT OR UPDATE OR DELETE ON {sql} FOR EACH ROW
             WHEN (pg_catalog.pg_backend_pid() <> {own}) EXECUTE FUNCTION shardwire.note_changed_row();
             ALTER TABLE ONLY {sql} ENABLE ALWAYS TRIGGER {TRIGGER}"
        );
        patiently(session, &create).await?;
    }
    Ok(())
}

pub async fn stop_noting(session: &ControlSession) -> Result<()> {
    let list = format!(
        "SELECT tgrelid::pg_catalog.regclass::pg_catalog.text FROM pg_catalog.pg_trigger WHERE tgname = '{TRIGGER}'"
    );
    let tables = session.query_typed(&list, &[]).await?;
    for table in &tables {
        // As a replica, the session fires no event trigger.
        let drop = format!("DROP TRIGGER {TRIGGER} ON {}", table.try_get::<_, &str>(0)?);
        patiently(session, &format!("SET LOCAL session_replication_role = replica; {drop}")).await?;
    }
    if !tables.is_empty() {
        session.batch_execute("TRUNCATE shardwire.changed_rows").await?;
    }
    Ok(())
}

impl<'a> Places<'a> {
    pub async fn scan(session: &Client, tables: &'a [ShardedTable], layout: &Layout, units: &[Unit]) -> Result<Self> {
        session.batch_execute("DELETE FROM shardwire.changed_rows").await?;
        let files = files(session, tables).await?;
        let mut places = Vec::new();
        for table in tables {
            let mut by_unit: HashMap<_, _> = units.iter().map(|&unit| (unit, Vec::new())).collect();
            let copy = format!("COPY (SELECT {}, ctid FROM ONLY {}) TO STDOUT", table.key, table.sql);
            let mut lines = pin!(session.copy_out(&copy).await?);
            while let Some(line) = lines.try_next().await? {
                if let Some(places) = by_unit.get_mut(&table.unit_of(layout, first_field(&line).as_deref())) {
                    places.extend(Place::parse_all(&line[memchr::memchr(b'\t', &line).unwrap_or(0)..]));
                }
            }
            places.push(TablePlaces { by_unit, changed: HashMap::new() });
        }
        Ok(Self { tables, layout: layout.clone(), files, places, moved: Vec::new() })
    }

    /// Takes in the changes that were committed before this call.
    pub async fn catch_up(&mut self, session: &Client) -> Result<()> {
        for row in session.query_typed(TAKE_CHANGES, &[]).await? {
            let oid: Oid = row.try_get(0)?;
            let Some(at) = self.files.iter().position(|(table, _)| *table == oid) else { continue };
            let (table, known) = (&self.tables[at], &mut self.places[at]);
            let changed: Vec<_> = Place::parse_all(row.try_get::<_, &str>(1)?.as_bytes()).collect();
            let sql = format!(
                "SELECT {}::pg_catalog.text, ctid::pg_catalog.text FROM ONLY {} WHERE {}",
                table.key,
                table.sql,
                Place::condition(&changed)
            );
            let rows = session.query_typed(&sql, &[]).await?;
            known.changed.extend(changed.into_iter().map(|place| (place, None)));
            for row in rows {
                let unit = table.unit_of(&self.layout, row.try_get::<_, Option<&str>>(0)?.map(str::as_bytes));
                if self.moved.binary_search(&unit).is_ok() {
                    let message = format!("a row was written to {} after its key had moved away", table.sql);
                    let hint = "Write only through routers. Run \"shardwire verify\", and mend what it finds.";
                    return Err(Error::new(sqlstate::DATA_CORRUPTED, message).with_hint(hint));
                }
                for place in Place::parse_all(row.try_get::<_, &str>(1)?.as_bytes()) {
                    known.changed.insert(place, Some(unit));
                    known.by_unit.get_mut(&unit).into_iter().for_each(|places| places.push(place));
                }
            }
        }
        Ok(())
    }

    /// Whether a table has been rewritten, so that only a new scan can find its rows.
    pub async fn are_outdated(&self, session: &Client) -> Result<bool> {
        Ok(files(session, self.tables).await? != self.files)
    }

    /// Each table, with the places of these units' rows in the order of its file.
    pub fn of(&self, units: &[Unit]) -> impl Iterator<Item = (&ShardedTable, Vec<Place>)> {
        self.tables.iter().zip(&self.places).map(move |(table, known)| {
            let mut places: Vec<_> = units.iter().flat_map(|&unit| known.of(unit)).collect();
            places.sort_unstable();
            places.dedup();
            (table, places)
        })
    }

    /// About how many rows the unit has.
    pub fn count(&self, unit: Unit) -> usize {
        self.places.iter().filter_map(|known| known.by_unit.get(&unit)).map(Vec::len).sum()
    }

    pub fn note_moved(&mut self, units: &[Unit]) {
        for known in &mut self.places {
            units.iter().for_each(|unit| _ = known.by_unit.remove(unit));
        }
        self.moved.extend(units);
        self.moved.sort_unstable();
    }
}

impl TablePlaces {
    fn of(&self, unit: Unit) -> impl Iterator<Item = Place> {
        let places = self.by_unit.get(&unit).into_iter().flatten().copied();
        places.filter(move |place| self.changed.get(place).is_none_or(|now| *now == Some(unit)))
    }
}

async fn files(session: &Client, tables: &[ShardedTable]) -> Result<Vec<(Oid, Oid)>> {
    let names: Vec<_> = tables.iter().map(|table| table.sql.as_str()).collect();
    let rows = session.query_typed(FILES, &[(&names, Type::TEXT_ARRAY)]).await?;
    rows.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?))).collect()
}
