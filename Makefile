CARGO ?= cargo
SHELL_SCRIPTS = $(shell grep -rlIE '^.!.*(/| )(ba)?sh$$' .ci scripts packaging tests fuzz --exclude-dir=target --exclude-dir=corpus --exclude='*.py' --exclude='*.rs')
TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
# This overrides any other setting of cargo's, so that the built files are where the rules look for them.
export CARGO_TARGET_DIR := $(TARGET)
DEBUG_BUILD = $(TARGET)/debug
PLUGIN = libacct_gather_energy_sjoule.so
PYTHON_SOURCES = $(addprefix tests/system/,cluster package vm) packaging

.DEFAULT_GOAL := build
.NOTPARALLEL:
.PHONY: build test test-cargo lint bench bench-cargo fuzz

# The plugin is built again by itself, so that it adds little private memory to a step: see docs/architecture.md.
build:
	@scripts/install-deps build
	$(CARGO) build --release --locked
	$(CARGO) rustc --profile plugin --locked --lib --crate-type cdylib --no-default-features \
		--features log/max_level_info -- -l gcc_eh -C link-arg=-Wl,-z,separate-loadable-segments
	cp --remove-destination '$(TARGET)/plugin/$(PLUGIN)' '$(TARGET)/release/'

# The tests in Slurm take the build that cargo's tests made, since a release build takes minutes more.
test: test-cargo
	cp --remove-destination '$(DEBUG_BUILD)/deps/$(PLUGIN)' '$(DEBUG_BUILD)/'
	$(MAKE) test-slurm test-vm-short SJOULE_TEST_BUILD='$(DEBUG_BUILD)'

test-cargo:
	@scripts/install-deps build test
	$(CARGO) test --locked --workspace --all-features -- --test-threads=6

lint:
	@scripts/install-deps build test lint
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets --all-features -- -D warnings
	$(CARGO) clippy --locked -- -D warnings
	$(CARGO) clippy --locked --no-default-features -- -D warnings
	RUSTDOCFLAGS='-D warnings' $(CARGO) doc --locked --workspace --no-deps --lib --all-features --document-private-items
	shellcheck $(SHELL_SCRIPTS)
	ruff check $(PYTHON_SOURCES)
	ruff format --check $(PYTHON_SOURCES)
	mypy --strict $(PYTHON_SOURCES)

bench: bench-cargo bench-slurm

bench-cargo:
	@scripts/install-deps build
	$(CARGO) bench --locked

fuzz:
	fuzz/run $(ARGS)

include tests/system/cluster/rules.mk tests/system/vm/rules.mk packaging/rules.mk
