"""A real kernel with its real IPMI driver and cgroups, as a node of the test cluster."""
