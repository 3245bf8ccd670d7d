#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| openchia_broker::model::fuzz::model_request(bytes));
