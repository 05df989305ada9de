"""Faults of the machine, and what must hold over many calls."""
