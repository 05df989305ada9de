"""Writes the reproducer: a script that repeats one call of one graph, without the program that it came from."""

import operator
import re
import tempfile
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from ...compat.calls import nested_nodes
from ...compat.operators import HigherOrderOperator, Operator, OperatorPacket
from ...compat.tensor_state import storage_key
from ...options import Options
from ..dump import new_folder
from ..sandbox.copies import has_memory
from .definitions import Definitions, literal

_SCRIPT = '''\
"""Repeats a call on which mutsafe differed from eager, and exits with 1 for as long as it does."""

# {difference}
# Written under torch {version}.{needs}

from __future__ import annotations

import pathlib
{imports}

from mutsafe_backend import audit

DATA = torch.load(pathlib.Path(__file__).with_name("data.pt"), weights_only={is_plain})


class Computed(torch.autograd.Function):
    """Gives a leaf a history, so that it may be written in place."""

    forward = staticmethod(lambda ctx, leaf: leaf.detach())
    backward = staticmethod(lambda ctx, gradient: gradient)


def recorded(storage, dtype, shape, strides, offset, dynamic=(), requires_grad=False, computed=False):
    memory = DATA[storage]
    made = memory.new_empty(0, dtype=dtype).set_(memory.untyped_storage(), offset, shape, strides)
    made = Computed.apply(made.requires_grad_()) if computed else made.requires_grad_(requires_grad)
    for dim in dynamic:
        torch._dynamo.maybe_mark_dynamic(made, dim)
    return made


{definitions}


inputs = [
{inputs}]
{setup}
with {contexts}:
    verdict = audit({subject}, {options})(*inputs)
print(verdict)
raise SystemExit(0 if verdict.ok else 1)
'''

# Dynamo cannot trace all the higher-order operators that it emits, so a graph with any goes past it in one piece.
_OPAQUE_TO_DYNAMO = """\
def subgraph(body, inputs):
    graph = torch.fx.Graph()
    graph.output(graph.call_module("body", tuple(graph.placeholder(f"input{n}") for n in range(inputs))))
    return torch.fx.GraphModule({"body": body}, graph)


@torch.compiler.allow_in_graph
def whole_graph(*inputs):
    return Graph0()(*inputs)\
"""


def write_reproducer(graph: GraphModule, inputs: Mapping[str, Any], options: Options, difference: str) -> Path:
    script = _Script(any(isinstance(node.target, HigherOrderOperator) for node in nested_nodes(graph)))
    text = script.text(graph, inputs, options, difference)
    if options.dump_dir:
        folder = new_folder(options.dump_dir, "mismatch")
    else:
        folder = Path(tempfile.mkdtemp(prefix="mutsafe_mismatch_"))
    torch.save(script.data, folder / "data.pt")
    (folder / "reproduce.py").write_text(text, "utf-8")
    return folder / "reproduce.py"


class _Script:
    def __init__(self, is_higher_order: bool) -> None:
        self._is_higher_order = is_higher_order
        self.data: list[Any] = []
        self._storages: dict[Any, int] = {}
        self._definitions = Definitions()
        self._classes: list[str] = []
        self._custom_operators: set[str] = set()

    def text(self, graph: GraphModule, inputs: Mapping[str, Any], options: Options, difference: str) -> str:
        self._definitions.define("torch", torch)
        self._class(graph)
        examples = [node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder")]
        lines = [
            f"    {self._input(item, example)},  # {_comment(name)}\n"
            for (name, item), example in zip(inputs.items(), examples)
        ]
        keywords, setup = self._options(options), self._setup()
        custom = _comment(", ".join(sorted(self._custom_operators)))
        return _SCRIPT.format(
            difference=_comment(difference),
            version=torch.__version__,
            needs=custom and f"\n# Import below whatever defines these operators: {custom}",
            imports="\n".join(self._definitions.imports),
            is_plain=all(type(item) in (Tensor, torch.nn.Parameter) for item in self.data),
            definitions="\n\n\n".join(
                [*self._definitions.statements, *self._classes, *[_OPAQUE_TO_DYNAMO] * self._is_higher_order]
            ),
            subject="lambda *inputs: whole_graph(*inputs)" if self._is_higher_order else "Graph0()",
            inputs="".join(lines),
            setup=setup,
            contexts=_contexts(),
            options=keywords,
        )

    def _class(self, module: GraphModule) -> str:
        number = len(self._classes)
        self._classes.append("")
        lines = ["def __init__(self):", "    super().__init__()"]
        for name in dict.fromkeys(node.target for node in module.graph.nodes if node.op in ("get_attr", "call_module")):
            item = operator.attrgetter(name)(module)
            made = self._body(item) if isinstance(item, GraphModule) else self._saved(item)
            lines.append(f"    setattr(self, {name!a}, {made})")
        code = module.graph.python_code("self")
        for name, item in code.globals.items():
            if re.search(rf"(?<![\w.]){re.escape(name)}\b(?!=)", code.src):
                self._definitions.define(name, item)
        operators = (str(n.target) for n in module.graph.nodes if isinstance(n.target, Operator | OperatorPacket))
        self._custom_operators.update(name for name in operators if not name.startswith(("aten.", "prims.")))
        body = textwrap.indent("\n".join([*lines, "", code.src.strip()]), "    ")
        self._classes[number] = f"class Graph{number}(torch.nn.Module):\n{body}"
        return f"Graph{number}"

    def _body(self, module: GraphModule) -> str:
        made = f"{self._class(module)}()"
        return f"subgraph({made}, {len(module.graph.find_nodes(op='placeholder'))})" if self._is_higher_order else made

    def _input(self, item: Any, example: Any) -> str:
        if not has_memory(item) or item.is_conj() or item.is_neg():
            return literal(item) or self._saved(item)
        if storage_key(item) not in self._storages:
            self._storages[storage_key(item)] = len(self.data)
            self.data.append(torch.empty(0, dtype=torch.uint8, device=item.device).set_(item.untyped_storage()))
        parts = [self._storages[storage_key(item)], item.dtype, tuple(item.shape), item.stride(), item.storage_offset()]
        if dynamic := [dim for dim, size in enumerate(getattr(example, "shape", ())) if not isinstance(size, int)]:
            parts.append(f"dynamic={dynamic}")
        if item.requires_grad:
            parts.append("requires_grad=True" if item.is_leaf else "computed=True")
        return f"recorded({', '.join(map(str, parts))})"

    def _saved(self, item: Any) -> str:
        self.data.append(item)
        return f"DATA[{len(self.data) - 1}]"

    def _options(self, options: Options) -> str:
        entries = []
        names: dict[int, str] = {}
        for target, function in options.decompositions.items():
            name = names.setdefault(id(function), f"decomposition{len(names)}")
            self._definitions.define(name, function)
            entries.append(f"{literal(target)}: {name}")
        table = f", decompositions={{{', '.join(entries)}}}" if entries else ""
        switches = f"autotune={options.autotune}, cudagraphs={options.cudagraphs}"
        return f"target={options.target!r}, {switches}, verify=False{table}"

    def _setup(self) -> str:
        lines = [f"torch.set_num_threads({torch.get_num_threads()})"]
        lines.append(f"torch.set_default_dtype({torch.get_default_dtype()})")
        lines.append(f"torch.set_rng_state({self._saved(torch.get_rng_state())})")
        for index, generator in enumerate(torch.cuda.default_generators):
            lines.append(f"torch.cuda.set_rng_state({self._saved(generator.get_state())}, {index})")
        return "\n".join(lines)


def _contexts() -> str:
    casting = (device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device))
    contexts = [f"torch.autocast({device!r}, {torch.get_autocast_dtype(device)})" for device in casting]
    return ", ".join([f"torch.set_grad_enabled({torch.is_grad_enabled()})", *contexts])


def _comment(text: str) -> str:
    """Escapes the user's text to one line of ASCII, so that it cannot leave a comment."""
    return text.encode("unicode_escape").decode()
