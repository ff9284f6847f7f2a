"""Mixture-of-experts routing for PyTorch. The public names, in `__init__.pyi`, load on first use."""

from lazy_loader import attach_stub

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = attach_stub(__name__, __file__)
