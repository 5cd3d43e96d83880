//! Closes SQL as a fragment, and adds the exchange that carries its rows.

use super::{Planner, Site, Subplan};
use crate::Transport;
use crate::bind::{Var, too_complex};
use crate::read::logical::Query;
use crate::read::plan::{Delivery, Exchange, Extent, Fragment, KeyField};
use crate::read::sql::{Part, Sql, sql};
use crate::transport::{holds, lacks_equality};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::{ColoId, KeyType};
use shardwire_base::wire::Column;
use shardwire_catalog::{Collation, Type, TypeKind};
use shardwire_sql::quote;

const MOST_EXCHANGES: usize = 10_000;

/// How much of a query's rows its reader can tell apart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reduction {
    None,
    Distinct,
    /// Enough to notice that a scalar subquery has more than one.
    TwoRows,
    Existence,
}

/// The far end of an exchange.
pub struct Received {
    pub id: usize,
    pub names: Vec<String>,
    /// For each column, the expression that makes its value from `c1`, `c2` or so.
    pub values: Vec<String>,
    /// Each value is the bare column, with no cast and no collation.
    is_as_sent: bool,
    /// What a query reads the rows from.
    pub input: Part,
}

/// How a column compares its strings.
#[derive(Clone, Default)]
pub struct Collating {
    /// What must follow a value to give it this collation.
    pub clause: String,
    pub orders_by_bytes: bool,
    is_deterministic: bool,
}

impl Received {
    /// A query for the rows under their own names. `literals` replace some of the columns.
    pub fn select(&self, literals: &[(usize, String)]) -> Sql {
        let item = |(at, (value, name)): (usize, (&String, &String))| {
            let value = literals.iter().find(|literal| literal.0 == at).map_or(value, |literal| &literal.1);
            format!("{value} AS {}", quote::name(name))
        };
        sql![
            "SELECT ",
            Sql::list(self.values.iter().zip(&self.names).enumerate().map(item), ", "),
            " FROM ",
            self.input.clone(),
            " AS u"
        ]
    }

    /// An item of `FROM` without its alias. Outside its own query, a `COLLATE` clause is as weak as a column's.
    pub fn relation(&self) -> Sql {
        match self.is_as_sent {
            true => self.input.clone().into(),
            false => sql!["(SELECT ", self.values.join(", "), " FROM ", self.input.clone(), " AS u)"],
        }
    }
}

impl Planner<'_, '_> {
    pub(super) fn fragment(&mut self, plan: Subplan) -> Result<Fragment> {
        Ok(Fragment {
            sql: self.with_ctes(&plan.sql)?.finished(),
            extent: if let Site::Split { extent, .. } = plan.site { Some(extent) } else { None },
            merge: plan.merge,
            role: self.role.clone(),
            estimated_rows: None,
            is_likely_small: false,
        })
    }

    /// Adds an exchange that delivers all rows. `vars` has the column of the statement that each of the first outputs is.
    pub(super) fn exchange(&mut self, mut plan: Subplan, vars: &[Var], reduction: Reduction) -> Result<Received> {
        if self.exchanges.len() >= MOST_EXCHANGES {
            return Err(too_complex());
        }
        let reduction = if plan.merge.is_some() { Reduction::None } else { reduction };
        let vars = if reduction == Reduction::Existence { &[] } else { vars };
        match reduction {
            Reduction::Existence => plan.sql = sql!["SELECT true FROM (", &plan.sql, ") AS part LIMIT 1"],
            Reduction::TwoRows => plan.sql = sql!["SELECT * FROM (", &plan.sql, ") AS part LIMIT 2"],
            Reduction::Distinct | Reduction::None => {}
        }
        let mut columns = self.describe(&plan.sql)?;
        columns.truncate(plan.merge.as_ref().filter(|merge| merge.hidden > 0).map_or(usize::MAX, |merge| merge.width));
        let collations = self.collations(&plan.sql, &columns, &vars.iter().copied().map(Some).collect::<Vec<_>>())?;
        if reduction == Reduction::Distinct && self.has_plain_equality(&columns, &collations) {
            plan.sql = sql!["SELECT DISTINCT * FROM (", &plan.sql, ") AS part"];
        }
        let transport = self.transport(&mut plan, &columns)?;
        let values =
            collations.iter().enumerate().map(|(at, collation)| transport.value(at) + &collation.clause).collect();

        let is_as_sent =
            collations.iter().enumerate().all(|(at, own)| own.clause.is_empty() && transport.is_as_sent(at));

        let id = self.exchanges.len();
        for (at, (&var, element)) in vars.iter().zip(transport.element_types()).enumerate() {
            if self.graph.key_type(var).is_some_and(|own| KeyType::from_oid(element) == Some(own)) {
                self.providers.insert(var, (id, at));
            }
        }
        let source = self.fragment(plan)?;
        self.exchanges.push(Exchange {
            source,
            delivery: Delivery::All,
            transport,
            keys: Vec::new(),
            readers: Vec::new(),
            is_on_demand: false,
        });
        Ok(Received {
            id,
            names: columns.into_iter().map(|column| column.name).collect(),
            values,
            is_as_sent,
            input: Part::Input(id),
        })
    }

    /// Plans what Postgres would compute only if its rows are read. Rows that are locked are spared the savepoint that
    /// this takes, since a lock from a subtransaction makes a later update of the row cost more.
    pub(super) fn on_demand<T>(&mut self, query: &Query, plan: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let first = self.exchanges.len();
        let planned = plan(self)?;
        self.exchanges[first..].iter_mut().for_each(|exchange| exchange.is_on_demand |= !query.locks_rows);
        Ok(planned)
    }

    /// Also makes the query give its values in the form that the transport takes.
    fn transport(&self, plan: &mut Subplan, columns: &[Column]) -> Result<Transport> {
        let catalog = self.context.catalog;
        if columns.is_empty() {
            if plan.merge.as_ref().is_some_and(|merge| merge.hidden > 0) {
                return Err(unmovable());
            }
            // Rows without columns must still be counted.
            plan.sql = sql!["SELECT true FROM (", &plan.sql, ") AS part"];
            return Transport::new(&[Column { type_oid: shardwire_base::type_oid::BOOL, ..Column::text("") }], catalog);
        }
        let plain = Transport::new(columns, catalog);
        if plain.is_ok() || plan.merge.is_some() {
            return plain;
        }
        let transport = Transport::with_casts(columns, catalog)?;
        let names: Vec<String> = (1..=columns.len()).map(|number| format!("c{number}")).collect();
        let outputs: Vec<String> = names.iter().enumerate().map(|(at, name)| transport.output(at, name)).collect();
        plan.sql = sql!["SELECT ", outputs.join(", "), " FROM (", &plan.sql, ") AS part(", names.join(", "), ")"];
        Ok(transport)
    }

    /// The shards that own the values in a column of an exchange.
    pub(super) fn owners(&mut self, exchange: usize, column: usize, colo: ColoId) -> Result<(usize, Extent)> {
        let Exchange { transport, keys, .. } = &mut self.exchanges[exchange];
        let key_type =
            transport.element_types().get(column).copied().and_then(KeyType::from_oid).ok_or_else(unmovable)?;
        let field = KeyField { column, colo, key_type };
        let key = keys.iter().position(|known| *known == field).unwrap_or(keys.len());
        keys.extend((key == keys.len()).then_some(field));
        Ok((key, Extent::Owners { exchange, key, colo }))
    }

    /// The exchanges whose values include all those of this column that matter, nearest first.
    pub(super) fn providers_of(&self, var: Var) -> Vec<(usize, usize)> {
        const MOST_PROVIDERS: usize = 3;
        if self.providers.is_empty() {
            return Vec::new();
        }
        self.graph
            .matched_with(var)
            .iter()
            .filter_map(|by| self.providers.get(by))
            .copied()
            .take(MOST_PROVIDERS)
            .collect()
    }

    pub(super) fn describe(&mut self, sql: &Sql) -> Result<Vec<Column>> {
        let sql = self.sample(sql)?;
        self.probes.columns_for(&sql, &self.types, self.role.as_deref())
    }

    /// A description has no collations. Those of tables' columns are in the catalog, and Postgres is asked for the rest.
    pub(super) fn collations(&mut self, sql: &Sql, columns: &[Column], vars: &[Option<Var>]) -> Result<Vec<Collating>> {
        let catalog = self.context.catalog;
        let known = |oid: u32, own: u32| {
            let collation = catalog.collation(oid)?;
            let is_implied = oid == Collation::DEFAULT_OID && own == oid;
            let clause = if is_implied { String::new() } else { format!(" COLLATE {}", collation.sql) };
            Some(Collating {
                clause,
                orders_by_bytes: collation.orders_by_bytes,
                is_deterministic: collation.is_deterministic,
            })
        };
        let (mut found, mut asked) = (Vec::new(), Vec::new());
        for (at, column) in columns.iter().enumerate() {
            let own = catalog.type_by_oid(column.type_oid).and_then(|found| found.collation);
            let typing =
                vars.get(at).copied().flatten().map(|var| self.graph.typing(var)).filter(|typing| typing.oid != 0);
            let collation = own.zip(typing).and_then(|(own, typing)| known(typing.collation?, own));
            asked.extend(own.filter(|_| collation.is_none()).map(|own| (at, own)));
            found.push(collation.unwrap_or(Collating { is_deterministic: true, ..Collating::default() }));
        }
        if asked.is_empty() {
            return Ok(found);
        }
        // Postgres drops each subquery before it would plan it, and keeps its collation.
        let ask = |&(at, _): &(usize, u32)| {
            format!("pg_catalog.pg_collation_for(CASE WHEN false THEN (SELECT \"#c{at}\" FROM \"#part\") END)")
        };
        let names: Vec<String> = (0..columns.len()).map(|at| format!("\"#c{at}\"")).collect();
        let items: Vec<String> = asked.iter().map(ask).collect();
        let query = format!(
            "WITH \"#part\"({}) AS NOT MATERIALIZED ({}) SELECT {}",
            names.join(", "),
            self.sample(sql)?,
            items.join(", ")
        );
        let answer = self.ask(&query)?.pop().unwrap_or_default();
        for ((at, own), name) in asked.into_iter().zip(answer) {
            found[at] = match name.as_deref() {
                None | Some("\"default\"") => known(Collation::DEFAULT_OID, own).unwrap_or_default(),
                Some(name) => {
                    let is_bytewise = matches!(name, "\"C\"" | "\"POSIX\"");
                    Collating {
                        clause: format!(" COLLATE {name}"),
                        orders_by_bytes: is_bytewise,
                        is_deterministic: is_bytewise,
                    }
                }
            };
        }
        Ok(found)
    }

    pub(super) fn ask(&mut self, sql: &str) -> Result<Vec<Vec<Option<String>>>> {
        self.probes.rows(sql, &self.types, self.role.as_deref(), &self.footprint)
    }

    /// Whether rows that are equal among themselves are equal to whatever they meet. Two `citext`s may differ as text.
    fn has_plain_equality(&self, columns: &[Column], collations: &[Collating]) -> bool {
        let catalog = self.context.catalog;
        let is_extension = |inner: &Type| inner.kind == TypeKind::Base && !inner.is_built_in();
        let is_plain = |column: &Column| {
            !lacks_equality(column.type_oid, catalog)
                && catalog.type_by_oid(column.type_oid).is_some_and(|found| !holds(found, catalog, &is_extension))
        };
        !columns.is_empty()
            && columns.iter().all(is_plain)
            && collations.iter().all(|collation| collation.is_deterministic)
    }
}

/// The statement is planned again after this, with its tables moved first.
pub fn unmovable() -> Error {
    Error::refused(
        "this statement needs rows of several shards in one place, and they cannot be moved",
        "Name each column with its table, or give the shard key of each table.",
    )
}
