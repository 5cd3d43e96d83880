//! The admin console: a database that exists only in the router, speaks both protocols, and lets in only admins.

mod command;
mod connections;
mod lists;
mod settings;
mod table;
mod traffic;

use std::future::poll_fn;
use std::sync::Arc;

use bytes::{BufMut, Bytes};
use foldhash::HashMap;

use self::command::ConsoleCommand;
use self::table::ResultTable;
use crate::router::Router;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_base::wire::backend::{self, Status};
use shardwire_base::wire::frontend::{Formats, Message, Subject};
use shardwire_cluster::config::Config;
use shardwire_session::client_handle::{Activity, ClientHandle, ClientIdentity, Registration};
use shardwire_session::login::AuthenticatedClient;
use shardwire_session::reservation::MemoryReservation;
use shardwire_session::socket::Socket;
use shardwire_session::startup::reject;
use shardwire_sql::lexer::{Lexed, OwnedStatement};
use shardwire_txn::cancel::CancelHandle;

const PGBOUNCER: &str = "pgbouncer";
const NAMES: [&str; 2] = ["shardwire", PGBOUNCER];
/// Admins get in even when `max_clients` is reached, which is when they are needed.
const RESERVED_CLIENTS: usize = 16;
const LONGEST_MESSAGE: usize = 64 << 10;
const MOST_NAMED: usize = 256;

/// The `ParameterStatus` values that drivers need in order to connect.
const PARAMETERS: [(&str, &str); 7] = [
    ("server_version", concat!("15.0 (shardwire ", env!("CARGO_PKG_VERSION"), ")")),
    ("server_encoding", "UTF8"),
    ("client_encoding", "UTF8"),
    ("DateStyle", "ISO, MDY"),
    ("TimeZone", "UTC"),
    ("integer_datetimes", "on"),
    ("standard_conforming_strings", "on"),
];

/// Whether this database name means the console. A configured database of the same name wins.
pub fn is_named(database: &str, config: &Config) -> bool {
    NAMES.contains(&database) && config.database(database).is_none()
}

pub async fn serve(mut arrival: Box<AuthenticatedClient>, router: &Arc<Router>) {
    let registration = match admit(&arrival, router) {
        Ok(registration) => registration,
        Err(error) => return reject(&mut arrival, error).await,
    };
    let admin = &registration.client_handle;
    let socket = Socket::new(
        arrival.stream,
        &arrival.unread,
        MemoryReservation::new(Arc::default(), LONGEST_MESSAGE),
        Arc::clone(admin),
    );
    let mut console = Console { router, admin, socket, statements: HashMap::default(), portals: HashMap::default() };
    if let Err(error) = console.run().await {
        backend::error(console.socket.out(), &error);
    }
    console.socket.close().await;
}

fn admit<'a>(arrival: &AuthenticatedClient, router: &'a Router) -> Result<Registration<'a>> {
    check_admin(&arrival.user, router)?;
    let application = arrival.parameters.iter().find(|(name, _)| name == "application_name");
    let identity = ClientIdentity::of(arrival, &arrival.database, application.map(|(_, value)| value));
    router.clients.register(identity, CancelHandle::default(), router.config().server.max_clients + RESERVED_CLIENTS)
}

fn check_admin(user: &str, router: &Router) -> Result<()> {
    if router.config().user(user).is_some_and(|user| user.admin) {
        return Ok(());
    }
    let error =
        Error::new(sqlstate::INSUFFICIENT_PRIVILEGE, "permission denied for the admin console").with_severity("FATAL");
    Err(error.with_hint("Only users with admin = true may use it."))
}

struct Console<'a> {
    router: &'a Arc<Router>,
    admin: &'a ClientHandle,
    socket: Socket,
    /// `None` is the empty statement.
    statements: HashMap<Vec<u8>, Option<ConsoleCommand>>,
    portals: HashMap<Vec<u8>, ConsolePortal>,
}

struct ConsolePortal {
    command: Option<ConsoleCommand>,
    table: Option<ResultTable>,
    formats: Formats,
}

impl Console<'_> {
    async fn run(&mut self) -> Result<()> {
        let out = self.socket.out();
        PARAMETERS.iter().for_each(|(name, value)| backend::parameter_status(out, name, value));
        backend::key_data(out, self.admin.pid, &self.admin.secret);
        backend::ready(out, Status::Idle);
        let mut skipping = false;
        loop {
            let frame = self.next_frame().await?;
            let tag = frame[0];
            if tag == b'X' {
                return Ok(());
            }
            if skipping && tag != b'S' {
                continue;
            }
            // A reload may have revoked the user's admin right.
            check_admin(&self.admin.identity.user, self.router)?;
            match self.handle(&frame).await {
                Err(error) if error.is_fatal() => return Err(error),
                Err(error) => {
                    backend::error(self.socket.out(), &error);
                    skipping = true;
                }
                Ok(()) => {}
            }
            if matches!(tag, b'Q' | b'S' | b'F') {
                skipping = false;
                self.portals.clear();
                backend::ready(self.socket.out(), Status::Idle);
            }
            self.socket.flush_if_full().await?;
        }
    }

    async fn next_frame(&mut self) -> Result<Bytes> {
        loop {
            if let Some(frame) = self.socket.buffered_frame()? {
                self.admin.set_activity(Activity::Active);
                return Ok(frame);
            }
            self.socket.flush().await?;
            self.socket.shrink_buffers();
            self.admin.set_activity(Activity::Idle);
            poll_fn(|cx| self.socket.poll_read(cx)).await?;
        }
    }

    async fn handle(&mut self, frame: &Bytes) -> Result<()> {
        let reply = match Message::decode(frame)? {
            Message::Query(text) => return self.query(text).await,
            Message::Parse { name, sql, .. } => {
                let parsed = OwnedStatement::new(sql)?;
                let statement = Some(parsed.statement()).filter(|statement| !statement.tokens.is_empty());
                keep(&mut self.statements, name, statement.as_ref().map(ConsoleCommand::parse).transpose()?)?;
                backend::PARSE_COMPLETE
            }
            Message::Bind(bind) => {
                let portal = self.open(self.statement(bind.statement)?, bind.result_formats);
                keep(&mut self.portals, bind.portal, portal)?;
                backend::BIND_COMPLETE
            }
            Message::Describe(Subject::Statement, name) => {
                let portal = self.open(self.statement(name)?, Formats::new());
                backend::parameter_description(self.socket.out(), &[]);
                self.describe(&portal)
            }
            Message::Describe(Subject::Portal, name) => {
                let portal = self.take_portal(name)?;
                let reply = self.describe(&portal);
                keep(&mut self.portals, name, portal).map(|()| reply)?
            }
            Message::Execute { portal: name, max_rows } => {
                let mut portal = self.take_portal(name)?;
                self.execute(&mut portal, max_rows).await?;
                return keep(&mut self.portals, name, portal);
            }
            Message::Close(subject, name) => {
                match subject {
                    Subject::Statement => _ = self.statements.remove(name),
                    Subject::Portal => _ = self.portals.remove(name),
                }
                backend::CLOSE_COMPLETE
            }
            Message::Sync | Message::Flush | Message::StrayCopy => return Ok(()),
            Message::FunctionCall => return Err(Error::protocol("the admin console has no functions")),
        };
        self.socket.out().put_slice(reply);
        Ok(())
    }

    async fn query(&mut self, text: &str) -> Result<()> {
        let commands: Result<Vec<_>> =
            Lexed::new(text)?.statements().map(|each| ConsoleCommand::parse(&each)).collect();
        let commands = commands?;
        if commands.is_empty() {
            self.socket.out().put_slice(backend::EMPTY_QUERY);
        }
        for command in commands {
            let mut portal = self.open(Some(command), Formats::new());
            self.describe(&portal);
            self.execute(&mut portal, 0).await?;
            self.socket.flush_if_full().await?;
        }
        Ok(())
    }

    fn statement(&self, name: &[u8]) -> Result<Option<ConsoleCommand>> {
        self.statements
            .get(name)
            .cloned()
            .ok_or_else(|| missing(sqlstate::INVALID_SQL_STATEMENT_NAME, "prepared statement", name))
    }

    fn take_portal(&mut self, name: &[u8]) -> Result<ConsolePortal> {
        self.portals.remove(name).ok_or_else(|| missing(sqlstate::INVALID_CURSOR_NAME, "portal", name))
    }

    fn open(&self, command: Option<ConsoleCommand>, formats: Formats) -> ConsolePortal {
        ConsolePortal { table: command.as_ref().and_then(|it| it.table(self.router, self.admin)), command, formats }
    }

    /// Describes the rows, or returns what the extended protocol says if there are none.
    fn describe(&mut self, portal: &ConsolePortal) -> &'static [u8] {
        let Some(table) = &portal.table else { return backend::NO_DATA };
        backend::row_description(self.socket.out(), &table.columns, &portal.formats);
        b""
    }

    async fn execute(&mut self, portal: &mut ConsolePortal, max_rows: u32) -> Result<()> {
        let Some(command) = &portal.command else {
            self.socket.out().put_slice(backend::EMPTY_QUERY);
            return Ok(());
        };
        let limit = if max_rows == 0 { usize::MAX } else { max_rows as usize };
        if let Some(table) = &mut portal.table
            && table.write_rows(self.socket.out(), &portal.formats, limit) == limit
        {
            self.socket.out().put_slice(backend::PORTAL_SUSPENDED);
            return Ok(());
        }
        let (tag, warning) = self.socket.unless_gone(command.run(self.router, self.admin)).await?;
        if let Some(warning) = warning {
            backend::notice(self.socket.out(), &warning.with_severity("WARNING"));
        }
        backend::complete(self.socket.out(), tag);
        Ok(())
    }
}

fn keep<T>(named: &mut HashMap<Vec<u8>, T>, name: &[u8], value: T) -> Result<()> {
    if named.len() >= MOST_NAMED && !name.is_empty() {
        return Err(Error::new(
            sqlstate::PROGRAM_LIMIT_EXCEEDED,
            format!("the admin console keeps at most {MOST_NAMED} statements or portals"),
        ));
    }
    named.insert(name.to_vec(), value);
    Ok(())
}

fn missing(code: &str, what: &str, name: &[u8]) -> Error {
    Error::new(code, format!("{what} \"{}\" does not exist", String::from_utf8_lossy(name)))
}
