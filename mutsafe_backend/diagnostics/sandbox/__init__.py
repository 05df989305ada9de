"""Runs a call on copies of its tensors and compares the outcomes. `audit`, `explain` and `verify` share it."""
