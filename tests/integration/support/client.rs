//! tokio-postgres clients, with shorthands that fail the test and name the statement.

use tokio_postgres::error::DbError;
use tokio_postgres::{Client, NoTls, SimpleQueryMessage};

use super::patiently;

pub async fn try_connect(url: &str) -> Result<Client, tokio_postgres::Error> {
    let (client, connection) = patiently("a login", tokio_postgres::connect(url, NoTls)).await?;
    tokio::spawn(connection);
    Ok(client)
}

pub async fn connect(url: &str) -> Client {
    try_connect(url).await.unwrap_or_else(|error| panic!("cannot connect to {url}: {error:?}"))
}

/// Statements sent in the simple protocol.
pub trait Sql {
    /// Each row as `a|b|NULL`.
    async fn try_rows(&self, sql: &str) -> Result<Vec<String>, tokio_postgres::Error>;

    async fn rows(&self, sql: &str) -> Vec<String> {
        self.try_rows(sql).await.unwrap_or_else(|error| panic!("{sql:.500}\nfailed: {error:?}"))
    }

    async fn run(&self, sql: &str) {
        self.rows(sql).await;
    }

    /// The only row.
    async fn value(&self, sql: &str) -> String {
        let mut rows = self.rows(sql).await;
        assert_eq!(rows.len(), 1, "{sql:.500}\ndid not return one row: {rows:?}");
        rows.remove(0)
    }

    /// The error that the statement must end in.
    async fn error(&self, sql: &str) -> DbError {
        match self.try_rows(sql).await {
            Ok(rows) => panic!("{sql:.500}\nshould have failed, but returned {rows:?}"),
            Err(error) => error.as_db_error().unwrap_or_else(|| panic!("{sql:.500}\nbroke off: {error:?}")).clone(),
        }
    }

    /// The SQLSTATE that the statement must end in.
    async fn code(&self, sql: &str) -> String {
        self.error(sql).await.code().code().to_owned()
    }
}

impl Sql for Client {
    async fn try_rows(&self, sql: &str) -> Result<Vec<String>, tokio_postgres::Error> {
        let messages = patiently(sql, self.simple_query(sql)).await?;
        let rows = messages.iter().filter_map(|message| match message {
            SimpleQueryMessage::Row(row) => Some((0..row.len()).map(|i| row.get(i).unwrap_or("NULL"))),
            _ => None,
        });
        Ok(rows.map(|values| values.collect::<Vec<_>>().join("|")).collect())
    }
}
