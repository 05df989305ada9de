"""The walk over an FX graph that picks a way to lower each node."""

import functools
import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..compat.fakes import values_of
from ..compat.operators import HigherOrderOperator, Operator, bind_arguments
from ..compat.schemas import SIZE_QUERIES, is_token, with_effects
from ..compat.tensor_state import storage_key
from ..ir.expr import Expr
from ..ir.index import Index
from ..ir.program import External, Program, flatten
from ..ir.values import Host, Origin, Value, View
from ..runtime.intrinsics import CONTROL_FLOW, Body, call_method
from .builder import NUMBER_TYPES, Builder, Number, Over
from .calls import call, is_plain, whole_view
from .in_place import lower_in_place
from .offsets import with_real_offsets
from .ops.factories import literal
from .outputs import Boundary
from .reasons import UNKNOWN_SIZE, why_no_rule
from .sizes import Sizes, UnknownSize
from .table import Decline, EmitterChoice, aten, is_view, require, rule_for, tensors_in
from .transfers import made_safe
from .use_analysis import VIEW_SCATTERS, observed_storages, read_by_kernels, written_back_nodes
from .views import scatter_to_view, view_of
from .writes import as_traced


def lower(
    module: GraphModule,
    emitter_for: EmitterChoice,
    source_line: Callable[[Node], str],
    compile_body: Callable[[GraphModule], Body],
    donated: Collection[int] = (),
) -> tuple[Program, list[Any]]:
    """The program for a graph, and the table of the objects that its `External`s refer to."""
    return _Walk(module, emitter_for, source_line, compile_body).run(donated)


class _Walk:
    def __init__(
        self,
        module: GraphModule,
        emitter_for: EmitterChoice,
        source_line: Callable[[Node], str],
        compile_body: Callable[[GraphModule], Body],
    ) -> None:
        self._module, self._source_line, self._compile_body = module, source_line, functools.cache(compile_body)
        self._b, self._sizes = Builder(emitter_for), Sizes(module.graph)
        self._boundary = Boundary(self._b)
        self._constants: dict[Value | Host, External] = {}
        self._lowered: dict[Node, Any] = {}  # A view, a host, an index, or a list or dict of those.
        self._written_back = written_back_nodes(module.graph)
        self._read_by_kernels = read_by_kernels(module.graph)
        self._observed = observed_storages(module.graph)

    def run(self, donated: Collection[int]) -> tuple[Program, list[Any]]:
        graph = self._module.graph
        placeholders = graph.find_nodes(op="placeholder")
        symbols = self._sizes.bind([((place,), values_of(node)) for place, node in enumerate(placeholders)])
        inputs = tuple(map(self._input, placeholders))
        for node in _arithmetic_first(graph):
            if node.op in ("call_function", "call_method", "get_attr"):
                self._b.begin(node.name, Origin(_operator_name(node), self._source_line(node)), [])
                self._b.is_written_back = node in self._written_back
                self._b.is_read_by_kernels = node in self._read_by_kernels
                self._lowered[node] = self._constant(node) if node.op == "get_attr" else self._lower(node)
        returned = list(flatten(graph.output_node().args))
        self._b.begin("output", self._b.origin, [])
        outputs = self._boundary.outputs(returned, list(map_arg(returned, self._operand)))
        program = Program(
            inputs=inputs,
            symbols=symbols,
            constants=self._constants,
            nodes=tuple(self._b.nodes),
            obligations=self._boundary.obligations,
            outputs=self._b.externals.as_data(outputs),
            donated=self._boundary.spare([inputs[place] for place in donated]),
        )
        return program, self._b.externals.objects

    def _input(self, node: Node) -> View | Host:
        example = values_of(node)
        if not is_plain(example) or is_token(node):
            host = Host(node.name)
            self._lowered[node] = self._sizes.index(example) if isinstance(example, torch.SymInt) else host
            return host
        view = self._lowered[node] = whole_view(node.name, example, self._sizes.layout(example))
        self._boundary.given[view.value] = storage_key(example)
        return view

    def _constant(self, node: Node) -> View | Host:
        constant = self._attribute(node)
        if _is_stored_as_seen(constant):
            view = whole_view(node.name, constant, self._sizes.layout(constant))
            self._boundary.given[view.value] = None
            self._constants[view.value] = self._b.externals.add(constant)
            return view
        host = Host(node.name)
        self._constants[host] = self._b.externals.add(constant)
        return host

    def _attribute(self, node: Node) -> Any:
        return operator.attrgetter(str(node.target))(self._module)

    def _operand(self, node: Node) -> Any:
        item = self._lowered[node]
        return self._boundary.current(node, item) if isinstance(item, View) else item

    def _rule_operand(self, node: Node) -> Any:
        item, example = self._operand(node), values_of(node)
        is_huge = isinstance(example, torch.SymInt) and self._sizes.may_need_65_bits(example)
        require(not is_huge, "an integer may not fit in 64 bits")
        if not isinstance(item, Host):
            return item
        require(type(example) in NUMBER_TYPES)
        return (
            self._sizes.index(example)
            if isinstance(example, torch.SymInt)
            else Number(item, NUMBER_TYPES[type(example)])
        )

    def _lower(self, node: Node) -> Any:
        if node.target is operator.getitem:
            parts: Any = map_arg(node.args, self._operand)
            if isinstance(parts[0], list | dict):
                return operator.getitem(*parts)
        if node.target is aten.copy_.default:
            target, source = node.args[:2]
            assert isinstance(target, Node) and isinstance(source, Node)
            if isinstance(self._lowered[target], View) and isinstance(self._operand(source), View):
                self._boundary.update_input(self._lowered[target], self._operand(source))
                return self._lowered[target]
        for way in (self._as_index, self._as_view, self._by_rule, self._in_place):
            mark = len(self._b.nodes)
            try:
                return way(node)
            except (Decline, UnknownSize) as refusal:
                del self._b.nodes[mark:]
                if way == self._by_rule:
                    self._b.declined = str(refusal) if isinstance(refusal, Decline) else UNKNOWN_SIZE
        return self._as_call(node)

    def _as_index(self, node: Node) -> Index:
        require(isinstance(values_of(node), torch.SymInt) or node.target in SIZE_QUERIES)
        # A number that was read from data stays a host, so that the assertions about it test the real thing.
        require(node.target in SIZE_QUERIES or all(isinstance(self._operand(n), Index) for n in node.all_input_nodes))
        require(node.target in SIZE_QUERIES or not isinstance(node.target, Operator | HigherOrderOperator))
        return (self._sizes.index if node.target in SIZE_QUERIES else self._sizes.exact_index)(values_of(node))

    def _as_view(self, node: Node) -> Any:
        source = node.args[0] if is_view(node) else None
        require(isinstance(source, Node) and isinstance(self._operand(source), View) and values_of(source) is not None)
        assert isinstance(source, Node)
        return view_of(self._sizes, self._operand(source), values_of(source), values_of(node))

    def _by_rule(self, node: Node) -> Any:
        b, result = self._b, values_of(node)
        rule = rule_for(node, b.emitter_for)
        if not rule and node.target not in VIEW_SCATTERS:
            raise Decline(why_no_rule(node))
        assert isinstance(node.target, Operator)
        examples = list(result) if isinstance(result, list | tuple) else [result]
        names = [node.name] if len(examples) == 1 else [f"{node.name}.{place}" for place in range(len(examples))]
        b.results = [None if each is None else self._fresh(name, each) for name, each in zip(names, examples)]
        require(b.out.layout.numel != 0, "its result is empty")
        args, kwargs = bind_arguments(node.target, *map_arg((node.args, node.kwargs), self._rule_operand))
        made: Any
        if not rule:
            made = scatter_to_view(b, self._sizes, node, args[0], args[1], args[2:])
        elif isinstance(source := next(iter(node.args), None), Node) and _is_literal(node, source):
            made = literal(b, self._attribute(source))
        else:
            made = rule(b, *args, **kwargs)
        pairs = zip(made if isinstance(made, list | tuple) else [made], b.results, strict=True)
        views = [wanted and self._finish(each, wanted.value) for each, wanted in pairs]
        return views if isinstance(result, list | tuple) else views[0]

    def _fresh(self, name: str, example: torch.Tensor) -> View:
        require(_is_stored_as_seen(example))
        self._require_unobserved_surroundings(example)
        return whole_view(name, example, self._sizes.layout(example))

    def _require_unobserved_surroundings(self, example: torch.Tensor) -> None:
        """Declines a scatter whose storage is observed outside the result's own elements.

        Eager's result has a copy of all its input's storage around it, but a value holds only its own elements.
        """
        if storage_key(example) in self._observed:
            layout = self._sizes.layout(example)
            size = self._sizes.index(example.untyped_storage().nbytes())
            is_whole = layout.numel == 0 or (layout.is_dense and size == layout.numel * example.itemsize)
            require(is_whole, "the storage around its result is read too")

    def _finish(self, made: Expr | Over | View, value: Value) -> View:
        if value.layout.numel == 0:
            return self._b.allocate(value).whole()
        return as_traced(self._b, made, value) if isinstance(made, View) else self._b.define(value, made)

    def _in_place(self, node: Node) -> Any:
        for example in tensors_in(values_of(node)):
            require(is_plain(example))
            self._require_unobserved_surroundings(example)
        args, kwargs = made_safe(node, *map_arg((node.args, node.kwargs), self._operand))
        return lower_in_place(self._b, self._sizes, node, args, dict(kwargs))

    def _as_call(self, node: Node) -> Any:
        function: Any = node.target if node.op == "call_function" else call_method
        operand = self._operand
        if isinstance(function, HigherOrderOperator) and _has_compiled_bodies(function.name(), node):
            function, operand = CONTROL_FLOW[function.name()], self._compiled_operand
        arguments = with_real_offsets(
            self._b, self._sizes, node, made_safe(node, *map_arg((node.args, node.kwargs), operand))
        )
        if function is call_method:
            arguments = (node.target, *arguments[0]), arguments[1]
        return call(self._b, self._sizes, node, function, self._seen_through(arguments, function), values_of(node))

    def _compiled_operand(self, node: Node) -> Any:
        if node.op != "get_attr" or not isinstance(body := self._attribute(node), GraphModule):
            return self._operand(node)
        host = Host(f"{node.name}.compiled")
        self._constants[host] = self._b.externals.add(self._compile_body(body))
        return host

    def _seen_through(self, arguments: Any, function: Any) -> Any:
        """The arguments without the copies that only give them the traced strides, since ATen's operators take any."""
        if not isinstance(function, Operator) or function.namespace != "aten" or function.is_view:
            return arguments
        if function.overloadpacket.__name__.startswith("as_strided") or function in VIEW_SCATTERS:
            return arguments
        behind = self._b.history.behind_stand_ins
        return torch.fx.node.map_aggregate(arguments, lambda item: behind(item) if isinstance(item, View) else item)


def _arithmetic_first(graph: Graph) -> list[Node]:
    """The nodes, starting with arithmetic on integer inputs. Nothing fuses across what Python computes."""
    early: set[Node] = set()
    for node in graph.nodes:
        is_operator = isinstance(node.target, Operator | HigherOrderOperator)
        if isinstance(values_of(node), torch.SymInt) and not is_operator and early.issuperset(node.all_input_nodes):
            early.add(node)
    return sorted(graph.nodes, key=lambda node: node not in early)


def _is_stored_as_seen(item: Any) -> bool:
    return is_plain(item) and not item.is_conj() and not item.is_neg()


def _is_literal(node: Node, source: Node) -> bool:
    return node.target is aten.lift_fresh_copy.default and source.op == "get_attr" and values_of(node).numel() == 1


def _operator_name(node: Node) -> str:
    if isinstance(node.target, Operator | str):
        return str(node.target)
    wrapped = node.args[int(node.target is with_effects)] if node.args else None
    return str(wrapped) if isinstance(wrapped, Operator) else getattr(node.target, "__name__", repr(node.target))


def _has_compiled_bodies(name: str, node: Node) -> bool:
    """Whether a higher-order operator runs as one of our loops or branches. Only torch can stack no rows."""
    if name not in CONTROL_FLOW or node.kwargs:
        return False
    rows = values_of(node.args[-2]) if name in ("scan", "map_impl") else None
    return rows is None or (bool(rows) and statically_known_true(rows[0].shape[0] > 0))
