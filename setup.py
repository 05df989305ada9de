"""Package metadata. Tool settings are in pyproject.toml."""

import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
(VERSION,) = re.findall(r'^__version__ = "(.+)"$', (ROOT / "mutsafe_backend/__init__.py").read_text("utf-8"), re.M)
MODEL_LIBRARIES = ["transformers", "torchvision"]

setup(
    name="mutsafe-backend",
    version=VERSION,
    description="A torch.compile backend that gives eager's results on code that mutates and aliases tensors",
    long_description=(ROOT / "README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    packages=find_packages(include=["mutsafe_backend", "mutsafe_backend.*"]),
    py_modules=["_mutsafe_accelerate"],
    package_data={"": ["py.typed", "*.c", "*.h"]},
    python_requires=">=3.10",
    install_requires=["torch>=2.11", "numpy"],
    extras_require={
        # Unpinned, so that the version torch asks for always wins.
        "triton": ["triton"],
        "test": ["pytest", "pytest-xdist", "hypothesis", "expecttest", "accelerate", "timm", *MODEL_LIBRARIES],
        "benchmark": ["matplotlib", *MODEL_LIBRARIES],
        "lint": ["ruff", "mypy"],
    },
    entry_points={
        "torch_dynamo_backends": ["mutsafe = mutsafe_backend.backend:mutsafe"],
        "torch.backends": ["mutsafe = _mutsafe_accelerate:register"],
    },
)
