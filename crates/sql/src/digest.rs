//! 128-bit cache keys. The hash is keyed per process, so no client can make two statements share a plan.

use std::hash::Hasher;
use std::sync::LazyLock;

use siphasher::sip128::{Hasher128, SipHasher13};

static KEY: LazyLock<[u8; 16]> = LazyLock::new(rand::random);

#[derive(Clone)]
pub struct Digest(SipHasher13);

impl Default for Digest {
    fn default() -> Self {
        Self(SipHasher13::new_with_key(&KEY))
    }
}

impl Digest {
    /// Adds bytes with no boundary: the caller makes sure that different inputs cannot run together.
    pub fn raw(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.write(bytes);
        self
    }

    pub fn add(&mut self, value: impl std::hash::Hash) -> &mut Self {
        value.hash(&mut self.0);
        self
    }

    pub fn finish(&self) -> u128 {
        self.0.finish128().as_u128()
    }

    pub fn of(value: impl std::hash::Hash) -> u128 {
        Self::default().add(value).finish()
    }
}
