"""Fusion and storage assignment, through the whole backend."""
