# Installing and packaging. docs/install.md describes these targets and their variables.

PREFIX ?= /usr/local
DESTDIR ?=
# Empty means the folder of the Slurm that is installed here.
SLURM_PLUGIN_DIR ?=

INSTALL_FILES = PREFIX='$(PREFIX)' DESTDIR='$(DESTDIR)' SLURM_PLUGIN_DIR='$(SLURM_PLUGIN_DIR)' packaging/files

.PHONY: install uninstall package deny

# Under sudo it takes what the user built: root may have no Rust, and would leave its files in target/.
install: $(if $(SUDO_USER),,build) ## Install the plugin, the tool, man pages, completions, units and examples
	$(INSTALL_FILES) install '$(or $(CARGO_TARGET_DIR),target)/release'

uninstall: ## Remove what `make install` installed, given the same variables
	$(INSTALL_FILES) uninstall

package: ## Build a .deb and an .rpm in dist/
	scripts/install-deps build package
	packaging/package

deny: ## Check the licences and sources of the dependencies
	packaging/deny
