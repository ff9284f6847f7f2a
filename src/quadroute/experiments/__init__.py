"""A small language model and classifier, their trainer, and the optimisers that rival the solver."""
