"""Nonnegative and simplex-constrained quadratic programs, solved exactly and certified.

Start at `api.py` for the calls, and at `plan.py` for which method a call takes. Names load on first use, so
that a kernel can be imported without torch.
"""

from lazy_loader import attach_stub

__getattr__, __dir__, __all__ = attach_stub(__name__, __file__)
