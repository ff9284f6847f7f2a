"""Methods that improve a point by products with the matrix."""
