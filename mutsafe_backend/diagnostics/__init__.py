"""Tools that show what was compiled (`explain`) and find what was miscompiled (`audit`, `verify`)."""
