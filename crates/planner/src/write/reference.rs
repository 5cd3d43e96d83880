//! A write to a reference table: it runs on the home shard, and every other copy follows.
//!
//! The others run the same statement where that must give the same rows; otherwise they are handed the rows that the
//! home shard stored. Either way each returns a hash of every row that it wrote, and the hashes must agree.

use super::amend::Amendments;
use super::replay::Replay;
use super::returning::appended;
use super::subject::Subject;
use super::text::{self, list};
use super::{Anchored, Planner, Scene, Step};
use crate::bind::SYSTEM_COLUMNS;
use crate::{Outline, Transport};
use shardwire_base::error::{Error, Result};
use shardwire_catalog::{Generated, Relation, TableColumn, WriteCommand, depends_on_server};
use shardwire_sql::lexer::Statement;
use shardwire_sql::parse::{Action, Assignment, ExprKind, Span};
use shardwire_sql::quote;

/// The functions whose value the router gives to every shard.
const PINNED: [&str; 3] = ["now", "statement_timestamp", "transaction_timestamp"];

/// The first key of the advisory locks.
const LOCK_CLASS: i32 = i32::from_be_bytes(*b"shrf");

#[derive(Debug)]
pub struct Reference {
    pub copies: Copies,
    /// Returns the client's columns, then those that `carried` takes, then the hash.
    pub home: Anchored,
    /// Returns the hash alone. It takes either the write's parameters or the carried arrays.
    pub follower: String,
    pub carried: Option<Transport>,
    /// `MERGE` cannot return anything before Postgres 17.
    pub returns_hash: bool,
    /// It runs first on the shard of the cursor's row, and not on the home shard.
    pub at_cursor: bool,
    /// It reads no column, so the hashes would bring in the `SELECT` policies.
    pub is_blind: bool,
    /// It inserts into more columns than the client's statement does.
    pub inserts_all_columns: bool,
    /// For a role that may not lock or read the table.
    pub fallback: Result<Replay>,
}

/// What keeps the copies of a reference table equal.
#[derive(Debug)]
pub struct Copies {
    pub table: String,
    /// Keeps all other writers out, for a `COPY`.
    pub lock: String,
    /// The same for a write whose effect the hashes of its rows would not show in full. It holds a weaker lock of the
    /// table from the check of the schema, so two that asked for `lock` would deadlock.
    pub advisory_lock: String,
    /// Taken by writers that may run side by side, so that `advisory_lock` keeps them out.
    pub shared_lock: String,
    /// A trigger reads reference tables, so what it does depends on rows that the write does not lock.
    pub triggers_read: bool,
    /// A query for whether the role may read the table and insert into all its columns, and has row security.
    pub rights: String,
    /// Hashes the whole table, for writes that return no rows to compare. Set if triggers may change what is stored.
    pub audit: Option<String>,
}

impl Copies {
    pub fn of(table: &Relation) -> Self {
        let copies = Self::audited(table);
        Self { audit: copies.audit.filter(|_| has_triggers(table)), ..copies }
    }

    pub(super) fn audited(table: &Relation) -> Self {
        let name = format!("{}.{}", quote::name(&table.schema), quote::name(&table.name));
        let text = quote::literal(&name);
        let may = |privileges: &str| format!("pg_catalog.has_table_privilege({text}, '{privileges}')");
        // A partition can be written under two names, so all tables with partitions share one lock.
        let key = if table.parents.is_empty() && table.children.is_empty() { &text } else { "''" };
        let advisory =
            |function: &str| format!("SELECT pg_catalog.{function}({LOCK_CLASS}, pg_catalog.hashtext({key}))");
        Self {
            table: table.name.clone(),
            lock: format!("LOCK TABLE {name} IN SHARE ROW EXCLUSIVE MODE"),
            advisory_lock: advisory("pg_advisory_xact_lock"),
            shared_lock: advisory("pg_advisory_xact_lock_shared"),
            triggers_read: WriteCommand::ALL.into_iter().any(|command| table.on_write(command).reach.reads.reference),
            rights: format!("SELECT {}, {}, pg_catalog.row_security_active({text})", may("SELECT"), may("INSERT")),
            audit: Some(format!("SELECT pg_catalog.sum({}) FROM {name} AS stored", hash_sql("stored"))),
        }
    }
}

fn hash_sql(alias: &str) -> String {
    format!("pg_catalog.hashtextextended(ROW({alias}.*)::pg_catalog.text, 0)")
}

impl Planner<'_, '_> {
    pub(super) fn reference(&mut self, subject: &Subject) -> Result<Step> {
        if subject.is_view() {
            return self.replay(subject).map(Step::Replay);
        }
        let Subject { parsed, change, table: target, .. } = *subject;
        let alias = text::alias(change);
        let returns_hash = !matches!(change.action, Action::Merge { .. });
        let hash = returns_hash.then(|| hash_sql(&alias));
        let (columns, follower, carried) = if gives_the_same_everywhere(subject) {
            let returning = hash.as_ref().map_or(String::new(), |hash| format!(" RETURNING {hash}"));
            (Vec::new(), format!("{}{returning}", parsed.between(0, change.clauses.returning)), None)
        } else {
            let columns = carried_columns(subject)?;
            let transport = Transport::with_casts(
                &columns.iter().copied().map(described).collect::<Vec<_>>(),
                self.context.catalog,
            )?;
            let follower = by_value(subject, &columns, &transport.select(1));
            (columns, follower, Some(transport))
        };
        let output = |(at, column): (usize, &&TableColumn)| {
            Some(carried.as_ref()?.output(at, &format!("{alias}.{}", quote::name(&column.name))))
        };
        let hidden = columns.iter().enumerate().filter_map(output).chain(hash);
        Ok(Step::Reference(Box::new(Reference {
            copies: Copies::of(target),
            home: self.anchor(&format!("{}{}", parsed.sql(), appended(change, hidden)), Amendments::default())?,
            follower,
            returns_hash,
            at_cursor: change.clauses.cursor.is_some(),
            is_blind: subject.is_blind(),
            inserts_all_columns: carried.is_some() && matches!(change.action, Action::Insert { .. }),
            carried,
            fallback: self.replay(subject),
        })))
    }
}

/// Whether it reads only reference tables and calls nothing volatile, in its text or through a default.
fn gives_the_same_everywhere(subject: &Subject) -> bool {
    let Subject { parsed, change, analysis, .. } = *subject;
    // The change counts as unrepeatable itself, at its first token.
    let (verb, end) = (parsed.query.body_span.start, change.clauses.returning);
    let calls = analysis.notes.unrepeatable.iter().filter(|&&at| at < end && at != verb && at != 0);
    let footprint = analysis.footprint(Span::new(0, end));
    // Such a value often comes out the same, and the hashes tell if it did not.
    let is_better_carried = (0..end).any(|at| depends_on_shard(&parsed.statement(), at))
        && carried_columns(subject).is_ok()
        && !has_triggers(subject.table);
    let is_anywhere = footprint.scans.is_empty() && !footprint.needs_home && change.clauses.cursor.is_none();
    is_anywhere && calls.count() == 0 && !is_better_carried
}

/// Whether the token starts a value that is not volatile, and may still differ between servers.
pub(super) fn depends_on_shard(statement: &Statement, at: usize) -> bool {
    match statement.name(at) {
        Some(name) if statement.is_symbol(at + 1, "(") => depends_on_server(&name) && !PINNED.contains(&&*name),
        Some(name) => SYSTEM_COLUMNS.contains(&&*name),
        None => statement.string(at).is_some_and(|text| text.trim_ascii().eq_ignore_ascii_case(b"now")),
    }
}

fn has_triggers(table: &Relation) -> bool {
    WriteCommand::ALL.into_iter().any(|command| table.has_triggers(command))
}

fn described(column: &TableColumn) -> shardwire_base::wire::Column {
    shardwire_base::wire::Column {
        type_oid: column.type_oid,
        type_modifier: column.typmod,
        ..shardwire_base::wire::Column::text(&column.name)
    }
}

fn assignments<'s>(subject: &Subject<'s>) -> &'s [Assignment] {
    match &subject.change.action {
        Action::Insert { upsert: Some(upsert), .. } => &upsert.set,
        Action::Update { set, .. } => set,
        _ => &[],
    }
}

/// Rows that exist are found again by their primary key, so the statement must not change that.
fn carried_columns<'a>(subject: &Subject<'a>) -> Result<Vec<&'a TableColumn>> {
    let (target, set) = (subject.table, assignments(subject));
    let refusal = |problem: &str, hint: &str| {
        let cause = "calls a volatile function or reads a table that is not a reference table";
        Err(Error::refused(format!("a write to reference table \"{}\" {cause}, and {problem}", target.name), hint))
    };
    let is_in_key = |name: &String| target.column_position(name).is_some_and(|at| target.primary_key.contains(&at));
    let is_proposed = |Assignment { columns, value }: &Assignment| match (&value.kind, &columns[..]) {
        (ExprKind::Column(path, _), [name]) => path[..] == ["excluded", name],
        _ => false,
    };
    let is_assigned = |column: &TableColumn| set.iter().any(|assignment| assignment.columns.contains(&column.name));
    let stored = target.columns.iter().filter(|column| column.generated != Generated::Expression);
    match subject.change.action {
        Action::Merge { .. } => refusal("is a MERGE", "Write it as INSERT .. ON CONFLICT, UPDATE or DELETE."),
        Action::Insert { upsert: None, .. } => Ok(stored.collect()),
        _ if target.primary_key.is_empty() => {
            refusal("the table has no primary key", "Add one, or compute the values first and write them as constants.")
        }
        _ if set.iter().any(|assignment| assignment.columns.iter().any(is_in_key) && !is_proposed(assignment)) => {
            refusal("assigns its primary key", "Compute the values first, and write them as constants.")
        }
        Action::Insert { .. } => Ok(stored.collect()),
        _ => Ok(target
            .columns
            .iter()
            .filter(|column| {
                is_in_key(&column.name) || (is_assigned(column) && column.generated != Generated::Expression)
            })
            .collect()),
    }
}

/// The statement that makes a copy store the carried rows, which `rows` selects.
fn by_value(subject: &Subject, columns: &[&TableColumn], rows: &str) -> String {
    let (target, set) = (subject.table, assignments(subject));
    let table = subject.parsed.text(subject.change.target.name_span);
    let rows = format!("({rows}) AS carried");
    let is_in_key = |column: &TableColumn| {
        target.primary_key.iter().any(|&at| target.columns.get(at).is_some_and(|key| key.name == column.name))
    };
    let is_assigned = |column: &TableColumn| set.iter().any(|assignment| assignment.columns.contains(&column.name));
    let each = |wanted: &dyn Fn(&TableColumn) -> bool, form: &dyn Fn(String, usize) -> String| -> Vec<String> {
        columns
            .iter()
            .zip(1..)
            .filter(|(column, _)| wanted(column))
            .map(|(column, at)| form(quote::name(&column.name), at))
            .collect()
    };
    let same_row = each(&is_in_key, &|name, at| format!("stored.{name} = carried.c{at}")).join(" AND ");
    let change = match &subject.change.action {
        Action::Insert { upsert, .. } => {
            let names = list(each(&|_| true, &|name, _| name));
            let update = upsert.as_ref().map(|_| {
                let set = list(each(&is_assigned, &|name, _| format!("{name} = excluded.{name}")));
                format!(" ON CONFLICT ({}) DO UPDATE SET {set}", list(each(&is_in_key, &|name, _| name)))
            });
            let update = update.unwrap_or_default();
            format!("INSERT INTO {table} AS stored ({names}) OVERRIDING SYSTEM VALUE SELECT * FROM {rows}{update}")
        }
        Action::Update { .. } => {
            let set = list(each(&is_assigned, &|name, at| format!("{name} = carried.c{at}")));
            format!("UPDATE {table} AS stored SET {set} FROM {rows} WHERE {same_row}")
        }
        _ => format!("DELETE FROM {table} AS stored USING {rows} WHERE {same_row}"),
    };
    format!("{change} RETURNING {}", hash_sql("stored"))
}

impl Reference {
    pub(super) fn weight(&self) -> usize {
        size_of::<Self>() + self.home.weight() + self.follower.len() + self.fallback.as_ref().map_or(0, Replay::weight)
    }

    pub(super) fn outline(&self, scene: &Scene) -> Outline {
        self.home
            .outline(&format!("Write every copy of {}", self.copies.table), scene)
            .detail("Other copies", &self.follower)
    }
}
