//! Notices that a standby was promoted, also while the former primary still answers or hangs.
//!
//! Whatever the former primary commits after the promotion is lost. So each of a shard's other hosts is polled many
//! times a second, over a connection that stays open.

use std::convert::Infallible;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{sleep, timeout};

use crate::control::APPLICATION_NAME;
use crate::dial::{self, Opened};
use crate::shard::Shard;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;

const POLL: Duration = Duration::from_millis(50);
const RETRY_UNREACHABLE: Duration = Duration::from_millis(150);
/// Longer than the other pauses, because a server logs each login that it refuses.
const RETRY_REFUSED: Duration = Duration::from_secs(1);

/// Closes the shard's connections to the former primary after each failover.
pub(super) async fn run(shard: &Shard) -> ! {
    loop {
        // A config reload may change the list of hosts. It then cancels this token, and monitoring starts again with
        // the new list.
        let severed = shard.severed();
        shard.leave_former_primary();
        severed.run_until_cancelled(next_failover(shard)).await;
    }
}

/// Returns once the shard's primary is on another timeline than now.
pub async fn next_failover(shard: &Shard) {
    let endpoint = shard.endpoint();
    let mut hosts: FuturesUnordered<_> = (0..endpoint.url.hosts.len()).map(|host| watch(shard, host)).collect();
    tokio::select! {
        () = endpoint.leaves_timeline(endpoint.timeline()) => {}
        Some(never) = hosts.next(), if endpoint.url.hosts.len() > 1 => match never {},
    }
}

async fn watch(shard: &Shard, position: usize) -> Infallible {
    loop {
        let pause = match poll_until_primary(shard, position).await {
            Err(error) if error.code() != sqlstate::SQLCLIENT_UNABLE_TO_ESTABLISH_SQLCONNECTION => RETRY_REFUSED,
            _ => RETRY_UNREACHABLE,
        };
        sleep(pause).await;
    }
}

async fn poll_until_primary(shard: &Shard, position: usize) -> Result<()> {
    let endpoint = &*shard.endpoint();
    let Some(host) = endpoint.other_host(position) else { return Ok(()) };
    let startup = [
        ("application_name".to_owned(), format!("{} failover monitor", *APPLICATION_NAME)),
        // A standby rejects every query if the database's default is `SERIALIZABLE`.
        ("default_transaction_isolation".to_owned(), "read committed".to_owned()),
    ];
    let login = &endpoint.url.login;
    let log_in = |stream, route, credential| dial::log_in(stream, route, credential, endpoint, &login.role, &startup);
    let mut connection = endpoint.connect_to_host(host, login, log_in).await?;
    while endpoint.other_host(position).is_some() {
        let ask = async {
            if connection.text("SELECT pg_catalog.pg_is_in_recovery()").await? == "f" {
                shard.identify(&mut connection, None).await?;
                endpoint.adopt_if_promoted(position, &mut connection).await?;
            }
            Ok::<_, Error>(())
        };
        timeout(endpoint.connect_timeout, ask)
            .await
            .map_err(|_| Error::new(sqlstate::SQLCLIENT_UNABLE_TO_ESTABLISH_SQLCONNECTION, "no answer"))??;
        sleep(POLL).await;
    }
    Ok(())
}
