"""The GPU path: the CPU kernel's method in Triton, for bounds and the simplex."""
