"""The tokens that a model is measured and repaired on."""
