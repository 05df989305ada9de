"""The package works once it is installed somewhere else than its checkout, and harms no other program if it breaks."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PIP = (sys.executable, "-m", "pip")
COMPILE = """
import sys, torch
def shift(x):
    x[1:] = x[:-1].clone()
x = torch.arange(4.0)
torch.compile(shift, backend="mutsafe", options={"target": "c", "strict": True})(x)
print(x.tolist(), sys.modules["mutsafe_backend"].__file__)
"""
ACCELERATE = """
from accelerate.utils import TorchDynamoPlugin
print(TorchDynamoPlugin(backend="mutsafe").to_kwargs()["backend"])
"""
# What torch runs as it is imported, and what any program has imported of ours by then.
BYSTANDER = """
import sys, importlib.metadata as metadata
ours = next(metadata.distributions(name="mutsafe-backend")).entry_points
print([each.group for each in ours], sorted(name for name in sys.modules if name.startswith("mutsafe")))
"""

needs_accelerate = pytest.mark.skipif(not find_spec("accelerate"), reason="needs Accelerate")


def run(*command, **settings):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **settings)
    assert done.returncode == 0, done.stderr
    return done


class Environment:
    """A virtual environment that borrows this one's packages, but none of its `.pth` files."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.python, self._folder = folder / "bin" / "python", folder
        self.site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
        self._settings = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def install(self, *what):
        run(*PIP, "--python", self.python, "install", "--no-deps", "--no-compile", *what, env=self._settings)
        borrowed = {str(Path(find_spec(name).origin).parent.parent) for name in ("torch", "numpy")}
        (self.site / "borrowed.pth").write_text("\n".join(borrowed))

    def run(self, program):
        return run(self.python, "-c", program, cwd=self._folder, env=self._settings)

    def assert_harmless(self):
        done = self.run(BYSTANDER)
        assert (done.stdout.strip(), done.stderr) == ("['torch_dynamo_backends'] []", "")


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    shutil.copytree(ROOT / "mutsafe_backend", folder / "mutsafe_backend", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md", "_mutsafe_startup.py"):
        shutil.copy(ROOT / name, folder)
    return folder


@needs_accelerate
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_installed_from_a_git_url_by_way_of_a_wheel_and_then_damaged(source, tmp_path):
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for command in (("init",), ("add", "."), (*author, "commit", "-m", "Add the package")):
        run("git", *command, cwd=source)
    environment = Environment(tmp_path / "environment")
    environment.install(f"git+{source.as_uri()}")
    printed = environment.run(ACCELERATE + COMPILE).stdout.splitlines()
    assert printed == ["mutsafe", f"[0.0, 0.0, 1.0, 2.0] {environment.site / 'mutsafe_backend' / '__init__.py'}"]
    environment.assert_harmless()

    hook = environment.site / "_mutsafe_startup.py"
    for damaged in (hook.read_text()[:400], "", "raise OSError"):
        hook.write_text(damaged)
        environment.assert_harmless()
    hook.unlink()
    shutil.rmtree(environment.site / "mutsafe_backend")
    environment.assert_harmless()


@needs_accelerate
def test_installed_as_editable_and_then_moved(source, tmp_path):
    environment = Environment(tmp_path / "environment")
    environment.install("-e", source)
    assert environment.run(ACCELERATE).stdout.strip() == "mutsafe"
    source.rename(tmp_path / "elsewhere")
    environment.assert_harmless()


def test_importing_the_package_serves_where_no_pth_file_is_read():
    program = "import sys, mutsafe_backend; print(type(sys.meta_path[0]).__module__)"
    assert run(sys.executable, "-S", "-c", program, cwd=ROOT).stdout.strip() == "_mutsafe_startup"
