//! Schema changes that run outside any transaction. They cannot be rolled back, so they are checked beforehand.

use super::{Text, alter_table, resolve, splice};
use crate::Context;
use shardwire_catalog::Oid;
use shardwire_catalog::phrases::Phrases;
use shardwire_sql::lexer::Statement;

#[derive(Debug)]
pub enum Concurrent {
    /// `table` is as the client wrote it.
    CreateIndex {
        table: String,
        name: Option<String>,
        unique_over: Option<Vec<String>>,
    },
    DropIndex(Text),
    Detach {
        partition: Oid,
    },
}

pub fn plan(statement: &Statement, context: &Context) -> Option<Concurrent> {
    if let Some(at) = statement.after(0, "drop index concurrently") {
        // An earlier attempt may have reached only some shards.
        let others = splice(statement, &[(at..statement.skip(at, "if exists"), "IF EXISTS")]);
        return Some(Concurrent::DropIndex(Text::Differs { home: statement.sql().into(), others }));
    }
    create_index(statement).or_else(|| detach(statement, context))
}

fn create_index(statement: &Statement) -> Option<Concurrent> {
    let is_unique = statement.is_word(1, "unique");
    let at = statement.after(statement.skip(statement.after(0, "create")?, "unique"), "index concurrently")?;
    let at = statement.skip(at, "if not exists");
    let name = statement.name(at).filter(|_| !statement.is_word(at, "on")).map(String::from);
    let table_at = statement.skip(statement.after(at + usize::from(name.is_some()), "on")?, "only");
    let (_, next) = statement.qualified_name(table_at)?;
    let list = statement.inside(statement.after(next, "using").map_or(next, |method| method + 1))?;
    // With a collation of its own, a column may be equal where the key is not.
    let is_column = |item: &std::ops::Range<usize>| {
        item.len() == 1 || statement.name(item.start + 1).is_some_and(|word| word != "collate")
    };
    let columns = statement.items(list).into_iter().filter(is_column).filter_map(|item| statement.name(item.start));
    let unique_over = is_unique.then(|| columns.map(String::from).collect());
    Some(Concurrent::CreateIndex { table: statement.slice(table_at..next).into(), name, unique_over })
}

fn detach(statement: &Statement, context: &Context) -> Option<Concurrent> {
    let (_, at) = alter_table::target(statement, context)?;
    let (name, next) = statement.qualified_name(statement.after(at, "detach partition")?)?;
    let partition = resolve(&name, context).filter(|_| statement.is_word(next, "concurrently"))?;
    Some(Concurrent::Detach { partition: partition.oid })
}
