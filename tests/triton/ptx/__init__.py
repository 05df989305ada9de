"""A simulator for the PTX that Triton makes of a kernel, written from NVIDIA's description of the instructions.

Unlike Triton's interpreter it sees what the compiler did: which thread holds which element, wide accesses,
shared memory, barriers and libdevice. `parser` reads the text, `warps` runs it, `instructions` and `arithmetic`
say what each instruction does, and `memory` judges each access.
"""
