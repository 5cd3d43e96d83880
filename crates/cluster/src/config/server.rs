//! The `[server]` section. Every setting has a default.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    Text,
    Json,
}

/// What is asked of clients that log in with a password, once `tls_client_ca` is set.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ClientCert {
    /// A certificate whose common name is the user's name.
    VerifyFull,
    /// Any certificate that the authority has signed.
    VerifyCa,
    Optional,
}

impl ClientCert {
    pub fn name(self) -> &'static str {
        ["verify-full", "verify-ca", "optional"][self as usize]
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "one [server] section, in single brackets")]
pub struct ServerConfig {
    #[serde(deserialize_with = "address")]
    pub listen: SocketAddr,
    #[serde(deserialize_with = "count::<_, 1024>")]
    pub threads: usize,
    pub io_uring: bool,
    pub tls_cert: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
    pub tls_required: bool,
    pub tls_client_ca: Option<PathBuf>,
    pub tls_client_crl: Option<PathBuf>,
    pub tls_client_cert: Option<ClientCert>,
    #[serde(deserialize_with = "some_address")]
    pub metrics_listen: Option<SocketAddr>,
    pub log_format: LogFormat,
    #[serde(deserialize_with = "level")]
    pub log_level: tracing::Level,
    /// Statements that take longer are logged. Zero turns that off.
    #[serde(rename = "slow_statement_ms", deserialize_with = "millis::<_, 0>")]
    pub slow_statement: Duration,
    #[serde(deserialize_with = "count::<_, 10_000_000>")]
    pub max_clients: usize,
    #[serde(deserialize_with = "count::<_, 10_000_000>")]
    pub max_logins: usize,
    #[serde(rename = "login_timeout_ms", deserialize_with = "millis::<_, 1>")]
    pub login_timeout: Duration,
    #[serde(deserialize_with = "count::<_, { 1 << 30 }>")]
    pub max_message_bytes: usize,
    #[serde(deserialize_with = "count::<_, 10_000_000>")]
    pub max_prepared_statements: usize,
    /// Zero means no limit.
    #[serde(rename = "idle_in_transaction_timeout_ms", deserialize_with = "millis::<_, 0>")]
    pub idle_in_transaction_timeout: Duration,
    #[serde(rename = "pool_timeout_ms", deserialize_with = "millis::<_, 1>")]
    pub pool_timeout: Duration,
    /// Applies to each of a shard's hosts separately.
    #[serde(rename = "connect_timeout_ms", deserialize_with = "millis::<_, 1>")]
    pub connect_timeout: Duration,
    /// How long a shard may leave the router's probes unanswered before its statements are failed.
    #[serde(rename = "shard_timeout_ms", deserialize_with = "millis::<_, 1>")]
    pub shard_timeout: Duration,
    #[serde(rename = "drain_timeout_ms", deserialize_with = "millis::<_, 0>")]
    pub drain_timeout: Duration,
    #[serde(deserialize_with = "count::<_, { 1 << 40 }>")]
    pub plan_cache_bytes: usize,
    #[serde(deserialize_with = "count::<_, { 1 << 30 }>")]
    pub gather_bytes_per_statement: usize,
    #[serde(deserialize_with = "count::<_, { 1 << 40 }>")]
    pub gather_bytes_per_router: usize,
    #[serde(deserialize_with = "count::<_, { 1 << 50 }>")]
    pub temp_file_bytes: usize,
}

impl Default for ServerConfig {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 6432).into(),
            threads: std::thread::available_parallelism().map_or(1, usize::from),
            io_uring: true,
            tls_cert: None,
            tls_key: None,
            tls_required: false,
            tls_client_ca: None,
            tls_client_crl: None,
            tls_client_cert: None,
            metrics_listen: None,
            log_format: LogFormat::Text,
            log_level: tracing::Level::INFO,
            slow_statement: Duration::ZERO,
            max_clients: 15_000,
            max_logins: 1024,
            login_timeout: Duration::from_secs(10),
            max_message_bytes: 128 << 20,
            max_prepared_statements: 10_000,
            idle_in_transaction_timeout: Duration::from_secs(600),
            pool_timeout: Duration::from_secs(30),
            connect_timeout: Duration::from_secs(5),
            shard_timeout: Duration::from_secs(15),
            drain_timeout: Duration::from_secs(30),
            plan_cache_bytes: 64 << 20,
            gather_bytes_per_statement: 64 << 20,
            gather_bytes_per_router: 256 << 20,
            temp_file_bytes: 16 << 30,
        }
    }
}

impl ServerConfig {
    pub(super) fn validate(mut self, folder: &Path) -> Result<Self, &'static str> {
        if self.tls_cert.is_some() != self.tls_key.is_some() {
            return Err("[server] has only one of `tls_cert` and `tls_key`; give both or neither");
        }
        if self.tls_required && self.tls_cert.is_none() {
            return Err("[server] has `tls_required` but no certificate; add `tls_cert` and `tls_key`");
        }
        if self.tls_client_ca.is_some() {
            if self.tls_cert.is_none() {
                return Err("[server] has `tls_client_ca` but no certificate; add `tls_cert` and `tls_key`");
            }
            self.tls_client_cert.get_or_insert(ClientCert::VerifyFull);
        } else if self.tls_client_cert.is_some() || self.tls_client_crl.is_some() {
            return Err("[server] has `tls_client_cert` or `tls_client_crl` but no authority; add `tls_client_ca`");
        }
        if self.metrics_listen == Some(self.listen) && self.listen.port() != 0 {
            return Err("[server] has the same address for `listen` and `metrics_listen`; give each its own port");
        }
        let paths = [&mut self.tls_cert, &mut self.tls_key, &mut self.tls_client_ca, &mut self.tls_client_crl];
        for path in paths.into_iter().flatten() {
            *path = folder.join(&path);
        }
        Ok(self)
    }
}

fn number<'de, D: Deserializer<'de>>(deserializer: D, least: u64, most: u64) -> Result<u64, D::Error> {
    let number = u64::deserialize(deserializer).ok().filter(|number| (least..=most).contains(number));
    number.ok_or_else(|| D::Error::custom(format!("expected a whole number from {least} to {most}, without quotes")))
}

pub(super) fn count<'de, D: Deserializer<'de>, const MOST: u64>(deserializer: D) -> Result<usize, D::Error> {
    number(deserializer, 1, MOST).map(|count| usize::try_from(count).unwrap_or(usize::MAX))
}

fn millis<'de, D: Deserializer<'de>, const LEAST: u64>(deserializer: D) -> Result<Duration, D::Error> {
    number(deserializer, LEAST, i32::MAX as u64).map(Duration::from_millis)
}

fn address<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SocketAddr, D::Error> {
    let addresses = String::deserialize(deserializer).ok().and_then(|text| text.to_socket_addrs().ok());
    (addresses.and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6)))
        .ok_or_else(|| D::Error::custom("expected an address with a port, such as \"127.0.0.1:6432\""))
}

fn some_address<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<SocketAddr>, D::Error> {
    address(deserializer).map(Some)
}

fn level<'de, D: Deserializer<'de>>(deserializer: D) -> Result<tracing::Level, D::Error> {
    (String::deserialize(deserializer)?.parse())
        .map_err(|_| D::Error::custom("expected one of `error`, `warn`, `info`, `debug`, `trace`"))
}
