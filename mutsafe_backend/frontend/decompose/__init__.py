"""Stage 4: decompose one AOT graph, after the cut."""
