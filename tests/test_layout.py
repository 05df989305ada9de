"""Imports point one way, and only compat/ touches what torch and Triton keep private."""

import ast
import graphlib
from pathlib import Path

import pytest

import mutsafe_backend

PACKAGE = "mutsafe_backend"
ROOT = Path(mutsafe_backend.__file__).parent

# What each part may import of the others. The empty name is the package's `__init__`.
ALLOWED = {
    "errors": set(),
    "ir": set(),
    "compat": set(),
    "footprint": {"compat"},
    "quirks": {"compat", "footprint"},
    "checker": {"ir"},
    "machine": set(),
    "fusion": {"ir", "machine"},
    "schedule": {"ir"},
    "bufferize": {"fusion", "ir", "machine"},
    "inductor_options": {"errors"},
    "options": {"compat", "errors", "inductor_options"},
    "triton_interpreter": set(),
    "runtime": {"compat", "errors", "triton_interpreter"},
    "lowering": {"compat", "errors", "ir", "machine", "quirks", "runtime"},
    "frontend": {"compat", "errors", "footprint", "options", "quirks", "runtime"},
    "codegen": {"compat", "errors", "ir", "machine", "options", "runtime", "schedule"},
    "cudagraphs": {"codegen", "compat", "footprint", "frontend", "ir", "lowering", "runtime"},
    "caching": {"codegen", "compat", "cudagraphs", "errors", "frontend", "options", "runtime"},
    "diagnostics": {"", "codegen", "compat", "cudagraphs", "errors", "frontend", "ir", "options", "runtime"}
    | {"footprint", "fusion"},
    "backend": {"checker", "codegen", "compat", "cudagraphs", "diagnostics", "errors", "frontend", "ir", "lowering"}
    | {"bufferize", "caching", "fusion", "machine", "options", "runtime"},
    "": {"errors"},
    "__main__": {"", "diagnostics"},
}


def module_name(path):
    return ".".join((PACKAGE, *path.relative_to(ROOT).with_suffix("").parts)).removesuffix(".__init__")


FILES = {module_name(path): path for path in sorted(ROOT.rglob("*.py"))}
TREES = {name: ast.parse(path.read_text("utf-8")) for name, path in FILES.items()}


def executed(tree):
    """Every node but those that only a type checker reads."""
    if not (isinstance(tree, ast.If) and ast.unparse(tree.test) == "TYPE_CHECKING"):
        yield tree
        for child in ast.iter_child_nodes(tree):
            yield from executed(child)


def imported_names(tree, package):
    """The full dotted name of everything that is imported, inside functions too."""
    for node in executed(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = package.split(".")[: package.count(".") + 2 - node.level] if node.level else []
            yield from (".".join([*parents, *filter(None, [node.module]), alias.name]) for alias in node.names)


def own_imports(module):
    package = module if FILES[module].name == "__init__.py" else module.rpartition(".")[0]
    names = (name for name in imported_names(TREES[module], package) if name.startswith(PACKAGE))
    return {name if name in FILES else name.rpartition(".")[0] for name in names}


def part_of(module):
    return module.removeprefix(PACKAGE).removeprefix(".").partition(".")[0]


def private_uses(tree):
    """Operators in `torch.ops` are public whatever their names."""
    names = [*imported_names(tree, PACKAGE), *(ast.unparse(n) for n in ast.walk(tree) if isinstance(n, ast.Attribute))]
    return sorted(
        name
        for name in names
        if name.partition(".")[0] in ("torch", "triton", "functorch")
        and not name.startswith("torch.ops.")
        and any(word.startswith("_") and not word.endswith("__") for word in name.split("."))
    )


def test_every_part_has_a_rule():
    assert set(map(part_of, FILES)) == set(ALLOWED)


def test_the_rules_allow_no_cycle():
    assert set(graphlib.TopologicalSorter(ALLOWED).static_order()) == set(ALLOWED)


@pytest.mark.parametrize("part", ALLOWED, ids=lambda part: part or "__init__")
def test_a_part_imports_only_those_below_it(part):
    modules = [module for module in FILES if part_of(module) == part]
    allowed = {part, *ALLOWED[part]}
    assert [(module, used) for module in modules for used in own_imports(module) if part_of(used) not in allowed] == []


def test_modules_import_each_other_in_no_cycle():
    graph = {module: own_imports(module) for module in FILES}
    assert f"{PACKAGE}.ir.plan" in graph[f"{PACKAGE}.backend"]
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(FILES)


def test_the_emitters_do_not_import_each_other():
    for one, other in (("c", "triton"), ("triton", "c")):
        modules = [module for module in FILES if module.split(".")[1:3] == ["codegen", one]]
        assert modules
        assert [
            used for each in modules for used in own_imports(each) if used.split(".")[1:3] == ["codegen", other]
        ] == []


def test_only_compat_uses_private_names():
    found = {module: private_uses(tree) for module, tree in TREES.items() if part_of(module) != "compat"}
    assert {module: names for module, names in found.items() if names} == {}


def test_only_the_choice_of_a_device_imports_the_interpreter():
    users = {module for module in FILES for used in own_imports(module) if part_of(used) == "triton_interpreter"}
    (user,) = (module for module in users if part_of(module) != "triton_interpreter")
    assert user == f"{PACKAGE}.runtime.triton_devices"
    at_top = (node for node in TREES[user].body if not isinstance(node, ast.FunctionDef))
    assert [name for node in at_top for name in imported_names(node, user) if "triton_interpreter" in name] == []


def test_nothing_of_inductor_is_imported_but_an_operator_that_dynamo_emits_and_the_names_of_its_options():
    names = (name for tree in TREES.values() for name in imported_names(tree, PACKAGE))
    found = sorted(name for name in names if name.startswith("torch._inductor"))
    assert found == ["torch._inductor.inductor_prims.fma", "torch._inductor.list_options"]


@pytest.mark.parametrize(
    "line",
    ["import torch._dynamo", "from torch import _C", "from torch.utils._pytree import tree_map", "torch._C.Graph"],
)
def test_a_private_name_is_noticed(line):
    assert private_uses(ast.parse(f"def late():\n    {line}"))
