"""Recognises the writes whose eager result depends on the order in which elements are visited."""

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


class UndefinedResult(Exception):
    pass


class RefuseUndefined(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator._schema.is_mutable and torch.Tag.inplace_view not in operator.tags:
            _check_write(operator, args, kwargs)
        return operator(*args, **kwargs)


def overlap(first, second):
    if first.untyped_storage().data_ptr() != second.untyped_storage().data_ptr():
        return False
    return bool((_bytes_of(first) & _bytes_of(second)).any())


def _check_write(operator, args, kwargs):
    operands = []  # (tensor, its position in a list, whether it is written)
    for position, parameter in enumerate(operator._schema.arguments):
        value = args[position] if position < len(args) else kwargs.get(parameter.name)
        written = bool(parameter.alias_info and parameter.alias_info.is_write)
        for slot, tensor in enumerate(value if isinstance(value, list | tuple) else [value]):
            if isinstance(tensor, torch.Tensor):
                operands.append((tensor, slot, written))
    foreach = operator.__name__.startswith("_foreach")
    elementwise = foreach or torch.Tag.pointwise in operator.tags or operator is aten.copy_.default
    for number, (target, slot, written) in enumerate(operands):
        if not written:
            continue
        if operator not in (aten.fill_.Scalar, aten.zero_.default) and _overlaps_itself(target):
            raise UndefinedResult(f"{operator} writes an element twice")
        if operator.namespace != "aten":
            continue  # The prelude's operators read first, and then write one argument after another.
        for other, other_slot, _ in operands[:number] + operands[number + 1 :]:
            in_step = elementwise and slot == other_slot and _layout(target) == _layout(other)
            if not in_step and overlap(target, other):
                raise UndefinedResult(f"{operator} writes memory that it also uses for other elements")


def _layout(tensor):
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def _overlaps_itself(tensor):
    return not tensor.is_contiguous() and _bytes_of(tensor).sum() < tensor.numel() * tensor.element_size()


def _bytes_of(tensor):
    """A mask over the tensor's storage."""
    width = tensor.element_size()
    mask = np.zeros(tensor.untyped_storage().nbytes(), dtype=bool)
    strides = [stride * width for stride in tensor.stride()]
    start = mask[tensor.storage_offset() * width :]
    np.lib.stride_tricks.as_strided(start, (*tensor.shape, width), (*strides, 1)).fill(True)
    return mask
