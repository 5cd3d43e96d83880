#![no_main]

libfuzzer_sys::fuzz_target!(|texts: &str| shardwire_fuzz::print_tokens(texts));
