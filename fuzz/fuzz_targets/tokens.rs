#![no_main]

libfuzzer_sys::fuzz_target!(|texts: &str| shardwire::fuzzing::print_tokens(texts));
