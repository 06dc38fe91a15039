//! Takes any bytes as a state file. What loads must come back the same from another save.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    portolan_common::state_file::oracle::check(bytes);
});
