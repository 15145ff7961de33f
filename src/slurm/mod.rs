//! The edge between Slurm's C and the plugin's Rust: the exports, the host's symbols and its log.
#![allow(unsafe_code)]

#[allow(dead_code, non_camel_case_types, clippy::undocumented_unsafe_blocks, reason = "bindgen wrote it")]
#[rustfmt::skip]
mod bindings;
mod exports;
mod gres;
mod host;
mod loader;
mod logger;
mod record;
mod spank;

#[cfg(all(test, feature = "bindgen"))]
#[test]
fn the_committed_bindings_are_what_bindgen_makes_of_the_header() {
    let generated = include_str!(concat!(env!("OUT_DIR"), "/bindings.rs"));
    assert!(generated == include_str!("bindings.rs"), "copy {}/bindings.rs to src/slurm/", env!("OUT_DIR"));
}
