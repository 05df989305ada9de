"""Shows that torch still has each quirk in the table."""
