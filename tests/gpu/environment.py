"""The environment in which workers, and their own children, find the backend without its being installed."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def worker_environment(scratch):
    """Torch finds backends by entry points, so the package's metadata is written to `scratch` and put on the path."""
    metadata = scratch / "metadata"
    metadata.mkdir()
    subprocess.run([sys.executable, "setup.py", "--quiet", "egg_info", "--egg-base", metadata], cwd=ROOT, check=True)
    path = [str(ROOT), str(metadata), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = {
        "PYTHONPATH": os.pathsep.join(path),
        "PYTHONUNBUFFERED": "1",  # A crash must not swallow what was printed before it.
        "PYTHONDONTWRITEBYTECODE": "",  # Dozens of processes import torch.
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
    }
    return os.environ | settings | caches_in(scratch)


def caches_in(folder):
    """The variables that put every compiler's cache there."""
    caches = {f"{name}_CACHE_DIR": os.path.join(folder, name) for name in ("MUTSAFE", "TORCHINDUCTOR", "TRITON")}
    return caches | {"TMPDIR": str(folder)}  # Inductor keeps its precompiled headers there.
