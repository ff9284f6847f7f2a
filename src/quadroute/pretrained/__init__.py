"""Hugging Face mixtures of experts. Public names load on first use, as transformers is slow to import."""

from importlib import import_module

_HOMES = {"swap_routers": "swap", "load_swapped": "swap", "BalanceCallback": "swap_trainer"}

__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(_HOMES)
