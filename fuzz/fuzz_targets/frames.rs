#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| shardwire_fuzz::frames(data));
