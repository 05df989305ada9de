"""Support code that compiled graphs call, the kernel cache, and the toolchains for C and Triton."""
