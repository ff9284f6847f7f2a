"""Routers: each maps tokens to experts and weights."""
