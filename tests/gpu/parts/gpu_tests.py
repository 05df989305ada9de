"""The tests of the Triton kernels and of CUDA that need a GPU, or that use one where there is one."""

from .pytest_cases import serve_tests


def serve(connection):
    serve_tests(connection, ["tests/triton", "tests/cuda"], _uses_the_gpu)


def _uses_the_gpu(item):
    from tests.triton.conftest import NO_GPU  # Only after pytest has imported it, and rewritten its assertions.

    return NO_GPU.mark in item.iter_markers() or "target" in item.fixturenames
