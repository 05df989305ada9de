"""The loop IR: indices, layouts, scalar expressions, programs, kernels and plans.

This package imports nothing else of mutsafe.
"""
