"""Runs plans byte by byte, on tokens in place of numbers.

A token is a hash of how an element was computed, so any wrong byte that matters shows in the outcome.
A plan's meaning is its outcome on `IdealMemory`, where nothing is ever overwritten.
"""

import operator
import random
from collections import Counter, defaultdict

import torch

from mutsafe_backend.ir.expr import Const, Load, Negative, Position, Reduce, Scalar
from mutsafe_backend.ir.index import Symbol, Symbolic
from mutsafe_backend.ir.plan import Allocate, Batch, Copy, Free, Invoke
from mutsafe_backend.ir.program import Output, flatten
from mutsafe_backend.ir.statements import Check, Partial, Update
from mutsafe_backend.ir.traversal import lookups_in
from mutsafe_backend.ir.values import Host, Value, View

from .evaluation import evaluate, points
from .memories import Fault, read, read_view, write, write_view

# The orders in which iterations are tried.
ORDERS = (list, lambda items: items[::-1], lambda items: random.Random(0).sample(items, len(items)))

# Masks must come out right, since they keep loads in bounds.
_EXACT = {"and": operator.and_, "or": operator.or_, "not": operator.not_, "lt": operator.lt, "le": operator.le}


def token(*ingredients):
    """An integer that depends on all the ingredients, and is the same in every process."""
    return hash(tuple(int.from_bytes(x.encode(), "little") if isinstance(x, str) else x for x in ingredients))


def outcome(plan, memory_type, order):
    """All that the caller can see after the plan has run."""
    return _Machine(plan, memory_type, order).run()


class _Machine:
    def __init__(self, plan, memory_type, order):
        self.plan, self.order = plan, order
        self.symbols = _Defined({symbol: symbol.hint for symbol in plan.program.symbols})
        given = (*plan.program.inputs, *plan.program.constants)
        self.hosts = _Defined({item: token(item.name) for item in given if isinstance(item, Host)})
        self.memory = memory_type(plan, self.symbols)
        self.effects, self.checks = [], set()

    def run(self):
        program = self.plan.program
        for value in program.given:
            self.receive(value, self.plan.entry, token(value.name))
        self.memory.enter()
        for step in self.plan.steps:
            match step:
                case Allocate(buffer):
                    self.memory.allocate(buffer)
                case Free(items):
                    self.free(items)
                case Batch(launches):
                    for launch in self.memory.in_any_order(list(launches), self.order):
                        self.launch(launch.kernel, launch.memory)
                case Invoke(call, placement, out):
                    self.invoke(call, placement, out)
                case Copy():
                    self.memory.copy(step)
        returned = [item for item in program.results if isinstance(item, Value)]
        inputs = [value for value in program.given if value not in program.donated]
        blocks = [*map(self.memory.final_block, inputs), *map(self.memory.returned_block, returned)]
        outputs = [item.view if isinstance(item, Output) else item for item in program.outputs]
        return {
            "outputs": [self.observe(item, self.memory.returned_block) for item in outputs],
            "inputs": [block.bytes for block in blocks[: len(inputs)]],
            "aliasing": [blocks.index(block) for block in blocks],
            "effects": self.effects,
            "checks": self.checks,
            "leaks": self.memory.leaks() | (self.hosts.keys() - {*program.results, *program.constants}),
        }

    def free(self, items):
        for item in items:
            if not isinstance(item, Host):
                self.memory.free(item)
            elif self.hosts.pop(item, None) is None:
                raise Fault(f"{item} cannot be freed")

    def receive(self, value, placement, seed, lenders=(), out=False):
        block = (self.memory.block if out else self.memory.fresh_block)(value, placement)
        write_view(block, value.whole(), self.symbols, lambda n: token(seed, n))
        block.lenders = [(self.memory.block(lender, placement), lender.whole()) for lender in lenders]

    def observe(self, item, block_of):
        match item:
            case View():
                return token(*read_view(block_of(item.value), item, self.symbols))
            case Host():
                return self.hosts[item]
        return evaluate(item, self.symbols) if isinstance(item, Symbolic) else 0

    def invoke(self, call, placement, out):
        """The call scribbles on what it may write before it looks at the rest, as any function might."""
        for result, destination in call.updates.items():
            self.memory.begin_update(result, destination, placement)

        def block_of(value):
            return self.memory.block(value, placement)

        arguments = list(flatten((call.args, call.kwargs)))
        written = [item for item in arguments if isinstance(item, View) and item.value in call.updates]
        seed = token(self.plan.program.nodes.index(call))
        for seen in (written, arguments):
            seed = token(seed, *(self.observe(item, block_of) for item in seen))
            for number, view in enumerate(written):
                write_view(block_of(view.value), view, self.symbols, lambda n, key=(seed, number): token(*key, n))
        if call.ordered:
            self.effects.append(seed)
        for number, returned in enumerate(call.returns):
            match returned.item:
                case Symbol() as symbol:
                    self.symbols[symbol] = symbol.hint
                case Host() as host:
                    self.hosts[host] = token(seed, number)
        for number, returned in enumerate(call.returns):
            if isinstance(returned.item, View):
                self.receive(returned.item.value, placement, token(seed, number), returned.borrows, out)

    def launch(self, kernel, placement):
        """Promises no more order than `Kernel` does. Every column loads for itself, as on a GPU."""
        kernel = kernel.by_instance
        for store in {store.result: store for store in kernel.stores}.values():
            if isinstance(store, Update):
                self.memory.begin_update(store.result, store.destination, placement)
        blocks = {value: self.memory.block(value, placement) for value in kernel.values}
        wide = [statement for statement in kernel.statements if not set(statement.loops) <= set(kernel.parallel_axes)]
        narrow = [statement for statement in kernel.statements if statement not in wide]
        reductions = [node for node in kernel.nodes if isinstance(node, Reduce)]
        columns, partials = points(kernel.reduction_axes, self.symbols), Counter()
        rows = points(kernel.parallel_axes, self.symbols)
        delay = _Delay(kernel, rows)
        for number, row in self.order(list(enumerate(rows))):
            reduced = {}
            for node in reductions:
                terms = (_Iteration(self, blocks, row | column, reduced).value(node.body) for column in columns)
                reduced[node] = token(node.combiner, sum(terms))
            for column, statements in self.order([({}, narrow), *((column, wide) for column in columns if wide)]):
                iteration = _Iteration(self, blocks, row | column, reduced)
                for result, *store in iteration.run(self.order(statements), number, partials):
                    delay.store(row, result, store)
            delay.finish(row)


class _Delay:
    """Makes each store as early as the kernel's lag allows."""

    def __init__(self, kernel, rows):
        self.kernel, self.waiting = kernel, defaultdict(list)
        self.unfinished = Counter(map(self.height_of, rows))

    def height_of(self, row):
        return row[self.kernel.parallel_axes[0]] if self.kernel.delayed else 0

    def store(self, row, result, store):
        self.waiting[self.height_of(row)].append(store) if result in self.kernel.delayed else write(*store)

    def finish(self, row):
        self.unfinished[self.height_of(row)] -= 1
        near = range(-self.kernel.lag, self.kernel.lag + 1)
        for height in list(self.waiting):
            if not any(self.unfinished[(height + step) % len(self.unfinished)] for step in near):
                for store in self.waiting.pop(height):
                    write(*store)


class _Iteration:
    def __init__(self, machine, blocks, point, reduced):
        self.machine, self.blocks = machine, blocks
        self.at, self.known = _Defined(machine.symbols | point), dict(reduced)

    def run(self, statements, row_number, partials):
        for statement in statements:
            for root in statement.roots():
                self.value(root)
        for statement in statements:
            body = self.value(statement.body)
            if isinstance(statement, Check):
                self.machine.checks.add((statement.origin, statement.message, self.evidence(statement)))
                continue
            block, width = self.blocks[statement.result], statement.body.dtype.itemsize
            address = self.index(statement.address)
            if isinstance(statement, Partial):
                address += row_number // self.index(statement.run) * self.index(statement.result.layout.strides[0])
                partials[statement.result, address] += body
                body = partials[statement.result, address]
            elif isinstance(statement, Update):
                if not self.value(statement.mask):
                    continue
                if statement.combiner:
                    body = token(body) + read(block, address, width, self.at)
            yield statement.result, block, address, width, body

    def evidence(self, check):
        """A check may fail for any data other than what it should see."""
        return token(*(self.value(load) for load in check.loads))

    def index(self, index):
        for lookup in lookups_in(index):
            self.at[lookup] = token(self.value(lookup.source)) % evaluate(lookup.extent, self.at)
        return evaluate(index, self.at)

    def value(self, node):
        if node not in self.known:
            found = self.compute(node)
            self.known[node] = found if node.dtype != torch.bool or found in (0, 1) else found >> 7 & 1
        return self.known[node]

    def compute(self, node):
        match node:
            case Const(number):
                return token(number.hex()) if isinstance(number, float) else int(number)
            case Scalar(host):
                return self.machine.hosts[host]
            case Position(index):
                return self.index(index)
            case Negative(index):
                return self.index(index) < 0
            case Load(value, address, mask, dtype):
                return self.value(mask) and read(self.blocks[value], self.index(address), dtype.itemsize, self.at)
        args = [self.value(arg) for arg in node.args]
        if node.name == "where":
            return args[1] if args[0] else args[2]
        return _EXACT[node.name](*args) if node.name in _EXACT and node.dtype == torch.bool else token(node.name, *args)


class _Defined(dict):
    def __missing__(self, name):
        raise Fault(f"{name} is not defined")
