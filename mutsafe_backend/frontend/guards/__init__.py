"""The checks that run on every call, and the recompilation that follows when one fails."""
