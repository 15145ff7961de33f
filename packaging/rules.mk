# Installing and packaging. docs/install.md describes these targets and their variables.

PREFIX ?= /usr/local
DESTDIR ?=
# Empty means the folder of the Slurm that is installed here.
SLURM_PLUGIN_DIR ?=
ARCHITECTURES ?= x86_64 aarch64

INSTALL_FILES = PREFIX='$(PREFIX)' DESTDIR='$(DESTDIR)' SLURM_PLUGIN_DIR='$(SLURM_PLUGIN_DIR)' packaging/files

.PHONY: install uninstall package test-package test-aarch64 deny

# Under sudo it takes what the user built: root may have no Rust, and would leave its files in target/.
install: $(if $(SUDO_USER),,build) ## Install the plugin, the tool, man pages, completions, units and examples
	$(INSTALL_FILES) install '$(TARGET)/release'

uninstall: ## Remove what `make install` installed, given the same variables
	$(INSTALL_FILES) uninstall

package: ## Build a .deb and an .rpm in dist/, for each of ARCHITECTURES
	scripts/install-deps build package
	packaging/package $(ARCHITECTURES)

test-package: ## Install what `make package` built with dpkg and with rpm, each in a clean root, and run a job
	@scripts/install-deps demo
	$(RIG) package.suite $(ARGS)

test-aarch64: ## Run the C harness on the aarch64 plugin, under qemu-user
	@scripts/install-deps build test package aarch64
	packaging/cross-build aarch64
	tests/harness/aarch64 $(ARGS)

deny: ## Check the licences and sources of the dependencies
	packaging/deny
