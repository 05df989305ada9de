"""Stage 10: deciding how each kernel is computed, as named rewrites of its loops.

`plain` builds a kernel's loops. `cpu/` and `gpu/` each choose a list of rewrites, from their own and from
those that both share: `offsets`, `online_softmax`, `hoisting` and `monoids`. A rewrite is a function from
one `Schedule` to another, which keeps the order that `Kernel` promises.
"""
