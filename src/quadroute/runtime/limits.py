"""Limits that several layers enforce, in a module that imports nothing."""

MAX_EXPERTS = 1024
MAX_SEED = 2**24
