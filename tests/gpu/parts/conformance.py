"""The conformance tests and those of derivatives, on the device's tensors."""

from .pytest_cases import serve_tests


def serve(connection):
    serve_tests(connection, ["tests/conformance", "tests/derivatives"], is_wanted=lambda item: True)
