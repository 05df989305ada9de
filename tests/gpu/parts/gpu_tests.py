"""The tests of the Triton kernels and of CUDA that need a GPU, or that use one where there is one."""

from .pytest_cases import serve_tests


def serve(connection):
    matrices = ["tests/schedule/test_products.py", "tests/schedule/test_flash_attention.py"]
    serve_tests(connection, ["tests/triton", "tests/cuda", "tests/quirks", *matrices], _uses_the_gpu)


def _uses_the_gpu(item):
    reasons = (mark.kwargs.get("reason", "") for mark in item.iter_markers("skipif"))
    return "target" in item.fixturenames or any(reason.startswith("needs a GPU") for reason in reasons)
