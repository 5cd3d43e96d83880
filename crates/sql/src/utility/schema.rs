//! Tells utility statements apart, and finds the objects that each acts on.

use foldhash::HashSet;
use squawk_parser::SyntaxKind::{self, *};

use super::syntax::Node;
use super::{Copy, CreateAs, CreateIndex, Created, Select, SelectInto, TableAction, Utility, copy, query, table};
use crate::parse::{Name, Span};

const RELATIONS: &[SyntaxKind] = &[TABLE_NAME_REF, RELATION_NAME_REF, VIEW_REF, SEQUENCE_REF, INDEX_REF];

#[derive(Debug)]
pub enum Kind {
    Copy(Copy),
    Select(Select),
    SelectInto(SelectInto),
    Do {
        language: Option<String>,
        /// The position of the string.
        code: usize,
    },
    Call(Name),
    Lock,
    Truncate {
        restarts_identity: bool,
    },
    Refresh,
    /// `ANALYZE` without tables or a list of options.
    AnalyzeAll,
    /// Any other `ANALYZE`, or `VACUUM`, `CLUSTER`, `REINDEX` or `CHECKPOINT`.
    Maintain,
    CreateAs(CreateAs),
    CreateView,
    CreateIndex(CreateIndex),
    DropIndexConcurrently {
        /// Empty, before the index's name, if the statement does not say `IF EXISTS`.
        if_exists: Span,
    },
    CreateEventTrigger {
        call: Span,
    },
    AlterTable(Vec<TableAction>),
    AlterSequence {
        moves_limits: bool,
    },
    /// `CREATE TYPE` or `ALTER TYPE`.
    DefineType,
    /// `SET` or `RESET` for a role or a database.
    SetDefault,
    /// It renames a database, or moves it to another tablespace.
    MoveDatabase,
    Server(ServerCommand),
    /// Any other schema change.
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServerCommand {
    CreateDatabase,
    DropDatabase,
    AlterSystem,
    CreateTablespace,
    DropTablespace,
    CreateSubscription,
    AlterSubscription,
    DropSubscription,
    Load,
}

/// Where the things that a statement acts on belong.
#[derive(Debug, PartialEq, Eq)]
pub enum Level {
    InDatabase,
    LargeObject,
    /// Databases, with the position of each name.
    Databases(Vec<usize>),
    /// What all databases of a server share, such as roles.
    Server,
}

pub(super) fn read(root: Node) -> Option<Utility> {
    let (kind, created) = match query::select_into(root) {
        Some((into, created)) => (Kind::SelectInto(into), Some(created)),
        None => (kind(root)?, created(root)),
    };
    let relations = relations(root)?;
    let objects = if relations.is_empty() { objects(root) } else { Vec::new() };
    Some(Utility { kind, level: level(root), created, relations, objects, unproved_names: Vec::new() })
}

fn kind(root: Node) -> Option<Kind> {
    Some(match root.kind() {
        COPY => Kind::Copy(copy::read(root)?),
        SELECT => Kind::Select(query::select(root)),
        COMPOUND_SELECT | PAREN_SELECT | TABLE | VALUES | INSERT | UPDATE | DELETE | MERGE => {
            Kind::Select(Select::default())
        }
        DO => Kind::Do {
            language: root.child(DO_LANGUAGE).and_then(|language| language.after(LANGUAGE_KW)?.word()),
            code: root.child(LITERAL)?.span().start,
        },
        CALL => Kind::Call(root.child(PROCEDURE_NAME_REF)?.name()?),
        LOCK => Kind::Lock,
        TRUNCATE => Kind::Truncate { restarts_identity: root.has(RESTART_IDENTITY) },
        REFRESH => Kind::Refresh,
        ANALYZE if !root.has(TABLE_AND_COLUMNS_LIST) && !root.has(OPTION_ITEM_LIST) => Kind::AnalyzeAll,
        ANALYZE | VACUUM | CLUSTER | REINDEX | CHECKPOINT => Kind::Maintain,
        CREATE_TABLE_AS | CREATE_MATERIALIZED_VIEW => Kind::CreateAs(query::create_as(root)?),
        CREATE_VIEW => Kind::CreateView,
        CREATE_INDEX => Kind::CreateIndex(table::create_index(root)?),
        DROP_INDEX if root.has(CONCURRENTLY_KW) => Kind::DropIndexConcurrently {
            if_exists: Span::new(root.child(CONCURRENTLY_KW)?.span().end, root.child(INDEX_REF)?.span().start),
        },
        CREATE_EVENT_TRIGGER => Kind::CreateEventTrigger { call: root.child(CALL_EXPR)?.span() },
        CREATE_DATABASE => Kind::Server(ServerCommand::CreateDatabase),
        DROP_DATABASE => Kind::Server(ServerCommand::DropDatabase),
        ALTER_SYSTEM => Kind::Server(ServerCommand::AlterSystem),
        CREATE_TABLESPACE => Kind::Server(ServerCommand::CreateTablespace),
        DROP_TABLESPACE => Kind::Server(ServerCommand::DropTablespace),
        CREATE_SUBSCRIPTION => Kind::Server(ServerCommand::CreateSubscription),
        ALTER_SUBSCRIPTION => Kind::Server(ServerCommand::AlterSubscription),
        DROP_SUBSCRIPTION => Kind::Server(ServerCommand::DropSubscription),
        LOAD => Kind::Server(ServerCommand::Load),
        // A new owner alone changes nothing that the arms below look for.
        _ if root.has(OWNER_TO) && !root.has(COMMA) => Kind::Other,
        ALTER_TABLE => Kind::AlterTable(table::actions(root)?),
        ALTER_SEQUENCE => Kind::AlterSequence { moves_limits: table::moves_sequence_limits(root) },
        CREATE_TYPE | ALTER_TYPE => Kind::DefineType,
        ALTER_DATABASE if root.has(DATABASE_RENAME_TO) || root.has(SET_TABLESPACE) => Kind::MoveDatabase,
        ALTER_ROLE | ALTER_USER | ALTER_DATABASE if root.has(SET_CONFIG_PARAM) || root.has(RESET_CONFIG_PARAM) => {
            Kind::SetDefault
        }
        _ => Kind::Other,
    })
}

fn level(root: Node) -> Level {
    let object = match root.kind() {
        GRANT | REVOKE => root.child(ON_PRIVILEGE_OBJECTS_CLAUSE).and_then(|clause| clause.after(ON_KW)),
        COMMENT_ON | SECURITY_LABEL => root.after(ON_KW),
        _ => Some(root),
    };
    let databases: Vec<usize> = root.find(&[DATABASE_REF]).map(|name| name.span().start).collect();
    match object.map(Node::kind) {
        Some(ALTER_LARGE_OBJECT | OBJECT_LARGE_OBJECT | PRIVILEGE_LARGE_OBJECT) => Level::LargeObject,
        Some(ALTER_DATABASE | ALTER_ROLE | ALTER_USER | REINDEX | OBJECT_DATABASE | PRIVILEGE_DATABASE)
            if !databases.is_empty() =>
        {
            Level::Databases(databases)
        }
        // A grant that names no object grants roles.
        None
        | Some(CREATE_ROLE | ALTER_ROLE | DROP_ROLE | OBJECT_ROLE)
        | Some(CREATE_USER | ALTER_USER | DROP_USER | CREATE_GROUP | ALTER_GROUP | DROP_GROUP)
        | Some(ALTER_TABLESPACE | OBJECT_TABLESPACE | PRIVILEGE_TABLESPACE | PRIVILEGE_PARAMETER) => Level::Server,
        _ => Level::InDatabase,
    }
}

/// An index is left out, since it goes to the schema of its table.
fn created(root: Node) -> Option<Created> {
    let is_create = root.has(CREATE_KW) && root.kind() != CREATE_INDEX;
    let name = root.children().find_map(|child| child.child(PATH)).filter(|_| is_create)?;
    Some(Created { name: name.name()?, is_temporary: root.has(TEMP) })
}

fn relations(root: Node) -> Option<Vec<Name>> {
    let named = root.find(RELATIONS).map(Node::name);
    match root.kind() {
        CREATE_VIEW => {
            let ctes = root.descendants().filter(|node| node.kind() == CTE_NAME);
            let ctes: HashSet<String> = ctes.filter_map(Node::identifier).collect();
            named
                .filter(|name| name.as_ref().is_none_or(|to| to.schema.is_some() || !ctes.contains(&to.name)))
                .collect()
        }
        COMMENT_ON | SECURITY_LABEL if root.has(OBJECT_COLUMN) => {
            let column = root.find(&[PATH_REF]).next()?;
            column.child(PATH_REF).into_iter().map(Node::name).collect()
        }
        CLUSTER => root.find(&[TABLE_NAME_REF]).map(Node::name).collect(),
        CREATE_INDEX | CREATE_TRIGGER | CREATE_POLICY | CREATE_RULE | CREATE_STATISTICS | ALTER_TABLE | ALTER_VIEW
        | ALTER_SEQUENCE | ALTER_INDEX | ALTER_TRIGGER | ALTER_POLICY | ALTER_RULE => named.take(1).collect(),
        TRUNCATE | LOCK | VACUUM | ANALYZE | REINDEX | GRANT | REVOKE | COMMENT_ON | SECURITY_LABEL => named.collect(),
        _ if root.has(DROP_KW) => named.collect(),
        _ => Some(Vec::new()),
    }
}

/// The types of a routine's parameters only help to name it.
fn objects(root: Node) -> Vec<Name> {
    let paths = root.find(&[PATH_REF, PARAM_LIST]).filter(|node| node.kind() == PATH_REF).filter_map(Node::name);
    match root.children().next().map(Node::kind) {
        Some(ALTER_KW | COMMENT_KW) => paths.take(1).collect(),
        Some(DROP_KW | GRANT_KW | REVOKE_KW) if root.kind() != DROP_CAST => paths.collect(),
        _ => Vec::new(),
    }
}
