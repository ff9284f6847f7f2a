"""The compiled CPU path: a primal active-set method on a tableau kept in product form."""
