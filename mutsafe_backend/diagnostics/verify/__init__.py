"""The `verify` option: comparing compiled calls with eager while the program runs."""
