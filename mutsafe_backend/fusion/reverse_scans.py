"""Running a scan's loop backwards where its readers do. The gradient of a scan is a scan between two flips."""

from collections import defaultdict
from dataclasses import replace

from ..ir.index import Index, stride_along, variables
from ..ir.program import Node, Program
from ..ir.statements import Define, Statement
from ..ir.values import Value
from ..machine import Machines
from .loops import substituted


def reverse_scans(program: Program, machines: Machines) -> Program:
    """Makes a scan store each element in the iteration in which its readers load it, so that they can fuse."""
    strides: defaultdict[Value, list[set[Index | None]]] = defaultdict(list)  # For each load, along each of its loops.
    scans = {node.result for node in program.nodes if isinstance(node, Define) and node.scanned}
    for load in (load for node in program.nodes if scans and isinstance(node, Statement) for load in node.loads):
        if load.value in scans:
            strides[load.value].append({stride_along(load.address, var) for var in variables(load.address)})

    def oriented(node: Node) -> Node:
        if not isinstance(node, Define) or node.result not in strides:
            return node
        (var,) = node.scanned
        backwards = -(stride_along(node.address, var) or 0)
        is_read_backwards = all(backwards in each for each in strides[node.result])
        return substituted([node], {var: var.extent - 1 - var})[0] if is_read_backwards else node

    return replace(program, nodes=tuple(map(oriented, program.nodes)))
