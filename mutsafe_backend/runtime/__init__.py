"""What runs on each call, the kernel cache, and the C toolchain."""
