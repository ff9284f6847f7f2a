"""Gradients through a solve, taken at the solution."""
