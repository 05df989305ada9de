"""PyTorch's own operator samples, against eager. `python -m tests.operators` runs all of them."""

import sys
import types
import unittest

# Torch's samples import expecttest, which torch does not install, for the base of a test class that nothing here uses.
sys.modules.setdefault("expecttest", types.ModuleType("expecttest")).TestCase = unittest.TestCase
