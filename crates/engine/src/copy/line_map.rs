//! Maps a line number in the rows that one shard was sent back to the line of the client's file, in bounded memory.
//!
//! A shard can lag behind the router only by what the socket buffers hold, so its errors are about recent lines. Only
//! those are remembered, at a byte each.

use std::collections::VecDeque;

const REMEMBERED: usize = 1 << 20;
/// An entry of `gaps` that skips this many lines of the file, and stands for no line sent to the shard.
const LONG_GAP: u8 = u8::MAX;

#[derive(Clone, Copy, Default)]
struct Mark {
    shard: u64,
    file: u64,
}

impl Mark {
    fn advance(&mut self, gap: u8) {
        let lines = u64::from(gap != LONG_GAP);
        self.shard += lines;
        self.file += u64::from(gap) + lines;
    }
}

pub struct LineMap {
    first_row: Mark,
    oldest: Mark,
    /// For each line sent to the shard after `oldest`, how many lines just before it went to other shards.
    gaps: VecDeque<u8>,
    newest_in_file: u64,
}

impl LineMap {
    /// The shard's first row ends on line `shard` there and on line `file` in the file.
    pub fn new(shard: u64, file: u64) -> Self {
        let first_row = Mark { shard, file };
        Self { first_row, oldest: first_row, gaps: VecDeque::new(), newest_in_file: file }
    }

    /// Records a row of this many lines that ends on line `file`.
    pub fn push(&mut self, lines: u64, file: u64) {
        let gap = file.saturating_sub(self.newest_in_file + lines);
        self.newest_in_file = file;
        (0..gap / u64::from(LONG_GAP)).for_each(|_| self.remember(LONG_GAP));
        self.remember((gap % u64::from(LONG_GAP)) as u8);
        (1..lines).for_each(|_| self.remember(0));
    }

    fn remember(&mut self, gap: u8) {
        if self.gaps.len() == REMEMBERED
            && let Some(forgotten) = self.gaps.pop_front()
        {
            self.oldest.advance(forgotten);
        }
        self.gaps.push_back(gap);
    }

    pub fn in_file(&self, shard_line: u64) -> Option<u64> {
        if shard_line <= self.first_row.shard {
            return Some(self.first_row.file);
        }
        let mut mark = self.oldest;
        self.gaps.iter().find_map(|&gap| {
            mark.advance(gap);
            (gap != LONG_GAP && mark.shard == shard_line).then_some(mark.file)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_found_across_gaps_and_within_rows() {
        let mut map = LineMap::new(1, 4);
        map.push(1, 5);
        map.push(3, 10);
        map.push(1, 266);
        map.push(1, 9000);
        let found: Vec<_> = (1..=8).map(|line| map.in_file(line)).collect();
        assert_eq!(found, [Some(4), Some(5), Some(8), Some(9), Some(10), Some(266), Some(9000), None]);
    }

    #[test]
    fn old_lines_are_forgotten_rather_than_guessed() {
        let mut map = LineMap::new(1, 3);
        let last = REMEMBERED as u64 + 100;
        (2..=last).for_each(|line| map.push(1, line * 3));
        assert_eq!((map.gaps.len(), map.in_file(50), map.in_file(last)), (REMEMBERED, None, Some(last * 3)));
    }
}
