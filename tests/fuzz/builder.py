"""Grows a function one statement at a time, running each eagerly to learn what may come next."""

import torch

from . import prelude
from .undefined import RefuseUndefined, UndefinedResult

# What eager raises on a statement that makes no sense for its operands.
EAGER_REFUSALS = (RuntimeError, IndexError, ValueError, UserWarning, UndefinedResult)
_LARGEST_VALUE = 4096  # Sums and products of such values are still exact in float32.
_LARGEST_SIZE = 400_000


class Unsuitable(Exception):
    """The function so far has no operands for the statement that was drawn."""


class Unrepeatable(Exception):
    """Eager took the statements one by one, with the checks between them, and refuses them in one go."""


class Draw:
    """Choices from a `random.Random`, or from the one that Hypothesis controls. Earlier options are simpler."""

    def __init__(self, random):
        self.between = random.randint

    def one_of(self, *options):
        if not options:
            raise Unsuitable
        return options[self.between(0, len(options) - 1)]

    def weighted(self, weights):
        return self.one_of(*(option for option, weight in weights.items() for _ in range(weight)))

    def chance(self, percent):
        return self.between(0, 99) >= 100 - percent


class Builder(Draw):
    def __init__(self, random, call, names):
        super().__init__(random)
        self.statements = []
        self.names = list(names)
        self.largest_value = 1.0
        self._call = call
        self._rounded = self._shows_bits = False
        self._replay()

    def __getitem__(self, expression):
        """The value of a name, or of an expression that writes nothing."""
        return self._scope[expression] if expression in self._scope else eval(expression, self._scope)

    def tensor(self, condition=lambda tensor: True):
        """The name of a tensor of numbers; the newest is favoured, so that chains grow long."""
        names = [name for name in self.names if self[name].dtype != torch.bool and condition(self[name])]
        return self.one_of(*names, *names[-1:])

    def dimension(self, name, at_least=2):
        return self.one_of(*(d for d, size in enumerate(self[name].shape) if size >= at_least))

    def like(self, name):
        """The name of a tensor with the same shape and dtype, which may be the same tensor."""
        model = self[name]
        return self.tensor(lambda tensor: tensor.shape == model.shape and tensor.dtype == model.dtype)

    def operand(self, expression):
        """The name of a tensor that broadcasts to the shape of `expression`."""
        shape = self[expression].shape
        return self.tensor(
            lambda tensor: (
                tensor.dim() <= len(shape) and all(a in (1, b) for a, b in zip(tensor.shape[::-1], shape[::-1]))
            )
        )

    def define(self, expression):
        return f"{self._next_name()} = {expression}"

    def rounds(self, expression):
        """Mark an expression whose last bits depend on how it is computed."""
        if self._shows_bits:
            raise Unsuitable
        self._rounded = True
        return expression

    def jumps(self, expression):
        """Mark an expression whose value or gradient is discontinuous, and would blow a rounding error up."""
        if self._rounded:
            raise Unsuitable
        return expression

    def shows_bits(self, expression):
        """Mark a view of another dtype, through which a later rounding error would be visible too."""
        self.jumps(expression)
        self._shows_bits = True
        return expression

    def attempt(self, statement):
        """Append the statement if eager runs it, forward and backward, to a defined result of modest size."""
        name = self._next_name()
        try:
            with RefuseUndefined():
                exec(statement, self._scope)
            names = [*self.names, name] if name in self._scope else self.names
            largest = self._check([self[name] for name in names])
        except (*EAGER_REFUSALS, Unsuitable):
            self._replay()
            return False
        self.statements.append(statement)
        self.names = names
        self.largest_value = max(self.largest_value, largest)
        return True

    def _next_name(self):
        return f"t{len(self.statements)}"

    def _check(self, tensors):
        if not all(0 < tensor.numel() <= _LARGEST_SIZE and tensor.dim() <= 4 for tensor in tensors):
            raise Unsuitable
        inexact = (tensor for tensor in tensors if tensor.is_floating_point() or tensor.is_complex())
        magnitudes = [tensor.detach().abs().max().item() for tensor in inexact]
        if not all(magnitude <= _LARGEST_VALUE for magnitude in magnitudes):
            raise Unsuitable
        if tracked := [tensor for tensor in tensors if tensor.requires_grad]:
            torch.autograd.backward([tensor.sum().real for tensor in tracked], retain_graph=True)
        return max(magnitudes, default=0)

    def _replay(self):
        self._scope = dict(vars(prelude))
        definitions = [f"{name} = {expression}" for name, expression in (*self._call.buffers, *self._call.arguments)]
        try:
            exec("\n".join(definitions + self.statements), self._scope)
        except EAGER_REFUSALS as error:
            raise Unrepeatable from error
