"""The graph cache, and artifacts."""
