//! Stand-ins for calls of the functions that give sizes, names of databases and process IDs, or that send signals.

use super::{FACT, Fact, Finder, StandIn, json, totals};
use crate::splice::Edits;
use shardwire_base::wire::Format;
use shardwire_catalog::SYSTEM_SCHEMA;
use shardwire_sql::lexer::{Kind, Statement};
use shardwire_sql::parse::Span;
use shardwire_sql::quote;

const SIZES: &str = "pg_relation_size pg_table_size pg_indexes_size pg_total_relation_size";

impl Finder<'_> {
    pub(super) fn call(&self, at: usize) -> Option<StandIn> {
        let statement = self.statement;
        let (span, schema) = self.qualified(at);
        // After these words it is the name of a table or an alias.
        if statement.is_any(span.start.wrapping_sub(1), "into as with copy") {
            return None;
        }
        if statement.is_word(at, "current_catalog") && schema.is_none() {
            let sql = format!("shardwire.\"current_catalog\"({})", quote::literal(self.names?.asked));
            return Some(StandIn { span, sql, fact: None });
        }
        let name = statement.name(at).filter(|_| statement.is_symbol(at + 1, "("))?;
        let (argument, fact) = match &*name {
            "current_database" => (quote::literal(self.names?.asked), None),
            "pg_backend_pid" => (format!("{FACT}::pg_catalog.int4"), Some(Fact::ClientPid)),
            "pg_blocking_pids" => (json(), Some(Fact::Blockers)),
            "pg_cancel_backend" | "pg_terminate_backend" => (json(), Some(Fact::SignalRights)),
            "pg_database_size" => (json(), Some(Fact::Databases { with_sizes: true })),
            "has_database_privilege" => (json(), Some(Fact::Databases { with_sizes: false })),
            "pg_stat_reset" | "pg_stat_statements_reset" => return self.reset(span),
            _ if statement.is_any(at, SIZES) && self.has_several_shards() => (totals(), Some(self.sizes())),
            _ => return None,
        };
        // A user's function of the same name may be the one that is meant.
        let overloads = self.context.catalog.functions(schema.as_deref(), &name, self.context.search_path);
        if overloads.is_empty() || !overloads.iter().all(|function| function.is_built_in()) {
            return None;
        }
        let comma = if statement.is_symbol(at + 2, ")") { "" } else { "," };
        Some(StandIn { span: Span::new(span.start, at + 2), sql: format!("shardwire.{name}({argument}{comma}"), fact })
    }

    /// A statement that is nothing but this call runs on every shard first.
    fn reset(&self, name: Span) -> Option<StandIn> {
        let is_whole = name.start == 1 && self.statement.tokens.len() == name.end + 2 && self.has_several_shards();
        let call = self.statement.slice(name.range());
        let fact = Fact::from_each(format!("SELECT '[]' FROM {call}()"));
        is_whole.then(|| StandIn { span: name, sql: call.to_owned(), fact: Some(fact) })
    }

    /// Measuring a relation waits for its exclusive lock, so only those that the calls name are measured, if they all do.
    fn sizes(&self) -> Fact {
        let calls = (0..self.statement.tokens.len()).filter(|&at| self.statement.is_any(at, SIZES));
        let calls = calls.filter(|&at| self.statement.is_symbol(at + 1, "("));
        let find = |at| Some(format!("pg_catalog.to_regclass({})", quote::literal(&self.relation_named(at + 2)?)));
        let wanted: Option<Vec<_>> = calls.map(find).collect();
        let wanted = wanted.map_or("NULL".into(), |wanted| format!("ARRAY[{}]", wanted.join(", ")));
        Fact::from_each(format!("SELECT shardwire.sizes({}, {wanted}::pg_catalog.oid[])", self.sharded_tables()))
    }

    /// The name that the argument at this token gives, if it is a plain value and not an OID.
    fn relation_named(&self, at: usize) -> Option<String> {
        let statement = self.statement;
        let is_cast = statement.is_symbol(at + 1, "::") && statement.is_any(at + 2, "regclass text");
        let value = match statement.kind(at)? {
            _ if !matches!(statement.spelling(if is_cast { at + 3 } else { at + 1 }), "," | ")") => return None,
            Kind::Parameter => {
                let parameter = self.parameters.get(statement.parameter(at)?.checked_sub(1)?)?;
                parameter.value.as_ref().filter(|_| parameter.format == Format::Text)?.to_vec()
            }
            _ => statement.string(at)?.into_owned(),
        };
        String::from_utf8(value).ok().filter(|name| name.parse::<u32>().is_err() && !name.contains('\0'))
    }
}

/// The statement with this name in place of its connection's encoding, if it asks for that.
pub fn with_encoding(statement: &Statement, encoding: &str) -> Option<String> {
    let mut edits = Edits::default();
    for at in (0..statement.tokens.len()).filter(|&at| statement.is_symbol(at + 1, "(")) {
        let is_wanted = || statement.string(at + 2).is_some_and(|it| it.eq_ignore_ascii_case(b"client_encoding"));
        let (type_name, mut ends) = match statement.name(at).as_deref() {
            Some("pg_client_encoding") => ("name", [at + 2, at + 2].into_iter()),
            Some("current_setting") if is_wanted() => ("text", [at + 3, at + 5].into_iter()),
            _ => continue,
        };
        let is_qualified = statement.is_symbol(at.wrapping_sub(1), ".");
        if let Some(end) = ends.find(|&end| statement.is_symbol(end, ")"))
            && (!is_qualified || statement.is_word(at.wrapping_sub(2), SYSTEM_SCHEMA))
        {
            let sql =
                format!("(SELECT {}::pg_catalog.{type_name} AS {})", quote::literal(encoding), statement.spelling(at));
            edits.replace(Span::new(if is_qualified { at - 2 } else { at }, end + 1), sql);
        }
    }
    (!edits.is_empty()).then(|| edits.apply(statement))
}
