//! Which shard keeps the claim of a value of a unique column. This repeats what `shardwire.install_unique` has the
//! shards compute. A shard that is asked about a value of another says that it cannot tell, so a mistake is harmless.

use shardwire_base::placement::{Key, ShardId};

pub fn owner(value: &Key, shards: usize) -> ShardId {
    let number = match value {
        Key::Integer(number) => i128::from(*number) - 1,
        Key::Text(bytes) => (hash_bytes(bytes) & 0x7fff_ffff).into(),
        Key::Uuid(bytes) => (hash_bytes(bytes) & 0x7fff_ffff).into(),
    };
    ShardId(number.rem_euclid(shards.max(1) as i128) as u16)
}

/// Postgres's hash of text and of a `uuid`, which is its own variant of Bob Jenkins's lookup3.
fn hash_bytes(bytes: &[u8]) -> u32 {
    let add = |state: &mut [u32; 3], block: [u8; 12]| {
        for (word, bytes) in state.iter_mut().zip(block.as_chunks().0) {
            *word = word.wrapping_add(u32::from_le_bytes(*bytes));
        }
    };
    let mut state = [0x9e37_79b9_u32.wrapping_add(bytes.len() as u32).wrapping_add(3_923_095); 3];
    let (blocks, rest) = bytes.as_chunks();
    for &block in blocks {
        add(&mut state, block);
        for (round, bits) in [4, 6, 8, 16, 19, 4].into_iter().enumerate() {
            let [own, next, last] = [round % 3, (round + 1) % 3, (round + 2) % 3];
            state[own] = state[own].wrapping_sub(state[last]) ^ state[last].rotate_left(bits);
            state[last] = state[last].wrapping_add(state[next]);
        }
    }
    // The lowest byte of the third word is left out.
    let mut block = [0; 12];
    rest.iter().enumerate().for_each(|(at, &byte)| block[at + at / 8] = byte);
    add(&mut state, block);
    for (round, bits) in [14, 11, 25, 16, 4, 14, 24].into_iter().enumerate() {
        let [own, last] = [(round + 2) % 3, (round + 1) % 3];
        state[own] = (state[own] ^ state[last]).wrapping_sub(state[last].rotate_left(bits));
    }
    state[2]
}
