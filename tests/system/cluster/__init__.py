"""Real Slurm on simulated nodes whose energy is known exactly. docs/testing.md is the guide."""
