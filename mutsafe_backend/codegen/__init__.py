"""Stage 10: source for kernels, and the launcher that runs a plan."""
