"""`explain`: a report on what one call compiles to."""
