"""Hugging Face mixtures of experts. Public names load on first use, as transformers is slow to import."""

from lazy_loader import attach_stub

__getattr__, __dir__, __all__ = attach_stub(__name__, __file__)
