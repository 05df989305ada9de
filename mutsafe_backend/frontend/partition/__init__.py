"""Stage 3: cut the joint graph into forward and backward."""
