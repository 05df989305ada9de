"""The conformance tests, on the device's tensors."""

from .pytest_cases import serve_tests


def serve(connection):
    serve_tests(connection, ["tests/conformance"], is_wanted=lambda item: True)
