"""A shorthand for writing small plans by hand."""

import torch

from mutsafe_backend.bufferize import place_lifetimes
from mutsafe_backend.ir.expr import TRUE, Load
from mutsafe_backend.ir.index import Var
from mutsafe_backend.ir.kernel import Kernel
from mutsafe_backend.ir.layout import Layout
from mutsafe_backend.ir.plan import Batch, Buffer, Copy, Invoke, Launch, Plan
from mutsafe_backend.ir.program import Call, External, Output, Program, Returned, flatten
from mutsafe_backend.ir.statements import Define, Update
from mutsafe_backend.ir.values import Origin, Value, View

CPU = torch.device("cpu")


def tensor(name, *sizes, strides=None, dtype=torch.float32, device=CPU):
    return Value(name, dtype, device, Layout(sizes, strides) if strides else Layout.contiguous(sizes))


def like(value, name):
    return Value(name, value.dtype, value.device, value.layout)


def part(value, start, length):
    return View(value, Layout((length,), (1,), start), value.dtype)


def load(value, address, mask=TRUE, dtype=None):
    return Load(value, address, mask, dtype or value.dtype)


def origin(name):
    return Origin(f"make_{name}", f"model.py: {name} = ...")


def define(result, loops, address, body):
    return Define(loops=tuple(loops), body=body, origins=(origin(result),), result=result, address=address)


def update(result, destination, loops, address, body, **options):
    fields = {"loops": tuple(loops), "body": body, "origins": (origin(result),), "address": address}
    return Update(result=result, destination=destination, **fields, **options)


def doubled(result, source, start=0):
    """`result = source[start:start + len(result)] * 2`."""
    i = Var("i", result.layout.sizes[0])
    return define(result, [i], i * result.layout.strides[0], load(source, i + start) * 2)


def call(name, *args, returns=(), borrows=(), function="builtins.print", **options):
    items = (item.whole() if isinstance(item, Value) else item for item in returns)
    returned = tuple(Returned(item, (n,), tuple(borrows)) for n, item in enumerate(items))
    args = tuple(arg.whole() if isinstance(arg, Value) else arg for arg in args)
    return Call(function=function, args=args, returns=returned, origin=origin(name), **options)


class Sketch:
    """Each value lives in a buffer of its own, unless `shares` names the value whose buffer it uses."""

    def __init__(self, *inputs, shares=None, constants=(), symbols=()):
        self.inputs, self.constants, self.symbols = inputs, constants, symbols
        self.shares = dict(shares or {})
        self.buffers, self.nodes, self.steps = {}, [], []

    def buffer(self, value):
        first = self.shares.get(value, value)
        return self.buffers.setdefault(first, Buffer(f"buffer_{first}", first))

    def placed(self, values):
        return {value: self.buffer(value) for value in values}

    def launch(self, *statements, columns=()):
        rows = tuple(var for var in statements[0].loops if var not in columns)
        kernel = Kernel(
            name="kernel", device=CPU, parallel_axes=rows, reduction_axes=tuple(columns), statements=statements
        )
        self.nodes += statements
        self.steps.append(Batch((Launch(kernel, self.placed(kernel.values)),)))
        return self

    def batch(self, count):
        """Makes one batch of the last `count` launches."""
        self.steps[-count:] = [Batch(tuple(launch for step in self.steps[-count:] for launch in step.launches))]
        return self

    def invoke(self, call, out=False):
        items = flatten([call.operands, [returned.item for returned in call.returns]])
        self.nodes.append(call)
        self.steps.append(Invoke(call, self.placed(item.value for item in items if isinstance(item, View)), out))
        return self

    def copy(self, value, to):
        """Copies `value` to the buffer of `to`, where it lives from then on."""
        self.steps.append(Copy(value, self.buffer(value), self.buffer(to), "a test", origin("copy")))
        self.shares[value] = to
        return self

    def plan(self, *results, obligations=None, order=None, donated=(), taken=()):
        """`order` lists the numbers of the steps to run, if not all in the program's order."""
        program = Program(
            inputs=tuple(item.whole() if isinstance(item, Value) else item for item in self.inputs),
            symbols=dict.fromkeys(self.symbols, ()),
            constants={constant: External(n) for n, constant in enumerate(self.constants)},
            nodes=tuple(self.nodes),
            obligations=obligations or {},
            outputs=tuple(Output(item.whole()) if isinstance(item, Value) else item for item in results),
            donated=frozenset(donated),
        )
        entry = {value: self.buffers.setdefault(value, Buffer(f"buffer_{value}", value)) for value in program.given}
        steps = self.steps if order is None else [self.steps[number] for number in order]
        exit = self.placed(item for item in results if isinstance(item, Value))
        return place_lifetimes(Plan(program, entry, tuple(steps), exit, frozenset(map(self.buffer, taken))))
