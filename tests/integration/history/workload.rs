//! Clients that run random transactions, and record what they saw.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, index};
use tokio::time::sleep;
use tokio_postgres::{Client, Error};

use super::record::{Element, Key, Level, Outcome, Step, Transaction};
use crate::support::{Sql, try_connect};

/// Few keys are in use at a time, so that transactions meet. The window moves on, so that the lists stay short.
const WINDOW: usize = 9;
const COMMITS_PER_KEY: usize = 10;

pub struct Workload {
    pub level: Level,
    /// How many transactions are to commit.
    pub length: usize,
    pub committed: AtomicUsize,
    elements: AtomicUsize,
    /// The shard key of each [`Key`].
    pub keys: Vec<String>,
}

impl Workload {
    pub fn new(level: Level, length: usize) -> Self {
        let keys = (0..length / COMMITS_PER_KEY + WINDOW).map(|key| format!("key{key}")).collect();
        Self { level, length, committed: AtomicUsize::new(0), elements: AtomicUsize::new(1), keys }
    }

    /// Makes the table of this level, with an empty list for each key.
    pub async fn set_up(&self, client: &Client) {
        let rows: Vec<_> =
            self.keys.iter().enumerate().map(|(key, name)| format!("('{name}', {key}, '{{}}')")).collect();
        let table = self.table();
        client.run(&format!("CREATE TABLE {table} (shard_key text PRIMARY KEY, key int, items int8[])")).await;
        client.run(&format!("CREATE INDEX ON {table} (key)")).await;
        client.run(&format!("INSERT INTO {table} VALUES {}", rows.join(", "))).await;
    }

    pub fn table(&self) -> String {
        format!("lists_{}", self.level as usize)
    }

    pub async fn run_client(self: Arc<Self>, client: usize, url: String, mut random: StdRng) -> Vec<Transaction> {
        // Most deadlocks then end sooner than a detector would find them.
        let (level, lock_timeout) = (self.level.sql(), if client < 2 { 0 } else { 60 });
        let settings = format!("SET default_transaction_isolation = '{level}'; SET lock_timeout = {lock_timeout}");
        let mut history = Vec::new();
        while self.committed.load(Ordering::Relaxed) < self.length {
            if let Ok(connection) = try_connect(&url).await
                && connection.try_rows(&settings).await.is_ok()
            {
                while self.committed.load(Ordering::Relaxed) < self.length && !connection.is_closed() {
                    let (steps, outcome) = self.run_transaction(&connection, &mut random).await;
                    history.push(Transaction { client, steps, outcome });
                    match outcome {
                        Outcome::Committed => _ = self.committed.fetch_add(1, Ordering::Relaxed),
                        _ => sleep(Duration::from_millis(random.random_range(0..20))).await,
                    }
                }
            }
            sleep(Duration::from_millis(10)).await;
        }
        history
    }

    async fn run_transaction(&self, connection: &Client, random: &mut StdRng) -> (Vec<Step>, Outcome) {
        let (count, is_reader, mut steps) = (random.random_range(1..=4), random.random_bool(0.4), Vec::new());
        let first_key = self.committed.load(Ordering::Relaxed).min(self.length) / COMMITS_PER_KEY;
        let statements = async {
            if count > 1 {
                connection.try_rows("BEGIN").await?;
            }
            for _ in 0..count {
                self.run_statement(connection, first_key, is_reader, random, &mut steps).await?;
            }
            Ok(())
        };
        let outcome = match statements.await {
            Ok(()) if count == 1 => Outcome::Committed,
            Ok(()) => connection.try_rows("COMMIT").await.map_or_else(outcome_of, |_| Outcome::Committed),
            Err(error) if count == 1 => outcome_of(error),
            Err(error) => {
                outcome_of(error);
                _ = connection.try_rows("ROLLBACK").await;
                Outcome::Failed
            }
        };
        (steps, outcome)
    }

    async fn run_statement(
        &self,
        connection: &Client,
        first_key: Key,
        is_reader: bool,
        random: &mut StdRng,
        steps: &mut Vec<Step>,
    ) -> Result<(), Error> {
        let appends = !is_reader && random.random_bool(0.6);
        let lock = *["", "", " FOR UPDATE", " FOR SHARE"][..if is_reader { 1 } else { 4 }].choose(random).unwrap();
        let count = *if is_reader { [1, 2, 4, WINDOW] } else { [1, 1, 1, 2] }.choose(random).unwrap();
        let keys: Vec<Key> = index::sample(random, WINDOW, count).iter().map(|at| first_key + at).collect();
        let (table, list) = (self.table(), |item: &dyn Fn(&Key) -> String| keys.iter().map(item).collect::<Vec<_>>());
        let condition = match random.random_bool(0.7) {
            true => format!("shard_key IN ({})", list(&|&key| format!("'{}'", self.keys[key])).join(", ")),
            false => format!("key IN ({})", list(&Key::to_string).join(", ")),
        };
        if appends {
            let element = self.elements.fetch_add(1, Ordering::Relaxed) as Element;
            steps.push(Step::Append { keys, element });
            let sql = format!("UPDATE {table} SET items = items || {element}::int8 WHERE {condition}");
            return connection.try_rows(&sql).await.map(drop);
        }
        // An aggregate has the rows moved to one shard, where a plain read has them merged in the router.
        let sql = match lock.is_empty() && random.random_bool(0.2) {
            true => format!("SELECT unnest(array_agg(key || '|' || items::text)) FROM {table} WHERE {condition}"),
            false => format!("SELECT key, items FROM {table} WHERE {condition} ORDER BY key{lock}"),
        };
        let lists: Vec<_> = connection.try_rows(&sql).await?.iter().map(|row| parse_row(row)).collect();
        assert_eq!(lists.len(), count, "{sql} gave {lists:?}");
        steps.push(Step::Read { lists, locks: !lock.is_empty() });
        Ok(())
    }
}

/// Reads a row such as `7|{1,2}`.
pub fn parse_row(row: &str) -> (Key, Vec<Element>) {
    let mut numbers = row.split(|c: char| !c.is_ascii_digit()).filter(|digits| !digits.is_empty());
    (numbers.next().unwrap().parse().unwrap(), numbers.map(|digits| digits.parse().unwrap()).collect())
}

/// Only conflicts and faults may fail a transaction. Refusing one would be too easy a way to have no anomaly.
fn outcome_of(error: Error) -> Outcome {
    let Some(told) = error.as_db_error().filter(|told| told.code().code() != "08007") else { return Outcome::Unknown };
    assert!(["40", "08", "57", "55P03"].iter().any(|class| told.code().code().starts_with(class)), "{told:?}");
    Outcome::Failed
}
