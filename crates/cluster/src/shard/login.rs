//! Logs in to a shard's primary as one role, for clients' statements.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{Shard, retired};
use crate::config::Login;
use crate::database::roles;
use crate::dial::{self, Dialed, Endpoint, Opened};
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;

impl Shard {
    /// A logged-in, idle stream to the primary. `None` logs in as the URL says.
    pub async fn dial(&self, login: Option<&Login>, startup: &[(String, String)]) -> Result<Dialed> {
        self.fail_if_hung()?;
        let was_refused = &AtomicBool::new(false);
        let note = move |error: &Error| _ = was_refused.fetch_or(dial::is_refused_login(error), Ordering::Relaxed);
        let open = |endpoint: Arc<Endpoint>| async move {
            let endpoint = &*endpoint;
            let as_whom = login.unwrap_or(&endpoint.url.login);
            let start = |stream, route, credential| async move {
                let dialed = dial::log_in(stream, route, credential, endpoint, &as_whom.role, startup).await;
                let mut dialed = dialed.inspect_err(note)?;
                if self.identify(&mut dialed, login).await? {
                    return Err(retired());
                }
                check_recovery(&mut dialed, as_whom, &endpoint.url.login.role).await.inspect_err(note)?;
                Ok(dialed)
            };
            endpoint.connect(as_whom, start).await
        };
        self.open_on_primary(open).await.map_err(|error| {
            let is_final = login.is_some_and(Login::is_pass_through) && was_refused.load(Ordering::Relaxed);
            if is_final { disconnecting(&error) } else { error }
        })
    }
}

async fn check_recovery(dialed: &mut Dialed, login: &Login, own_role: &str) -> Result<()> {
    if login.is_pass_through() && dialed.text(&roles::recovery_check(own_role)).await? != "t" {
        return Err(roles::unrecoverable(&login.role, own_role));
    }
    Ok(())
}

/// Only a new login can give the router other keys, so a client whose keys are refused is disconnected.
fn disconnecting(error: &Error) -> Error {
    let hint = "If the role has changed, connect again. If its password differs between shards, set it again through \
                the router.";
    Error::new(sqlstate::INVALID_AUTHORIZATION_SPECIFICATION, error.message()).with_hint(hint).with_severity("FATAL")
}
