//! Shard URLs in libpq's form. Neither a printed URL nor an error about one holds the password.

use std::fmt;
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::{Login, Password};

const DEFAULT_PORT: u16 = 5432;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const ESCAPED_IN_QUERY: &AsciiSet = &ESCAPED.remove(b'/');
const ESCAPE_ADVICE: &str = "write @ : / ? # % in a user name or password as %40 %3A %2F %3F %23 %25";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

const SSL_MODES: [(&str, SslMode); 6] = [
    ("disable", SslMode::Disable),
    ("allow", SslMode::Allow),
    ("prefer", SslMode::Prefer),
    ("require", SslMode::Require),
    ("verify-ca", SslMode::VerifyCa),
    ("verify-full", SslMode::VerifyFull),
];

/// Whether a SCRAM login is tied to the certificate that the server showed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ChannelBinding {
    Disable,
    #[default]
    Prefer,
    Require,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Host {
    /// A name, an address, or the folder of a Unix socket.
    pub name: String,
    pub port: u16,
}

impl Host {
    pub fn socket_path(&self) -> Option<PathBuf> {
        self.name.starts_with('/').then(|| Path::new(&self.name).join(format!(".s.PGSQL.{}", self.port)))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name.parse::<std::net::Ipv6Addr>() {
            Ok(_) => write!(f, "[{}]:{}", self.name, self.port),
            Err(_) => write!(f, "{}:{}", utf8_percent_encode(&self.name, ESCAPED), self.port),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShardUrl {
    /// Never empty. The one that is writable is used.
    pub hosts: Vec<Host>,
    pub login: Login,
    pub database: String,
    pub ssl_mode: SslMode,
    pub channel_binding: ChannelBinding,
    /// `None` stands for the system's certificates.
    pub ssl_root_cert: Option<PathBuf>,
    pub ssl_cert: Option<PathBuf>,
    pub ssl_key: Option<PathBuf>,
    pub options: Option<String>,
}

/// A URL's parts, before any default is filled in.
#[derive(Default)]
struct Parts {
    hosts: Vec<String>,
    ports: Vec<String>,
    user: String,
    password: String,
    database: String,
    ssl_mode: Option<SslMode>,
    channel_binding: ChannelBinding,
    ssl_root_cert: Option<String>,
    ssl_cert: Option<String>,
    ssl_key: Option<String>,
    options: Option<String>,
}

impl ShardUrl {
    /// Relative paths of certificates start from `folder`.
    pub fn parse(text: &str, folder: &Path) -> Result<Self, String> {
        let parts = Parts::split(text.trim())?;
        if parts.user.is_empty() {
            return Err("this shard URL names no user; write postgres://USER@HOST/DATABASE".into());
        }
        if parts.ssl_cert.is_some() != parts.ssl_key.is_some() {
            return Err("this shard URL has only one of sslcert and sslkey; give both or neither".into());
        }
        let system_roots = parts.ssl_root_cert.as_deref() == Some("system");
        let ssl_mode = parts.ssl_mode.unwrap_or(if system_roots { SslMode::VerifyFull } else { SslMode::Prefer });
        if system_roots && ssl_mode != SslMode::VerifyFull {
            return Err("sslrootcert=system proves nothing without the host's name; use sslmode=verify-full".into());
        }
        if parts.channel_binding == ChannelBinding::Require && ssl_mode < SslMode::Prefer {
            return Err("channel_binding=require needs TLS; use sslmode=require or stricter".into());
        }
        let path = |name: String| std::path::absolute(folder.join(&name)).unwrap_or_else(|_| name.into());
        Ok(Self {
            hosts: parts.hosts()?,
            database: if parts.database.is_empty() { parts.user.clone() } else { parts.database },
            login: Login {
                role: parts.user,
                password: (!parts.password.is_empty()).then(|| Password::text(parts.password)),
            },
            ssl_mode,
            channel_binding: parts.channel_binding,
            ssl_root_cert: parts.ssl_root_cert.filter(|_| !system_roots).map(path),
            ssl_cert: parts.ssl_cert.map(path),
            ssl_key: parts.ssl_key.map(path),
            options: parts.options,
        })
    }

    pub fn same_database(&self, other: &Self) -> bool {
        self.database == other.database && self.hosts.iter().any(|host| other.hosts.contains(host))
    }

    /// The whole URL without the password, in a form that `parse` and libpq read.
    pub fn without_password(&self) -> String {
        let path = |path: &Option<PathBuf>| path.as_ref().map(|path| path.display().to_string());
        let mode = SSL_MODES.iter().find(|(_, mode)| *mode == self.ssl_mode && *mode != SslMode::Prefer);
        let binding = match self.channel_binding {
            ChannelBinding::Disable => Some("disable"),
            ChannelBinding::Prefer => None,
            ChannelBinding::Require => Some("require"),
        };
        let parameters = [
            ("sslmode", mode.map(|(name, _)| name.to_string())),
            ("channel_binding", binding.map(String::from)),
            ("sslrootcert", path(&self.ssl_root_cert)),
            ("sslcert", path(&self.ssl_cert)),
            ("sslkey", path(&self.ssl_key)),
            ("options", self.options.clone()),
        ];
        let mut url = format!("postgres://{}@{self}", utf8_percent_encode(&self.login.role, ESCAPED));
        let given = parameters.iter().filter_map(|(key, value)| Some((key, value.as_ref()?)));
        for (position, (key, value)) in given.enumerate() {
            let separator = if position == 0 { '?' } else { '&' };
            url += &format!("{separator}{key}={}", utf8_percent_encode(value, ESCAPED_IN_QUERY));
        }
        url
    }
}

/// Hosts and database, as in `db0:5432,db1:5432/app`.
impl fmt::Display for ShardUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hosts: Vec<_> = self.hosts.iter().map(Host::to_string).collect();
        write!(f, "{}/{}", hosts.join(","), utf8_percent_encode(&self.database, ESCAPED))
    }
}

fn decode(text: &str) -> Result<String, String> {
    let escapes_are_whole =
        text.split('%').skip(1).all(|after| after.get(..2).is_some_and(|digits| hex::decode(digits).is_ok()));
    match percent_decode_str(text).decode_utf8() {
        Ok(decoded) if escapes_are_whole && !decoded.contains('\0') => Ok(decoded.into()),
        _ => Err(format!("this shard URL has a bad % escape; {ESCAPE_ADVICE}")),
    }
}

impl Parts {
    fn split(text: &str) -> Result<Self, String> {
        let Some(rest) = text.strip_prefix("postgres://").or_else(|| text.strip_prefix("postgresql://")) else {
            return Err("a shard is given as a URL; write postgres://USER@HOST:PORT/DATABASE".into());
        };
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, database) = rest.split_once('/').unwrap_or((rest, ""));
        if database.contains('@') {
            return Err(format!("this shard URL has an @ after a /; {ESCAPE_ADVICE}"));
        }
        let (login, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let mut parts =
            Self { user: decode(user)?, password: decode(password)?, database: decode(database)?, ..Self::default() };
        for host in hosts.split(',') {
            let (name, port) = match host.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
                Some((address, port)) => (address, port.strip_prefix(':').unwrap_or(port)),
                None => host.split_once(':').unwrap_or((host, "")),
            };
            parts.hosts.push(decode(name)?);
            parts.ports.push(port.into());
        }
        // A password cut short by a `?` shows up as a bad port; say so before quoting any of the query.
        parts.ports.iter().try_for_each(|text| port(text).map(drop))?;
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (key, value) = pair.split_once('=').unwrap_or(("", pair));
            parts.set(key, decode(value)?)?;
        }
        Ok(parts)
    }

    fn set(&mut self, key: &str, value: String) -> Result<(), String> {
        match (key, value.as_str()) {
            ("host", _) => self.hosts = value.split(',').map(Into::into).collect(),
            ("port", _) => self.ports = value.split(',').map(Into::into).collect(),
            ("user", _) => self.user = value,
            ("password", _) => self.password = value,
            ("dbname", _) => self.database = value,
            ("sslrootcert", _) => self.ssl_root_cert = Some(value),
            ("sslcert", _) => self.ssl_cert = Some(value),
            ("sslkey", _) => self.ssl_key = Some(value),
            ("options", _) => self.options = Some(value),
            ("sslmode", _) => {
                let (_, mode) = SSL_MODES.iter().find(|(name, _)| *name == value).ok_or_else(|| {
                    format!("unknown sslmode; use one of {}", SSL_MODES.map(|(name, _)| name).join(", "))
                })?;
                self.ssl_mode = Some(*mode);
            }
            ("channel_binding", "disable") => self.channel_binding = ChannelBinding::Disable,
            ("channel_binding", "prefer") => self.channel_binding = ChannelBinding::Prefer,
            ("channel_binding", "require") => self.channel_binding = ChannelBinding::Require,
            // These ask for what the router does anyway; each client brings its own application name.
            ("target_session_attrs", "any" | "read-write" | "primary")
            | ("gssencmode", "disable" | "prefer")
            | ("application_name", _) => {}
            ("connect_timeout", _) => return Err("set `connect_timeout_ms` in [server], not in a shard URL".into()),
            ("target_session_attrs" | "channel_binding" | "gssencmode", _) => {
                return Err(format!("this value of {key} is not supported in a shard URL; remove it"));
            }
            _ => {
                let known = "host, port, user, password, dbname, options, sslmode, sslrootcert, sslcert, sslkey, \
                             channel_binding";
                return Err(format!("this shard URL has an unknown parameter; use only {known}"));
            }
        }
        Ok(())
    }

    fn hosts(&self) -> Result<Vec<Host>, String> {
        if self.ports.len() != 1 && self.ports.len() != self.hosts.len() {
            return Err("this shard URL must have one port, or one for each host".into());
        }
        let host = |(name, text): (&String, &String)| match name.trim() {
            "" => {
                Err("this shard URL names no host; give a name, or a socket's folder as ?host=/run/postgresql".into())
            }
            name => Ok(Host { name: name.into(), port: port(text)? }),
        };
        self.hosts.iter().zip(self.ports.iter().cycle()).map(host).collect()
    }
}

fn port(text: &str) -> Result<u16, String> {
    let port = if text.is_empty() { Some(DEFAULT_PORT) } else { text.parse().ok().filter(|&port| port != 0) };
    port.ok_or_else(|| format!("this shard URL has a port that is not a number from 1 to 65535; {ESCAPE_ADVICE}"))
}
