//! A client's prepared statements. They belong to no connection: each is prepared on a shard when it first runs there.

use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use foldhash::HashMap;
use parking_lot::Mutex;

use super::hints::{self, Hint};
use shardwire_base::error::{Error, Result};
use shardwire_base::placement::Epoch;
use shardwire_base::wire::Description;
use shardwire_base::{sqlstate, type_oid};
use shardwire_catalog::FIRST_USER_OID;
use shardwire_cluster::connection::StatementKey;
use shardwire_engine::plan_cache::LONGEST_CACHED_TEXT;
use shardwire_planner::Route;
use shardwire_sql::command::Command;
use shardwire_sql::digest::Digest;
use shardwire_sql::lexer::{OwnedStatement, Statement};
use shardwire_txn::transaction::Transaction;

/// The limit on the total text of one client's named statements.
const MOST_TEXT_BYTES: usize = 64 << 20;

pub struct Prepared {
    /// Tells statements apart.
    pub serial: u64,
    pub command: Option<Command>,
    pub naming: Naming,
    /// The routing hint in a comment of its `PREPARE`, which may stand outside the statement's own text.
    pub hint: OnceLock<Hint>,
    /// The message with its `PREPARE`, if it has one.
    pub sql_prepare: OnceLock<String>,
    /// Set if it has a name.
    pub created: Option<SystemTime>,
    /// The description, and the shard map's epoch when it was made, since a reshard can change the OIDs in it.
    described: OnceLock<(Arc<Description>, Epoch)>,
    source: OwnedStatement,
    declared_types: Vec<u32>,
    memo: Mutex<Option<(Stamp, Routed)>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Naming {
    Named,
    Unnamed,
}

#[derive(Clone)]
pub struct Routed {
    pub route: Arc<Route>,
    /// Set if connections keep the statement prepared, for any client.
    pub key: Option<StatementKey>,
}

/// What a remembered route depends on.
#[derive(PartialEq)]
struct Stamp {
    generation: u64,
    settings: u128,
}

impl Stamp {
    fn of(txn: &Transaction) -> Self {
        Self {
            generation: txn.catalog().generation,
            settings: txn.settings().meaning ^ txn.settings().search_path_digest,
        }
    }
}

impl Prepared {
    pub fn new(source: OwnedStatement, declared_types: Vec<u32>, naming: Naming) -> Arc<Self> {
        let command = Command::parse(&source.statement());
        Arc::new(Self {
            serial: rand::random(),
            command,
            naming,
            hint: OnceLock::new(),
            sql_prepare: OnceLock::new(),
            created: (naming == Naming::Named).then(SystemTime::now),
            described: OnceLock::new(),
            source,
            declared_types,
            memo: Mutex::new(None),
        })
    }

    pub fn statement(&self) -> Statement<'_> {
        self.source.statement()
    }

    pub fn is_empty(&self) -> bool {
        self.statement().tokens.is_empty()
    }

    /// The routing hint in the statement's comments.
    #[inline]
    pub fn commented_hint(&self) -> Result<Option<Hint>> {
        match self.hint.get() {
            Some(hint) => Ok(Some(hint.clone())),
            None => Ok(hints::in_comments(self.statement().text)?.pop().flatten()),
        }
    }

    fn is_too_long_to_cache(&self) -> bool {
        self.statement().text.len() > LONGEST_CACHED_TEXT
    }

    /// The parameter and column types. A named statement is described at Parse, and the unnamed one only on request.
    pub fn description(&self) -> Option<&Arc<Description>> {
        self.described.get().map(|(description, _)| description)
    }

    pub fn keep_description(&self, description: Arc<Description>, epoch: Epoch) -> Arc<Description> {
        Arc::clone(&self.described.get_or_init(|| (description, epoch)).0)
    }

    /// The parameter types as Postgres resolved them, or as the client declared them until the statement is described.
    pub fn types(&self) -> &[u32] {
        self.description().map_or(&self.declared_types, |description| &description.parameter_types)
    }

    /// The route from the last time, unless the schema or the settings have changed since.
    pub fn remembered_route(&self, txn: &Transaction) -> Option<Routed> {
        self.memo.lock().as_ref().filter(|(stamp, _)| *stamp == Stamp::of(txn)).map(|(_, routed)| routed.clone())
    }

    pub fn remember_route(&self, route: Arc<Route>, txn: &Transaction) -> Routed {
        let shared = self.description().filter(|_| self.naming == Naming::Named && route.describable);
        // Settings count because Postgres reads literals, such as dates, when it parses.
        let key = shared.map(|description| {
            let identity = (self.statement().text, self.types(), description.row_type(), txn.settings().meaning);
            StatementKey(Digest::of(identity) as u64)
        });
        let routed = Routed { route, key };
        if !routed.route.unknown_names {
            *self.memo.lock() = Some((Stamp::of(txn), routed.clone()));
        }
        routed
    }

    /// A copy to describe afresh, if a reshard may have given this statement's user types other OIDs.
    pub fn successor(&self, epoch: Epoch) -> Option<Arc<Self>> {
        let (told, _) = self.described.get().filter(|(_, then)| *then != epoch)?;
        let columns = told.columns.iter().flatten().map(|column| &column.type_oid);
        told.parameter_types.iter().chain(columns).find(|&&oid| oid >= FIRST_USER_OID)?;
        let declared = self.declared_types.iter().map(|&oid| built_in(oid)).collect();
        let successor = Self::new(self.source.clone(), declared, self.naming);
        if let Some(hint) = self.hint.get() {
            successor.hint.get_or_init(|| hint.clone());
        }
        Some(successor)
    }

    /// A statement with other text and this many more parameters of type `text`, which must return the same columns.
    pub fn rewritten(&self, source: OwnedStatement, added: usize) -> Arc<Self> {
        let types = [self.types(), &vec![type_oid::TEXT; added]].concat();
        let rewritten = Self::new(source, types.clone(), self.naming);
        if let Some((told, epoch)) = self.described.get() {
            let description = Description { parameter_types: types, columns: told.columns.clone() };
            rewritten.keep_description(Arc::new(description), *epoch);
        }
        rewritten
    }

    /// Whether this statement has the description that the client was given for `earlier`, apart from user types' OIDs.
    pub fn can_replace(&self, earlier: &Self) -> bool {
        self.description().map(|now| without_user_oids(now))
            == earlier.description().map(|told| without_user_oids(told))
    }

    /// Gives Postgres's own error if a schema change has altered the columns that the client was told of.
    pub fn check_unchanged(&self, now: &Description) -> Result<()> {
        match self.description() {
            Some(told) if told.row_type() != now.row_type() => Err(changed_result()),
            _ => Ok(()),
        }
    }
}

/// Keeps the OID of a built-in type, and turns that of a user type into 0, which lets Postgres infer it.
fn built_in(oid: u32) -> u32 {
    if oid < FIRST_USER_OID { oid } else { 0 }
}

fn without_user_oids(description: &Description) -> (Vec<u32>, Vec<(&str, u32, i32)>) {
    let columns = description.row_type().into_iter().map(|(name, oid, modifier)| (name, built_in(oid), modifier));
    (description.parameter_types.iter().map(|&oid| built_in(oid)).collect(), columns.collect())
}

/// Postgres's error for a changed result type. Drivers recognize it by its routine name, and prepare the statement
/// again.
pub fn changed_result() -> Error {
    Error::new(sqlstate::FEATURE_NOT_SUPPORTED, "cached plan must not change result type")
        .with_field(b'R', "RevalidateCachedQuery")
        .on_behalf_of_postgres()
}

pub fn missing(name: &[u8]) -> Error {
    match name {
        [] => Error::new(sqlstate::INVALID_SQL_STATEMENT_NAME, "unnamed prepared statement does not exist"),
        _ => Error::new(
            sqlstate::INVALID_SQL_STATEMENT_NAME,
            format!("prepared statement \"{}\" does not exist", String::from_utf8_lossy(name)),
        ),
    }
}

#[derive(Default)]
pub struct Statements {
    pub unnamed: Option<Arc<Prepared>>,
    named: HashMap<Box<[u8]>, Arc<Prepared>>,
    text_bytes: usize,
    too_long_to_cache: usize,
}

impl Statements {
    #[inline]
    pub fn get(&self, name: &[u8]) -> Result<Arc<Prepared>> {
        let found = if name.is_empty() { self.unnamed.as_ref() } else { self.named.get(name) };
        found.cloned().ok_or_else(|| missing(name))
    }

    pub fn named(&self) -> impl Iterator<Item = (&[u8], &Prepared)> {
        self.named.iter().map(|(name, prepared)| (&**name, &**prepared))
    }

    /// Whether a Bind or an `EXECUTE`, short as it is, may have a very long statement planned.
    #[inline]
    pub fn has_very_long(&self) -> bool {
        self.too_long_to_cache > 0 || self.unnamed.as_ref().is_some_and(|unnamed| unnamed.is_too_long_to_cache())
    }

    /// Like [`Self::get`], but first makes a private copy of an unnamed statement. It may be shared with other clients,
    /// and a description is valid for only one.
    pub fn get_to_describe(&mut self, name: &[u8]) -> Result<Arc<Prepared>> {
        let found = self.get(name)?;
        if !name.is_empty() || found.description().is_some() {
            return Ok(found);
        }
        let own = Prepared::new(found.source.clone(), found.declared_types.clone(), Naming::Unnamed);
        Ok(Arc::clone(self.unnamed.insert(own)))
    }

    pub fn add(&mut self, name: &[u8], prepared: Arc<Prepared>, limit: usize) -> Result<()> {
        if self.named.contains_key(name) {
            let name = String::from_utf8_lossy(name);
            return Err(Error::new(
                sqlstate::DUPLICATE_PSTATEMENT,
                format!("prepared statement \"{name}\" already exists"),
            ));
        }
        let text_bytes = self.text_bytes + name.len() + prepared.statement().text.len();
        if self.named.len() >= limit || text_bytes > MOST_TEXT_BYTES {
            let message = format!("a client may keep {limit} prepared statements, of {MOST_TEXT_BYTES} bytes in all");
            return Err(Error::new(sqlstate::PROGRAM_LIMIT_EXCEEDED, message)
                .with_hint("Close some, or raise max_prepared_statements."));
        }
        self.text_bytes = text_bytes;
        self.too_long_to_cache += usize::from(prepared.is_too_long_to_cache());
        self.named.insert(name.into(), prepared);
        Ok(())
    }

    pub fn replace(&mut self, old: &Arc<Prepared>, new: &Arc<Prepared>) {
        if let Some(kept) = self.unnamed.iter_mut().chain(self.named.values_mut()).find(|kept| Arc::ptr_eq(kept, old)) {
            *kept = Arc::clone(new);
        }
    }

    pub fn remove(&mut self, name: &[u8]) {
        if name.is_empty() {
            self.unnamed = None;
        } else if let Some(removed) = self.named.remove(name) {
            self.text_bytes -= name.len() + removed.statement().text.len();
            self.too_long_to_cache -= usize::from(removed.is_too_long_to_cache());
        }
    }

    pub fn remove_named(&mut self) {
        *self = Self { unnamed: self.unnamed.take(), ..Self::default() };
    }
}
