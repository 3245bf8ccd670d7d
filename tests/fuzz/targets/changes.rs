#![no_main]

libfuzzer_sys::fuzz_target!(|text: &str| openchia::workspace::fuzz::changes(text));
