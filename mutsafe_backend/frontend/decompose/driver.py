"""Stage 4: decompose one AOT graph, after the cut.

Nodes are copied one by one into a new graph. Where a decomposition applies, the pieces of its
traced graph are added in the same way, so that they are decomposed in turn, and then replace the node.
"""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ...compat import fakes
from ...compat.calls import call_name
from ...compat.higher_order import flex_attention
from ...compat.pure_trace import LazyGraphModule, tree_flatten, tree_leaves
from ...errors import DecompositionError, UnsupportedError
from ...options import Decompositions
from ...quirks import eager_refuses_types
from ..fake_storages import correct_aliasing, follow_replaced_inputs
from ..source import source_line
from .flex_attention import WRITTEN_OUT
from .output_metadata import MetadataMatcher, Mismatch
from .stock import MOVING, STOCK
from .traced import Decomposition, signature, trace_decomposition

# What a node says about its own value. The rest of its metadata says where it came from, and passes to its pieces.
_ABOUT_THE_VALUE = ("val", "tensor_meta", "unbacked_bindings", "eager_input_vals")


def decompose(
    module: GraphModule,
    user_table: Decompositions,
    *,
    fuses: Callable[[Node], bool],
    strict: bool,
    warn: Callable[[str], None],
) -> GraphModule:
    """A copy of `module` with the user's decompositions applied, and the stock ones whose pieces all fuse."""
    return _Decomposer(module, user_table, fuses, strict, warn).run()


class _Decomposer:
    def __init__(
        self,
        module: GraphModule,
        user_table: Decompositions,
        fuses: Callable[[Node], bool],
        strict: bool,
        warn: Callable[[str], None],
    ) -> None:
        self.module, self.user_table, self.fuses = module, user_table, fuses
        self.strict, self.warn = strict, warn
        self.mode = fakes.fake_mode_of(module.graph)
        self.graph = Graph()
        self.attributes: dict[str, Any] = {}
        self.traces: dict[Hashable, GraphModule | None] = {}  # None where the operator stays.
        # Those being expanded. One may yield its own operator, as `index_put_` made functional does.
        self.active: list[Decomposition] = []

    def run(self) -> GraphModule:
        results: dict[Node, Any] = {}
        for old in self.module.graph.nodes:
            if _picks_from_pieces(old, results):
                results[old] = results[old.args[0]][old.args[1]]
                continue
            node = self.graph.node_copy(old, results.__getitem__)
            if node.op == "get_attr":
                self._keep_attribute(node, operator.attrgetter(old.target)(self.module))
            elif node.op == "call_function":
                follow_replaced_inputs(node, old, results)
            results[old] = self._decompose(node)
        self.graph.set_codegen(self.module.graph._codegen)
        decomposed = LazyGraphModule(self.attributes, self.graph)
        decomposed.meta.update(self.module.meta)
        return decomposed

    def _decompose(self, node: Node) -> Any:
        """Decompose the graph's last node. Returns that node, or the results of the pieces that have replaced it."""
        if node.op != "call_function":
            return node
        traced_target = node.target
        correct_aliasing(node)
        for target in (traced_target, node.target):
            if (decomposition := self._look_up(self.user_table, target)) is not None:
                return self._apply_users(decomposition, node)
        if node.target in WRITTEN_OUT:
            return self._write_out_attention(node)
        if call_name(node) == "associative_scan":
            self._report_slow(node, "runs one operator at a time. `cumsum` and its kin are fused")
        decomposition = self._look_up(STOCK, node.target)
        return node if decomposition is None or self.fuses(node) else self._apply_stock(decomposition, node)

    def _look_up(self, table: Decompositions, target: Any) -> Decomposition | None:
        decomposition = Decomposition(target, table[target]) if target in table else None
        return None if decomposition in self.active else decomposition

    def _apply_users(self, decomposition: Decomposition, node: Node) -> Any:
        try:
            with fakes.guards_allowed(self.mode, True):
                result = self._expand(decomposition, node)
        except fakes.GuardNeeded as error:
            question = str(error).splitlines()[0]
            self.warn(str(decomposition.refusal(node, f"is not used, as no guard can check its sizes ({question})")))
            result = None
        return self._replace(node, result)

    def _apply_stock(self, decomposition: Decomposition, node: Node) -> Any:
        """Apply a stock decomposition if all its pieces fuse. It may add no guard, as backward checks none."""
        values = [each.meta.get("val") for each in (node, *node.all_input_nodes)]
        result = None
        is_suited = all(_suits_stock(value, node.target in MOVING) for value in tree_leaves(values))
        if is_suited and not eager_refuses_types(node):
            with contextlib.suppress(DecompositionError, fakes.GuardNeeded), fakes.guards_allowed(self.mode, False):
                result = self._expand(decomposition, node)
            if result is None or not all(piece.op == "get_attr" or self.fuses(piece) for piece in _after(node)):
                result = self.traces[decomposition, signature(node)] = None
        return self._replace(node, result)

    def _write_out_attention(self, node: Node) -> Any:
        args = node.args
        leaves, structure = tree_flatten(args)
        subgraphs = {
            place: attribute
            for place, leaf in enumerate(leaves)
            if isinstance(leaf, Node) and isinstance(attribute := self.attributes.get(str(leaf.target)), GraphModule)
        }

        def written_out(*given: Any) -> Any:
            arguments = structure.unflatten([subgraphs.get(place, each) for place, each in enumerate(given)])
            return WRITTEN_OUT[node.target](*arguments)

        # A trace takes no subgraph as an argument.
        result, node.args = None, tuple(None if place in subgraphs else leaf for place, leaf in enumerate(leaves))
        try:
            with fakes.guards_allowed(self.mode, node.target is flex_attention):
                result = self._expand(Decomposition(node.target, written_out), node)
        except (DecompositionError, fakes.GuardNeeded) as error:  # Torch cannot trace all that it runs under `vmap`.
            reason = str(error.__cause__ or error).splitlines()[0]
            self._report_slow(node, f"runs unfused and stores its scores. Tracing it gave: {reason}")
        node.args = args
        return self._replace(node, result)

    def _report_slow(self, node: Node, how: str) -> None:
        message = f"{call_name(node)} at {source_line(node)} {how}"
        if self.strict:
            raise UnsupportedError(f"under `strict`, no call may be that slow: {message}")
        self.warn(message)

    def _expand(self, decomposition: Decomposition, node: Node) -> list[Any] | None:
        """Add the pieces after `node`. Returns a list of their one result, or None if the operator stays."""
        provenance = {key: value for key, value in node.meta.items() if key not in _ABOUT_THE_VALUE}
        if not self.active:
            provenance["original_aten"] = decomposition.operator
        call = functools.partial(self._call, provenance)
        key = decomposition, signature(node)
        if key not in self.traces:
            with fakes.fake_execution(self.mode):
                self.traces[key] = trace_decomposition(decomposition, node)
        if (traced := self.traces[key]) is None:
            return None
        self.active.append(decomposition)
        try:
            result = self._instantiate(traced, node.all_input_nodes, call)
        finally:
            self.active.pop()
        if node.meta.get("unbacked_bindings"):
            fakes.adopt_unbacked_symbols(self.mode, node, fakes.values_of(result), _after(node))
        try:
            return [MetadataMatcher(node, _after(node), call).match(result, node.meta.get("val"))]
        except Mismatch as mismatch:
            raise decomposition.refusal(node, str(mismatch)) from None

    def _instantiate(self, traced: GraphModule, inputs: list[Node], call: Callable[..., Node]) -> Any:
        results: dict[Node, Any] = dict(zip(traced.graph.find_nodes(op="placeholder"), inputs))
        for old in traced.graph.nodes:
            if old.op == "get_attr":
                results[old] = self.graph.get_attr(self._spare_name())
                self._keep_attribute(results[old], getattr(traced, old.target))
            elif _picks_from_pieces(old, results):
                results[old] = results[old.args[0]][old.args[1]]
            elif old.op == "call_function":
                args, kwargs = map_arg((old.args, old.kwargs), results.__getitem__)
                results[old] = self._decompose(call(old.target, *args, **kwargs))
        return map_arg(traced.graph.output_node().args[0], results.__getitem__)

    def _call(self, provenance: dict[str, Any], target: Any, /, *args: Any, **kwargs: Any) -> Node:
        """Add a piece. Running it gives it a fake storage of its own, or its argument's if it is a view."""
        piece = self.graph.call_function(target, args, kwargs)
        with fakes.fake_execution(self.mode):
            value = target(*fakes.values_of(args), **fakes.values_of(kwargs))
        piece.meta.update(provenance, val=value)
        if bindings := fakes.new_unbacked_bindings(self.mode, value):
            piece.meta["unbacked_bindings"] = bindings
        return piece

    def _replace(self, node: Node, result: list[Any] | None) -> Any:
        """Keep either `node` or the pieces after it."""
        for discarded in reversed(_after(node)) if result is None else [node]:
            self.graph.erase_node(discarded)
        return node if result is None else result[0]

    def _keep_attribute(self, node: Node, attribute: Any) -> None:
        name = str(node.target)
        if isinstance(attribute, torch.Tensor):
            node.meta["val"] = fakes.as_fake(self.mode, node.meta.get("val", attribute))
        elif isinstance(attribute, GraphModule) and name not in self.attributes:
            # A subgraph runs operator by operator, where stock decompositions would only slow it down.
            attribute = decompose(attribute, self.user_table, fuses=lambda _: True, strict=self.strict, warn=self.warn)
        self.attributes.setdefault(name, attribute)

    def _spare_name(self) -> str:
        names = (f"_decomposition_constant{number}" for number in itertools.count())
        return next(name for name in names if name not in self.attributes and not hasattr(self.module, name))


def _picks_from_pieces(node: Node, results: dict[Node, Any]) -> bool:
    return node.target is operator.getitem and isinstance(results[node.all_input_nodes[0]], list | tuple)


def _after(node: Node) -> list[Node]:
    """The nodes added since `node`."""
    return list(itertools.takewhile(lambda later: later is not node, reversed(node.graph.nodes)))[::-1]


def _suits_stock(value: Any, only_moves: bool) -> bool:
    """Whether stock decompositions may take this value: no unstrided tensor, and no data-dependent size.

    They assert things about such sizes, which would then be assumed unchecked. Complex numbers they may only move.
    """
    if isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat) and free_unbacked_symbols(value):
        return False
    return not isinstance(value, torch.Tensor) or (fakes.is_strided(value) and (only_moves or not value.is_complex()))
