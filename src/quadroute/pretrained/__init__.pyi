from .swap import load_swapped, swap_routers
from .swap_trainer import BalanceCallback

__all__ = ["BalanceCallback", "load_swapped", "swap_routers"]
