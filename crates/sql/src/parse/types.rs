//! Type names. sqlparser finds where one ends; the name is then spelled as the catalog spells it.

use std::num::NonZeroU32;

use sqlparser::tokenizer::Token;

use super::reader::{Read, TreeReader, word_at};
use super::tree::{Name, TypeName};

impl TreeReader<'_, '_> {
    pub fn type_name(&mut self) -> Read<TypeName> {
        let start = self.at();
        if self.is_standard_type() {
            self.parser.parse_data_type()?;
            self.array_suffix()?;
            return Ok(self.standard_type(start));
        }
        // sqlparser would take a name such as `map` or `struct` for another database's syntax.
        let name = self.qualified_name()?;
        let has_modifier = self.parenthesis(0).is_some();
        self.skip_parentheses();
        let is_array = self.array_suffix()?;
        Ok(TypeName { name, has_modifier, length: self.length(start), is_array })
    }

    /// Reads `ARRAY` and `[]` after a type. sqlparser would nest a type for each `[]`, and overflow the stack when it
    /// drops them.
    fn array_suffix(&mut self) -> Read<bool> {
        let mut is_array = self.eat("array");
        while self.take(Token::LBracket) {
            self.take(Token::Number("1".into(), false));
            self.require(Token::RBracket)?;
            is_array = true;
        }
        Ok(is_array)
    }

    fn length(&self, start: usize) -> Option<NonZeroU32> {
        let token = |at: usize| &self.parser.token_at(at).token;
        let is_length = |&at: &usize| {
            matches!((token(at - 1), token(at), token(at + 1)), (Token::LParen, Token::Number(..), Token::RParen))
        };
        NonZeroU32::new((start + 1..self.at()).find(is_length)?.try_into().ok()?)
    }

    /// Whether a type that SQL spells with keywords comes next.
    fn is_standard_type(&self) -> bool {
        catalog_name(self.word(0), &[self.word(1)]).is_some() && *self.peek(1) != Token::Period
    }

    fn standard_type(&self, start: usize) -> TypeName {
        let words: Vec<&str> = (start + 1..self.at()).map(|at| word_at(self.parser, at)).collect();
        let has = |token: Token| (start..self.at()).any(|at| self.parser.token_at(at).token == token);
        let name = catalog_name(word_at(self.parser, start), &words).unwrap_or_default();
        TypeName {
            name: Name { schema: None, name: name.into() },
            // `char` alone means `char(1)`.
            has_modifier: has(Token::LParen) || matches!(name, "bpchar" | "bit"),
            length: self.length(start),
            is_array: has(Token::LBracket) || words.contains(&"array"),
        }
    }

    /// Whether a literal such as `date '..'` or `timestamp(3) with time zone '..'` comes next.
    pub fn sees_typed_literal(&self) -> bool {
        let mut ahead = 1;
        while *self.peek(ahead) == Token::Period {
            ahead += 2;
        }
        let is_standard = self.is_standard_type();
        loop {
            match self.parenthesis(ahead) {
                Some(modifier) => ahead = modifier.close + 1 - self.at(),
                None if is_standard && is_type_suffix(self.word(ahead)) => ahead += 1,
                None => return matches!(self.peek(ahead), Token::SingleQuotedString(_)),
            }
            if !is_standard {
                return matches!(self.peek(ahead), Token::SingleQuotedString(_));
            }
        }
    }
}

fn is_type_suffix(word: &str) -> bool {
    matches!(word, "precision" | "varying" | "with" | "without" | "time" | "zone")
}

fn catalog_name(first: &str, rest: &[&str]) -> Option<&'static str> {
    Some(match first {
        "smallint" => "int2",
        "int" | "integer" => "int4",
        "bigint" => "int8",
        "real" => "float4",
        "float" => "float8",
        "double" if rest.contains(&"precision") => "float8",
        "decimal" | "dec" => "numeric",
        "boolean" => "bool",
        "char" | "character" if rest.contains(&"varying") => "varchar",
        "char" | "character" => "bpchar",
        "bit" if rest.contains(&"varying") => "varbit",
        "bit" => "bit",
        "time" if rest.contains(&"with") => "timetz",
        "time" => "time",
        "timestamp" if rest.contains(&"with") => "timestamptz",
        "timestamp" => "timestamp",
        "interval" => "interval",
        _ => return None,
    })
}
