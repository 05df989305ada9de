"""Tests of CUDA tensors, on a GPU or under the stub CUDA library."""
