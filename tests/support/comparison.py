"""Compares two trees of results in everything that a caller can see."""

import collections

import torch
from torch.utils._pytree import keystr, tree_flatten_with_path

_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 3e-2, torch.float64: 1e-9}


def assert_same(expected, actual, *, tolerance=None):
    found = difference(expected, actual, tolerance=tolerance)
    assert found is None, found


def difference(expected, actual, *, tolerance=None):
    """The first way in which `actual` can be told from `expected`, or None."""
    wanted, got = _leaves(expected), _leaves(actual)
    if list(wanted) != list(got):
        return f"structure: eager {list(wanted)}, compiled {list(got)}"
    for path in wanted:
        if found := _leaf_difference(wanted[path], got[path], tolerance):
            return f"result{path}: {found}"
    if _sharing(wanted) != _sharing(got):
        return f"shared storage: eager {_sharing(wanted)}, compiled {_sharing(got)}"
    return None


def _leaves(tree):
    return {keystr(path): leaf for path, leaf in tree_flatten_with_path(tree)[0]}


def _leaf_difference(wanted, got, tolerance):
    if not (isinstance(wanted, torch.Tensor) and isinstance(got, torch.Tensor)):
        return None if type(wanted) is type(got) and wanted == got else f"eager {wanted!r}, compiled {got!r}"
    if not (wanted.is_floating_point() or wanted.is_complex()):
        tolerance = 0
    elif tolerance is None:
        tolerance = _TOLERANCES.get(wanted.dtype, 1e-4)
    try:
        torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
    except AssertionError as error:
        return " ".join(str(error).split()) + _first_elements(wanted, got)
    if wanted.requires_grad != got.requires_grad:
        return f"requires_grad: eager {wanted.requires_grad}, compiled {got.requires_grad}"
    if _has_memory(wanted) and _layout(wanted) != _layout(got):
        return f"strides and storage offset: eager {_layout(wanted)}, compiled {_layout(got)}"
    return None


def _first_elements(wanted, got):
    """Some of the numbers themselves, since a failure on a GPU may have to be understood without one."""
    if not (_has_memory(wanted) and _has_memory(got)):
        return ""
    wanted, got = (tensor.detach().flatten()[:12].resolve_conj().resolve_neg().tolist() for tensor in (wanted, got))
    return f"\nfirst elements in eager: {wanted}\nfirst elements compiled: {got}"


def _has_memory(leaf):
    return isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and leaf.numel() > 0


def _layout(tensor):
    """The stride of a dimension of size one addresses nothing, and eager itself is not consistent about it."""
    return [
        stride if size > 1 else None for stride, size in zip(tensor.stride(), tensor.shape)
    ], tensor.storage_offset()


def _sharing(leaves):
    groups = collections.defaultdict(list)
    for path, leaf in leaves.items():
        if _has_memory(leaf):
            groups[leaf.untyped_storage().data_ptr()].append(path)
    return sorted(group for group in groups.values() if len(group) > 1)
