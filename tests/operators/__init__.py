"""PyTorch's own operator samples, against eager. `python -m tests.operators` runs all of them."""
