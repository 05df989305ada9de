"""Stages 1 to 5, on FX graphs: admit, trace, partition, decompose and check."""
