from .training.swap import load_swapped, swap_routers
from .training.callback import BalanceCallback

__all__ = ["BalanceCallback", "load_swapped", "swap_routers"]
