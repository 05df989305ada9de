"""Random programs that view and mutate, each compared with eager. `python -m tests.fuzz --help` runs many."""
