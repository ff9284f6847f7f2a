"""Even load and bounded memory for mixture-of-experts models. The names in `__init__.pyi` load lazily."""

from lazy_loader import attach_stub

__version__ = "0.2.0"
__getattr__, __dir__, __all__ = attach_stub(__name__, __file__)
