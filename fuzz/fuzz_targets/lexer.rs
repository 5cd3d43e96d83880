#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| shardwire_fuzz::lexer(text));
