//! Finds the built plugin, and compiles the tests' C.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

/// The root of the checkout.
pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// The plugin in `$SJOULE_TEST_BUILD`, or else the one that `cargo test` left beside the test programs.
pub fn plugin() -> PathBuf {
    let beside_us = || std::env::current_exe().unwrap().parent().unwrap().to_owned();
    let folder = std::env::var_os("SJOULE_TEST_BUILD").map_or_else(beside_us, PathBuf::from);
    let plugin = folder.join("libacct_gather_energy_sjoule.so");
    assert!(plugin.exists(), "cargo did not build {}", plugin.display());
    plugin
}

/// A C program or library, compiled with warnings as errors.
#[derive(Hash)]
pub struct CBuild {
    name: String,
    target: String,
    sources: Vec<PathBuf>,
    flags: Vec<String>,
}

impl CBuild {
    /// A program made from `sources`, which are relative to the checkout.
    pub fn program(name: &str, sources: &[&str]) -> Self {
        let sources = sources.iter().map(|source| repository().join(source)).collect();
        // Another target than our own is run by an emulator: see tests/harness/aarch64.
        let target = std::env::var("SJOULE_TEST_TARGET").unwrap_or_else(|_| env!("SJOULE_TARGET").to_owned());
        Self { name: name.to_owned(), target, sources, flags: Vec::new() }
    }

    /// A shared library made from `sources`, which are relative to the checkout.
    pub fn library(name: &str, sources: &[&str]) -> Self {
        Self::program(name, sources).flag("-shared").flag(format!("-Wl,-soname,{name}"))
    }

    /// Adds an argument for the compiler or the linker.
    pub fn flag(mut self, flag: impl Into<String>) -> Self {
        self.flags.push(flag.into());
        self
    }

    /// Compiles, unless an earlier test compiled the same input, and returns the product's path.
    pub fn compile(&self) -> PathBuf {
        // Otherwise, in a fresh checkout, all running tests would compile the same file at once.
        static COMPILING: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
        let _turn = COMPILING.lock();
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("c-{:016x}", self.fingerprint()));
        let product = folder.join(&self.name);
        if product.exists() {
            return product;
        }
        fs::create_dir_all(&folder).unwrap();
        // Another test program may be compiling it too. The first to finish provides the product.
        let scratch = tempfile::tempdir_in(&folder).unwrap();
        let built = scratch.path().join(&self.name);
        let compiler = cc::Build::new()
            .target(&self.target)
            .host(env!("SJOULE_TARGET"))
            .cargo_metadata(false)
            .opt_level(1)
            .debug(true)
            .std("gnu11")
            .warnings(true)
            .warnings_into_errors(true)
            .include(repository().join("include"))
            // Fortified headers define `open` and its kin inline, where a stand-in must define them.
            .flag("-U_FORTIFY_SOURCE")
            .get_compiler();
        let mut command = compiler.to_command();
        command.args(&self.sources).args(&self.flags).args(["-ldl", "-pthread", "-o"]).arg(&built);
        let output = command.output().expect("a C compiler is installed");
        assert!(output.status.success(), "{command:?}\n{}", String::from_utf8_lossy(&output.stderr));
        if let Err(error) = fs::hard_link(&built, &product) {
            assert!(product.exists(), "cannot place {}: {error}", product.display());
        }
        product
    }

    /// Covers the flags, the sources, and the headers beside them and in `include/`.
    fn fingerprint(&self) -> u64 {
        let include = repository().join("include");
        let folders = self.sources.iter().filter_map(|source| source.parent()).chain([include.as_path()]);
        let mut inputs: Vec<PathBuf> = folders
            .flat_map(|folder| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()))
            .filter(|path| path.extension().is_some_and(|extension| extension == "h"))
            .chain(self.sources.iter().cloned())
            .collect();
        inputs.sort();
        let mut hasher = DefaultHasher::new();
        self.hash(&mut hasher);
        for input in inputs {
            fs::read(input).unwrap().hash(&mut hasher);
        }
        hasher.finish()
    }
}
