//! Tests that tokens, statements and literal values are read as Postgres reads them.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn spellings(text: &str) -> Vec<String> {
    let owned = OwnedStatement::new(text).unwrap();
    let statement = owned.statement();
    (0..statement.tokens.len()).map(|at| statement.spelling(at).to_owned()).collect()
}

fn statements(text: &str) -> Vec<String> {
    Lexed::new(text).unwrap().statements().map(|statement| statement.sql().to_owned()).collect()
}

fn shape(text: &str) -> u128 {
    OwnedStatement::new(text).unwrap().statement().shape
}

#[test]
fn every_spelling_of_a_string_has_its_value() {
    for (text, value) in [
        ("'it''s'", "it's"),
        (r"'x\'", r"x\"),
        (r"E'it\'s\n\153\x33\u00f6\q'", "it's\nk3öq"),
        (r"e'\uD83D\uDE00'", "😀"),
        ("$q$a$b$q$", "a$b"),
        ("$$$$", ""),
        (r"U&'gr\00F6\+0000DFe\\'", r"größe\"),
        ("u&'d!0061t!!' /* c */ UESCAPE '!'", "dat!"),
        ("'a' -- note\n  'b'", "ab"),
        ("E'a'\n'\\t'", "a\t"),
    ] {
        let owned = OwnedStatement::new(text).unwrap();
        assert_eq!(owned.statement().tokens.len(), 1, "{text}");
        assert_eq!(owned.statement().string(0).as_deref(), Some(value.as_bytes()), "{text}");
    }
}

#[test]
fn names_are_folded_unquoted_and_cut() {
    let long = "é".repeat(40);
    let owned = OwnedStatement::new(&format!(r#"ShardÄ "a""B" U&"\0061" {long}"#)).unwrap();
    let names: Vec<_> = (0..4).map(|at| owned.statement().name(at).unwrap()).collect();
    assert_eq!(names, ["shardÄ", "a\"B", "a", &"é".repeat(31)]);
}

#[test]
fn operators_and_numbers_end_where_postgres_ends_them() {
    assert_eq!(spellings("a>-1"), ["a", ">", "-", "1"]);
    assert_eq!(spellings("a@-1 */* c */2"), ["a", "@-", "1", "*", "2"]);
    assert_eq!(
        spellings("1..2 1.e3 .5 1e a$1 $1::x"),
        ["1", "..", "2", "1.e3", ".5", "1", "e", "a$1", "$1", "::", "x"]
    );
    assert_eq!(spellings("b'1''x'"), ["b'1'", "'x'"]);
    assert_eq!(spellings("'a' 'b'"), ["'a'", "'b'"]);
}

#[test]
fn only_top_level_semicolons_split() {
    assert_eq!(statements("; a ';' /* ; /* ; */ ; */;; b (c; d) -- ;"), ["a ';'", "b (c; d)"]);
    let function = "CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT CASE WHEN a THEN 1 END; SELECT 2; END";
    assert_eq!(statements(&format!("{function}; END")), [function, "END"]);
}

#[test]
fn shape_ignores_literal_values_and_nothing_else() {
    assert_eq!(shape("SELECT 1, 'a' /* x */"), shape("SELECT 22, $$b$$ /* y */"));
    for other in ["SELECT 1.0, 'a'", "SELECT '1', 'a'", "SELECT 1, a", "SELECT $1, 'a'", "SELECT -1, 'a'"] {
        assert_ne!(shape("SELECT 1, 'a'"), shape(other), "{other}");
    }
}

#[test]
fn unterminated_text_is_a_syntax_error() {
    for text in ["'a", "E'a\\'", "\"a", "/* /* */", "$a$ $b$"] {
        assert_eq!(Lexed::new(text).err().unwrap().code(), "42601", "{text}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

    #[test]
    fn no_text_panics(text in r#"(['"$\\;()/*\-+ \nuUeEx&.019é]|UESCAPE|create|begin atomic|end){0,24}"#) {
        for statement in Lexed::new(&text).iter().flat_map(Lexed::statements) {
            prop_assert!(statement.tokens.windows(2).all(|pair| pair[0].end <= pair[1].start));
            for at in 0..statement.tokens.len() {
                let _ = (statement.name(at), statement.string(at), statement.parameter(at));
            }
        }
    }

    #[test]
    fn quoted_text_reads_back(value in "[^\0]{0,12}") {
        let text = format!("{} {}", crate::quote::literal(&value), crate::quote::name(&value));
        let owned = OwnedStatement::new(&text).unwrap();
        prop_assert_eq!(owned.statement().string(0).unwrap(), value.as_bytes());
        prop_assert_eq!(owned.statement().name(1).unwrap(), value);
    }
}
