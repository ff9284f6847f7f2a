"""Methods that factor the matrix."""
