# Real Slurm on simulated nodes. ARGS goes to the program: `make test-slurm ARGS=reconfigure`.

SJOULE_TEST_FIRST_RELEASE ?= $(TARGET)/first-release

# sudo drops the environment, so the rig's own variables are passed by hand.
AS_ROOT = $(if $(filter 0,$(shell id -u)),,sudo) env \
	$(foreach name,$(filter SJOULE_TEST_%,$(.VARIABLES)),$(name)='$($(name))')
RIG = $(AS_ROOT) PYTHONPATH=tests/system python3 -B -m
# Whoever names a build has made it.
RIG_BUILD = $(if $(SJOULE_TEST_BUILD),,build)

.PHONY: demo test-slurm soak bench-slurm

demo: $(RIG_BUILD)
	@scripts/install-deps demo
	@$(RIG) cluster.demo

test-slurm: $(RIG_BUILD)
	@scripts/install-deps demo
	@tests/system/cluster/build-first-release '$(SJOULE_TEST_FIRST_RELEASE)'
	$(RIG) cluster.suite $(ARGS)

soak: $(RIG_BUILD)
	@scripts/install-deps demo
	$(RIG) cluster.soak $(ARGS)

bench-slurm: $(RIG_BUILD)
	@scripts/install-deps bench
	@$(RIG) cluster.bench $(ARGS)
