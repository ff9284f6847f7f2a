from .training.swap import load_swapped, swap_routers
from .training.swap_trainer import BalanceCallback

__all__ = ["BalanceCallback", "load_swapped", "swap_routers"]
