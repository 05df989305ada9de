"""Small programs, each standing for a kind of fault, run eagerly and compiled. See tests/support/differential.py."""
