//! The statements that one connection has prepared. Clients share them, and their number and size are bounded.

use foldhash::HashMap;

const MOST_STATEMENTS: usize = 512;
const MOST_TEXT_BYTES: usize = 2 << 20;
const MOST_OWN: usize = 64;

/// Equal for two statements only if either can run in place of the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StatementKey(pub u64);

impl StatementKey {
    /// The statement's name on a shard.
    pub(super) fn name(self) -> [u8; 19] {
        let mut name = *b"sw_0000000000000000";
        for (at, digit) in name[3..].iter_mut().enumerate() {
            *digit = b"0123456789abcdef"[(self.0 >> (at * 4)) as usize & 0xf];
        }
        name
    }
}

#[derive(Default)]
pub(super) struct PreparedStatements {
    named: HashMap<StatementKey, Usage>,
    text_bytes: usize,
    clock: u64,
    /// The router's own recent statements, which are named by their positions. An error forgets them, since it may have
    /// made the shard skip a Parse.
    pub own: Vec<OwnStatement>,
    /// The serial number of the client's statement that is now the connection's unnamed statement.
    pub unnamed: Option<u64>,
}

pub(super) struct OwnStatement {
    digest: u128,
    uses: u8,
}

struct Usage {
    last_used: u64,
    text_bytes: usize,
}

impl PreparedStatements {
    /// Whether the statement is prepared. Asking marks it as recently used.
    pub fn touch(&mut self, key: StatementKey) -> bool {
        self.clock += 1;
        self.named.get_mut(&key).map(|usage| usage.last_used = self.clock).is_some()
    }

    /// Notes a use of one of the router's own statements. Returns its name, and how often it was used before.
    pub fn use_own(&mut self, digest: u128) -> (StatementKey, u8) {
        self.clock += 1;
        let at = self.own.iter().position(|own| own.digest == digest).unwrap_or_else(|| {
            let new = OwnStatement { digest, uses: 0 };
            if self.own.len() < MOST_OWN {
                self.own.push(new);
                return self.own.len() - 1;
            }
            let at = self.clock as usize % MOST_OWN;
            self.own[at] = new;
            at
        });
        let uses = self.own[at].uses;
        self.own[at].uses = uses.saturating_add(1);
        (StatementKey(at as u64), uses)
    }

    pub fn insert(&mut self, key: StatementKey, text_bytes: usize) {
        self.text_bytes += text_bytes;
        self.named.insert(key, Usage { last_used: self.clock, text_bytes });
    }

    /// Forgets the least recently used statement, if there is no room for another.
    pub fn evict(&mut self) -> Option<StatementKey> {
        if self.named.len() < MOST_STATEMENTS && self.text_bytes < MOST_TEXT_BYTES {
            return None;
        }
        let (&key, _) = self.named.iter().min_by_key(|(_, usage)| usage.last_used)?;
        self.text_bytes -= self.named.remove(&key)?.text_bytes;
        Some(key)
    }
}
