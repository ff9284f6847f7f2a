"""Latin routing: the table from a token to its candidate experts, and the router that scores them."""
