"""Seeing what was compiled, and finding what was miscompiled."""
