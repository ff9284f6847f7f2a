"""Find a good layout for one layer. A layout is the expert in each slot, (ranks, slots)."""
