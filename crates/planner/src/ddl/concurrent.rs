//! Schema changes that run outside any transaction. They cannot be rolled back, so they are checked beforehand.

use super::{Text, resolve, splice};
use crate::Context;
use shardwire_catalog::Oid;
use shardwire_sql::lexer::Statement;
use shardwire_sql::utility::{Kind, TableAction};

#[derive(Debug)]
pub enum Concurrent {
    /// `table` is as the client wrote it.
    CreateIndex {
        table: String,
        name: Option<String>,
        is_unique: bool,
    },
    DropIndex(Text),
    Detach {
        partition: Oid,
    },
}

pub fn plan(statement: &Statement, kind: &Kind, context: &Context) -> Option<Concurrent> {
    match kind {
        Kind::CreateIndex(index) if index.is_concurrent => Some(Concurrent::CreateIndex {
            table: statement.slice(index.table.range()).into(),
            name: index.name.clone(),
            is_unique: index.is_unique,
        }),
        Kind::DropIndexConcurrently { if_exists } => {
            // An earlier attempt may have reached only some shards.
            let others = splice(statement, &[(*if_exists, "IF EXISTS")]);
            Some(Concurrent::DropIndex(Text::Differs { home: statement.sql().into(), others }))
        }
        Kind::AlterTable(actions) => match &actions[..] {
            [TableAction::DetachConcurrently(name)] => {
                Some(Concurrent::Detach { partition: resolve(name, context)?.oid })
            }
            _ => None,
        },
        _ => None,
    }
}
