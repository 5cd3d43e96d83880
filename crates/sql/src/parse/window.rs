//! Window definitions and their frames.

use sqlparser::tokenizer::Token;

use super::reader::{Read, TreeReader, unexpected};
use super::tree::{Expr, Window};

const FRAME_MODES: [&str; 3] = ["range", "rows", "groups"];

impl TreeReader<'_, '_> {
    /// The `OVER` clause of a call, if one comes next.
    pub fn over(&mut self) -> Read<Option<Window>> {
        self.after("over", |reader| match reader.peek(0) {
            Token::LParen => reader.window_definition(),
            _ => Ok(Window { base: Some(reader.label()?), ..Window::default() }),
        })
    }

    pub fn window_definition(&mut self) -> Read<Window> {
        self.parenthesized(|reader| {
            let has_base =
                reader.sees_name() && reader.word(0) != "partition" && !FRAME_MODES.contains(&reader.word(0));
            let base = has_base.then(|| reader.label()).transpose()?;
            let partition = reader.after("partition by", Self::exprs)?.unwrap_or_default();
            let order = reader.after("order by", |reader| reader.list(Self::sort))?.unwrap_or_default();
            let others = order.into_iter().map(|sort| sort.expr).chain(reader.frame()?).collect();
            Ok(Window { base, partition, others })
        })
    }

    /// Returns the offsets of the frame, if one comes next.
    fn frame(&mut self) -> Read<Vec<Expr>> {
        let mut offsets = Vec::new();
        if self.eat_any(&FRAME_MODES) {
            if self.eat("between") {
                offsets.extend(self.frame_bound()?);
                self.expect("and")?;
            }
            offsets.extend(self.frame_bound()?);
            self.eat_any(&["exclude current row", "exclude group", "exclude ties", "exclude no others"]);
        }
        Ok(offsets)
    }

    fn frame_bound(&mut self) -> Read<Option<Expr>> {
        if self.eat_any(&["unbounded preceding", "unbounded following", "current row"]) {
            return Ok(None);
        }
        let offset = self.expr()?;
        if self.eat_any(&["preceding", "following"]) { Ok(Some(offset)) } else { unexpected() }
    }
}
