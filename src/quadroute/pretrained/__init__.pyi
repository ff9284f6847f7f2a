from .training.callback import BalanceCallback
from .training.swap import load_swapped, swap_routers

__all__ = ["BalanceCallback", "load_swapped", "swap_routers"]
