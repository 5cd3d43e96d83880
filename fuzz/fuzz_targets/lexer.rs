#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| shardwire::fuzzing::lexer(text));
