"""The commands as Python calls: each runs its job, then writes the results and the report."""
