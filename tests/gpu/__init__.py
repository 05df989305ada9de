"""One command that tests and times mutsafe on a machine with a GPU: `python -m tests.gpu`."""
