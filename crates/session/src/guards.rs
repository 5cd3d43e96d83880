//! `multi_shard` and `multi_colo`, which warn of or refuse statements that need more than one shard or colo.

use super::socket::Socket;
use shardwire_base::error::{Error, Result};
use shardwire_base::sqlstate;
use shardwire_cluster::config::Guard;
use shardwire_txn::settings::{MULTI_COLO, MULTI_SHARD};
use shardwire_txn::transaction::Transaction;

#[inline]
pub fn check_colos(count: usize, txn: &Transaction, socket: &mut Socket) -> Result<()> {
    if count > 1 {
        check(MULTI_COLO, txn.database().config().multi_colo, &format!("{count} colos"), txn, socket)?;
    }
    Ok(())
}

pub fn check_shards(count: usize, txn: &Transaction, socket: &mut Socket) -> Result<()> {
    if count > 1 {
        check(MULTI_SHARD, txn.database().config().multi_shard, &format!("{count} shards"), txn, socket)?;
    }
    Ok(())
}

/// Whether neither check can warn or refuse.
pub fn allow_all(txn: &Transaction) -> bool {
    let config = txn.database().config();
    let guards = [(MULTI_COLO, config.multi_colo), (MULTI_SHARD, config.multi_shard)];
    guards.into_iter().all(|(setting, by_default)| matches!(chosen(setting, by_default, txn), Guard::Allow))
}

/// The client's own setting wins over the database's.
fn chosen(setting: &str, by_default: Guard, txn: &Transaction) -> Guard {
    match txn.settings().get(setting).map(str::to_ascii_lowercase).as_deref() {
        Some("allow") => Guard::Allow,
        Some("warn") => Guard::Warn,
        Some("refuse") => Guard::Refuse,
        _ => by_default,
    }
}

fn check(setting: &str, by_default: Guard, needed: &str, txn: &Transaction, socket: &mut Socket) -> Result<()> {
    let message = format!("the statement needs {needed}");
    let hint = format!("Confine it to one shard key, or SET {setting} = allow.");
    match chosen(setting, by_default, txn) {
        Guard::Allow => {}
        Guard::Warn => socket.warn(Error::new(sqlstate::WARNING, message).with_hint(hint), txn.settings()),
        Guard::Refuse => return Err(Error::refused(format!("{message}, and {setting} is set to refuse"), hint)),
    }
    Ok(())
}
