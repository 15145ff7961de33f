# slurmd on a real kernel, in qemu. ARGS goes to the program: `make test-vm ARGS=cgroup`.

.PHONY: test-vm test-vm-short

test-vm: $(RIG_BUILD) ## Test against the kernel's IPMI driver and cgroups, in qemu
ifeq ($(shell uname -m),x86_64)
	@scripts/install-deps vm
	$(RIG) vm.suite --jobs=1 $(ARGS)
else
	@echo "Skipped the tests in qemu: they need an x86-64 machine."
endif

test-vm-short: override ARGS = unbound
test-vm-short: test-vm
