CARGO ?= cargo
SHELL_SCRIPTS = $(shell grep -rlIE '^.!.*(/| )(ba)?sh$$' .ci scripts packaging tests fuzz --exclude-dir=target --exclude-dir=corpus --exclude='*.py' --exclude='*.rs')
DEBUG_BUILD = $(abspath $(or $(CARGO_TARGET_DIR),target))/debug
PYTHON_SOURCES = tests/cluster tests/package tests/vm packaging

.DEFAULT_GOAL := build
.NOTPARALLEL:
.PHONY: build test test-cargo lint bench bench-cargo fuzz

build:
	@scripts/install-deps build
	$(CARGO) build --release --locked

# The tests in Slurm take the build that cargo's tests made, since a release build takes minutes more.
test: test-cargo
	cp --remove-destination '$(DEBUG_BUILD)/deps/libacct_gather_energy_sjoule.so' '$(DEBUG_BUILD)/'
	$(MAKE) test-slurm test-vm-short SJOULE_TEST_BUILD='$(DEBUG_BUILD)'

test-cargo:
	@scripts/install-deps build test
	$(CARGO) test --locked --all-features -- --test-threads=6

lint:
	@scripts/install-deps build test lint
	$(CARGO) fmt --check
	$(CARGO) clippy --locked --all-targets --all-features -- -D warnings
	$(CARGO) clippy --locked -- -D warnings
	$(CARGO) clippy --locked --no-default-features -- -D warnings
	RUSTDOCFLAGS='-D warnings' $(CARGO) doc --locked --no-deps --lib --all-features --document-private-items
	shellcheck $(SHELL_SCRIPTS)
	ruff check $(PYTHON_SOURCES)
	ruff format --check $(PYTHON_SOURCES)
	mypy --strict $(PYTHON_SOURCES)

bench: bench-cargo bench-slurm

bench-cargo:
	@scripts/install-deps build
	$(CARGO) bench --locked --features internals

fuzz:
	fuzz/run $(ARGS)

include tests/cluster/rules.mk tests/vm/rules.mk packaging/rules.mk
