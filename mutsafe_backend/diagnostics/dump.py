"""`dump_dir`: each stage and pass of each graph as a file that a person can read."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from torch.fx import Graph, GraphModule

from ..codegen.launcher import Launcher
from ..codegen.targets import Targets
from ..errors import OptionError
from ..ir.loop_printer import format_schedule
from ..ir.loops import Schedule
from ..ir.plan import Plan
from ..ir.printer import format_plan, format_program
from ..ir.program import Program
from ..options import Options
from .listings import Product, listing, readable


class Dump:
    """One folder of files, which are numbered by their stage and their place in it."""

    def __init__(self, folder: Path, options: Options) -> None:
        self.folder, self._options = folder, options
        self._counts: Counter[int] = Counter()

    @staticmethod
    def of_graph(options: Options, name: str, graph: GraphModule) -> "Dump":
        assert options.dump_dir
        dump = Dump(new_folder(options.dump_dir, name), options)
        dump._file("01-captured.py", readable(graph))
        return dump

    def within(self, name: str) -> "Dump":
        return Dump(new_folder(self.folder, name), self._options)

    def write(self, product: Product) -> None:
        self._file(*listing(product))
        if isinstance(product, Launcher):
            targets = Targets(self._options)
            for number, (kernel, source) in enumerate(product.kernel_sources.items()):
                suffix = "c" if targets.choose(kernel.device) == "c" else "py"
                self._file(f"10-kernel-{number:03}-{kernel.name[:80]}.{suffix}", source)

    def write_pass(self, stage: int, name: str, product: Graph | Program | Plan) -> None:
        self._counts[stage] += 1
        stem = f"{stage:02}-{self._counts[stage]}-{name}"
        if isinstance(product, Graph):
            self._file(f"{stem}.py", product.python_code("self", verbose=True, include_stride=True).src)
        else:
            self._file(f"{stem}.txt", format_plan(product) if isinstance(product, Plan) else format_program(product))

    def write_rewrite(self, name: str, schedule: Schedule) -> None:
        """Appends to a kernel's file of schedules. Its plain loops begin one."""
        self._counts[10] += name == "plain_loops"
        file = f"10-schedule-{self._counts[10] - 1:03}-{schedule.kernel.name[:80]}.txt"
        self._file(file, f"# {name}\n{format_schedule(schedule)}\n")

    def _file(self, name: str, text: str) -> None:
        with _writing(self.folder), (self.folder / name).open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)


def new_folder(parent: Path, name: str) -> Path:
    """Creates a folder under an unused name, since earlier runs and other processes write to `parent` too."""
    with _writing(parent):
        parent.mkdir(parents=True, exist_ok=True)
        for attempt in itertools.count(1):
            folder = parent / (name if attempt == 1 else f"{name}-{attempt}")
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                break
    return folder


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OptionError(f"option 'dump_dir' cannot be used: writing to {folder} failed ({error.strerror})") from None
