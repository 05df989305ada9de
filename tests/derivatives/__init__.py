"""Second and higher derivatives, forward mode and batched gradients."""
