//! Sets the plugin's link flags and, with the `bindgen` feature, generates types from `include/`.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // Slurm unloads the plugin on reconfigure, while a thread may still be stuck in a device call.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    // Every Slurm plugin exports `init` and `plugin_version`: our references must bind to our own.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic");
    // The tests compile C for the same target.
    println!("cargo::rustc-env=SJOULE_TARGET={}", std::env::var("TARGET").expect("cargo sets TARGET"));

    #[cfg(feature = "bindgen")]
    generate_bindings();
}

#[cfg(feature = "bindgen")]
fn generate_bindings() {
    println!("cargo::rerun-if-changed=include/slurm_abi.h");
    let out = std::path::PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    bindgen::builder()
        .header("include/slurm_abi.h")
        .allowlist_file("include/slurm_abi.h")
        .ignore_functions()
        .disable_header_comment()
        .generate_comments(false)
        .layout_tests(false)
        .derive_default(true)
        .prepend_enum_name(false)
        .formatter(bindgen::Formatter::Prettyplease)
        .generate()
        .expect("include/slurm_abi.h parses")
        .write_to_file(out.join("bindings.rs"))
        .expect("OUT_DIR is writable");
}
