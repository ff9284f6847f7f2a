"""Seats: a fixed capacity for each expert, with no token dropped. Any router can take them."""
