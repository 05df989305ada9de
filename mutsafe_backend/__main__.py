"""`python -m mutsafe_backend`: says what this machine can run, and tests that."""

import argparse
import sys

from . import __version__


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m mutsafe_backend",
        description="Show what mutsafe can run on this machine and test each device. Exits with 1 if a test fails.",
    )
    parser.add_argument("--version", action="version", version=f"mutsafe {__version__}")
    parser.parse_args()
    from .diagnostics.self_test import self_test  # Only now, so that --help need not wait for torch.

    return 0 if self_test() else 1


if __name__ == "__main__":
    sys.exit(main())
