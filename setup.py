"""Package metadata. Tool settings are in pyproject.toml."""

import re
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).parent
(VERSION,) = re.findall(r'^__version__ = "(.+)"$', (ROOT / "mutsafe_backend/__init__.py").read_text("utf-8"), re.M)
MODEL_LIBRARIES = ["transformers", "torchvision"]

# Python runs this line as it starts. An entry point in `torch.backends` could do the same work, but torch fails to
# import if one of those does, as when an editable checkout has been moved.
STARTUP = "try: import _mutsafe_startup; _mutsafe_startup.register()\nexcept Exception: pass"


class BuildWithStartupFile(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel takes nothing from the build directory.
        folder = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        Path(folder, "mutsafe_startup.pth").write_text(f"import sys; exec({STARTUP!r}, {{}})\n", "utf-8")


setup(
    name="mutsafe-backend",
    version=VERSION,
    description="A torch.compile backend that gives eager's results on code that mutates and aliases tensors",
    long_description=(ROOT / "README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    packages=find_packages(include=["mutsafe_backend", "mutsafe_backend.*"]),
    py_modules=["_mutsafe_startup"],
    package_data={"": ["py.typed", "*.c", "*.h"]},
    python_requires=">=3.10",
    install_requires=["torch>=2.11", "numpy"],
    extras_require={
        # Unpinned, so that the version torch asks for always wins.
        "triton": ["triton"],
        "test": ["pytest", "pytest-xdist", "hypothesis", "accelerate", "timm", *MODEL_LIBRARIES],
        "libraries": ["diffusers", "lightning", "peft"],
        "benchmark": ["matplotlib", "numba", *MODEL_LIBRARIES],
        "lint": ["ruff", "mypy"],
    },
    entry_points={"torch_dynamo_backends": ["mutsafe = mutsafe_backend.backend:mutsafe"]},
    cmdclass={"build_py": BuildWithStartupFile},
)
