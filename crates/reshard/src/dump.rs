//! Gets the schema from `pg_dump`, the only complete account of one. The password stays off its command line.

use std::io::{self, Write};
use std::path::Path;
use std::process::Stdio;

use base64::prelude::{BASE64_STANDARD, Engine};
use tempfile::NamedTempFile;
use tokio::process::Command;

use super::ReshardPlan;
use super::preflight::version;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_cluster::config::SslMode;
use shardwire_cluster::dial::Credential;
use shardwire_cluster::shard::Shard;
use shardwire_cluster::store::mismatch;

const HINT: &str = "Install Postgres's client programs in the shards' version or later, or give --pg-dump FILE.";
const CONNECT_SECONDS: &str = "60";
/// No time limit of the database or role applies, and constants are printed as the targets' sessions read them.
const OPTIONS: &str = "-c statement_timeout=0 -c lock_timeout=0 -c idle_session_timeout=0 \
    -c idle_in_transaction_session_timeout=0 -c lc_monetary=C -c array_nulls=on -c standard_conforming_strings=on \
    -c quote_all_identifiers=off";
const PEM_LINE_BYTES: usize = 48;

pub async fn check_program(program: &Path, source: &Shard) -> Result<()> {
    let output = run(Command::new(program).arg("--version")).await?;
    let found = output.split(|c: char| !c.is_ascii_digit()).find_map(|number| number.parse().ok()).unwrap_or(0);
    let needed = version(source).await?;
    if found < needed {
        return Err(mismatch(format!("{} is version {found}, and {source} runs {needed}", program.display()), HINT));
    }
    Ok(())
}

/// A script that a server can run as one query.
pub async fn schema(program: &Path, plan: &ReshardPlan) -> Result<String> {
    let source = plan.first_source()?;
    let mut url = source.url_of_primary().await?;
    let newer = if version(source).await? >= 17 { "-c transaction_timeout=0" } else { "" };
    url.options = Some(format!("{} {OPTIONS} {newer}", url.options.unwrap_or_default()));
    let roots = (url.ssl_mode >= SslMode::VerifyCa && url.ssl_root_cert.is_none()).then(system_roots).transpose();
    let roots = roots
        .map_err(|error| Error::new(sqlstate::IO_ERROR, format!("cannot write certificates for pg_dump: {error}")))?;
    if let Some(file) = &roots {
        url.ssl_root_cert = Some(file.path().into());
    }
    let mut command = Command::new(program);
    command.args(["--schema-only", "--exclude-schema=shardwire", "--encoding=UTF8", "--no-password"]);
    command.args(["--no-publications", "--no-subscriptions", "--no-tablespaces", "--dbname", &url.without_password()]);
    command.env("PGCONNECT_TIMEOUT", CONNECT_SECONDS);
    if let Some(host) = url.hosts.first()
        && let Credential::Password(password) = url.login.credential(host, None).await?
    {
        command.env("PGPASSWORD", password.expose());
    }
    Ok(for_server(run(&mut command).await?))
}

/// Writes the system's root certificates to a file for `pg_dump`. libpq would look in the user's home folder instead,
/// and knows `sslrootcert=system` only from version 16 on.
fn system_roots() -> io::Result<NamedTempFile> {
    let mut file = NamedTempFile::new()?;
    for certificate in rustls_native_certs::load_native_certs().certs {
        writeln!(file, "-----BEGIN CERTIFICATE-----")?;
        certificate.chunks(PEM_LINE_BYTES).try_for_each(|line| writeln!(file, "{}", BASE64_STANDARD.encode(line)))?;
        writeln!(file, "-----END CERTIFICATE-----")?;
    }
    Ok(file)
}

async fn run(command: &mut Command) -> Result<String> {
    let name = command.as_std().get_program().display().to_string();
    let output = command.stdin(Stdio::null()).kill_on_drop(true).output().await;
    let output = output.map_err(|error| mismatch(format!("cannot run {name}: {error}"), HINT))?;
    if !output.status.success() {
        return Err(Error::new(
            sqlstate::SYSTEM_ERROR,
            format!("{name} failed: {}", String::from_utf8_lossy(&output.stderr).trim()),
        ));
    }
    String::from_utf8(output.stdout)
        .map_err(|_| Error::new(sqlstate::CHARACTER_NOT_IN_REPERTOIRE, format!("{name} printed invalid UTF-8")))
}

/// Drops the lines that are meant for psql, and a setting that servers before 17 do not know.
fn for_server(script: String) -> String {
    let is_preamble = |line: &&str| line.is_empty() || ["--", "\\", "SET "].iter().any(|start| line.starts_with(start));
    let mut unwanted = Vec::new();
    for line in script.lines().take_while(is_preamble) {
        if let Some(key) = line.strip_prefix("\\restrict ") {
            unwanted.extend([line.to_owned(), format!("\\unrestrict {key}")]);
        } else if line.starts_with("SET transaction_timeout") {
            unwanted.push(line.to_owned());
        }
    }
    unwanted.iter().fold(script, |script, line| script.replacen(line, "", 1))
}

#[cfg(test)]
mod tests {
    use super::for_server;

    #[test]
    fn psql_commands_go_and_lines_like_them_in_a_string_stay() {
        let script = "--\n\\restrict k3y\nSET transaction_timeout = 0;\nSELECT '\n\\restrict x\n';\n\\unrestrict k3y\n";
        assert_eq!(for_server(script.into()), "--\n\n\nSELECT '\n\\restrict x\n';\n\n");
    }
}
