# Real Slurm on simulated nodes. ARGS goes to the program: `make test-slurm ARGS=reconfigure`.

# sudo drops the environment, so the rig's own variables are passed by hand.
CLUSTER = $(if $(filter 0,$(shell id -u)),,sudo) env PYTHONPATH=tests \
	$(foreach name,$(filter SJOULE_TEST_%,$(.VARIABLES)),$(name)='$($(name))') python3 -B -m cluster

.PHONY: demo test-slurm soak bench-slurm

demo: build
	@scripts/install-deps demo
	@$(CLUSTER).demo

test-slurm: build
	@scripts/install-deps demo
	$(CLUSTER).suite $(ARGS)

soak: build
	@scripts/install-deps demo
	$(CLUSTER).soak $(ARGS)

bench-slurm: build
	@scripts/install-deps bench
	@$(CLUSTER).bench $(ARGS)
