"""Stores compiled graphs, so that another process skips the ten stages.

- `key` describes a graph and its inputs, and `environment` all else that compiling it has read.
- `graph_cache` looks a graph up, and compiles and stores it on a miss. `entries` is what it stores, `pickling` turns
  that into bytes, and `shelves` keeps them.
- `artifact` is what `aot_compile` saves: the same entries, and the graph itself, in the form of `graph_data`.
"""
