#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| acct_gather_energy_sjoule::internals::fuzz::traces(bytes));
