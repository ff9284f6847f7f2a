"""Make a smaller stock checkpoint. `pipeline.py` is the whole method, from top to bottom."""
