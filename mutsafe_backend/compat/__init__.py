"""Every private torch or Triton import, and every difference between their versions."""
