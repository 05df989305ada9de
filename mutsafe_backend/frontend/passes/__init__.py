"""Rewrites and checks of whole FX graphs. Stage 5, the mutation check, is one."""
