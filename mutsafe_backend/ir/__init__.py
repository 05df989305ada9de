"""The IR: indices, layouts and scalar expressions; programs, kernels and plans; and a kernel's scheduled loops.

This package imports nothing else of mutsafe.
"""
