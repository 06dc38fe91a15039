//! Takes any bytes as an API server's protobuf, with `prost` and the JSON path as the oracle.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| portolan_common::source::oracle::check(bytes));
