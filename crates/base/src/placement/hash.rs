//! The hash functions that place rows. Stored rows depend on their results, which must be the same on every machine and
//! in every release.

use std::fmt;

use serde::{Deserialize, Serialize};
use siphasher::sip::SipHasher24;

use super::Key;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum HashFunction {
    #[default]
    SipHash,
    /// What `PARTITION BY HASH` computes for one key column on a little-endian server.
    Postgres,
}

impl HashFunction {
    pub fn hash(self, key: &Key) -> u64 {
        match (self, key) {
            (Self::SipHash, Key::Text(text)) => siphash(text),
            (Self::SipHash, Key::Integer(number)) => siphash(&number.to_le_bytes()),
            (Self::SipHash, Key::Uuid(bytes)) => siphash(bytes),
            (Self::Postgres, Key::Text(text)) => partition_hash(text),
            (Self::Postgres, Key::Integer(number)) => partition_hash(&fold(*number).to_le_bytes()),
            (Self::Postgres, Key::Uuid(bytes)) => partition_hash(bytes),
        }
    }
}

impl fmt::Display for HashFunction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::SipHash => "siphash",
            Self::Postgres => "postgres",
        })
    }
}

fn siphash(bytes: &[u8]) -> u64 {
    SipHasher24::new_with_keys(0x0706_0504_0302_0100, 0x0f0e_0d0c_0b0a_0908).hash(bytes)
}

/// Postgres folds a bigint into 32 bits such that it hashes like an equal `integer`.
fn fold(number: i64) -> u32 {
    let (low, high) = (number as u32, (number >> 32) as u32);
    low ^ if number >= 0 { high } else { !high }
}

/// Bob Jenkins's lookup3, with Postgres's initial state and its seed for partitioning.
fn partition_hash(bytes: &[u8]) -> u64 {
    const SEED: [u32; 3] = [0x7a5b_2236, 0x7996_dcfd, 0];
    const COLUMN_COMBINER: u64 = 0x49a0_f4dd_15e5_a8e3;

    let initial = 0x9e37_79b9u32.wrapping_add(bytes.len() as u32).wrapping_add(3_923_095);
    let mut state = mix(add([initial; 3], SEED));
    let (blocks, tail) = bytes.as_chunks::<12>();
    for block in blocks {
        state = mix(add(state, words(block)));
    }
    let [a, b, c] = words(tail);
    // As in Postgres, the lowest byte of the last word holds no input.
    let [_, b, c] = finish(add(state, [a, b, c << 8]));
    (u64::from(b) << 32 | u64::from(c)).wrapping_add(COLUMN_COMBINER)
}

fn words(bytes: &[u8]) -> [u32; 3] {
    let mut words = [0; 3];
    for (word, chunk) in words.iter_mut().zip(bytes.chunks(4)) {
        *word = chunk.iter().rev().fold(0, |word, &byte| word << 8 | u32::from(byte));
    }
    words
}

fn add([a, b, c]: [u32; 3], [x, y, z]: [u32; 3]) -> [u32; 3] {
    [a.wrapping_add(x), b.wrapping_add(y), c.wrapping_add(z)]
}

/// Each round works on the state rotated by one word, so six bring it back in place.
fn mix(state: [u32; 3]) -> [u32; 3] {
    [4, 6, 8, 16, 19, 4]
        .into_iter()
        .fold(state, |[a, b, c], bits| [b, c.wrapping_add(b), a.wrapping_sub(c) ^ c.rotate_left(bits)])
}

fn finish([a, b, c]: [u32; 3]) -> [u32; 3] {
    [14, 11, 25, 16, 4, 14, 24].into_iter().fold([c, a, b], |[target, next, source], bits| {
        [next, source, (target ^ source).wrapping_sub(source.rotate_left(bits))]
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn siphash_matches_the_reference_vector() {
        let bytes: Vec<u8> = (0..15).collect();
        assert_eq!(HashFunction::SipHash.hash(&Key::Text(bytes.into())), 0xa129_ca61_49be_45e5);
    }

    #[test]
    fn integers_hash_as_eight_little_endian_bytes() {
        let bytes = vec![0xfe, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff];
        assert_eq!(HashFunction::SipHash.hash(&Key::Integer(-2)), HashFunction::SipHash.hash(&Key::Text(bytes.into())));
    }
}
