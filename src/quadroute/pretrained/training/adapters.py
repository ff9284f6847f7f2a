"""Make swapped routers part of a PEFT adapter, so that they train, and are saved with their balance."""

from typing import Any

from peft.utils import ModulesToSaveWrapper
from torch import nn

from quadroute.pretrained.training.gate import SwappedGate


def add_routers_to_adapters(model: nn.Module, configs: dict[str, Any]) -> None:
    """Do what `modules_to_save` does, for each adapter in training that leaves the routers out.

    Otherwise a new router would stay random, and its balance would move and not be saved.
    """
    for adapter, config in configs.items():
        _unwrap_inner_routers(model, config)
        if config.inference_mode:
            continue
        for path, gate in _gates_outside_adapters(model):
            gate.router = ModulesToSaveWrapper(gate.router, adapter).train(gate.training)
            gate.router.set_adapter(adapter)
            name = path.rpartition(".")[2] + ".router"
            if name not in (config.modules_to_save or ()):
                config.modules_to_save = [*(config.modules_to_save or ()), name]


def _gates_outside_adapters(model: nn.Module) -> list[tuple[str, Any]]:
    modules = list(model.named_modules())
    wrapped = tuple(f"{path}." for path, module in modules if isinstance(module, ModulesToSaveWrapper))
    gates = [(path, module) for path, module in modules if isinstance(module, SwappedGate)]
    return [(path, gate) for path, gate in gates if not f"{path}.router.".startswith(wrapped)]


def _unwrap_inner_routers(model: nn.Module, config: Any) -> None:
    """Where the gate is itself called `router`, that name makes PEFT wrap it and then the router in it.

    The second wrapper is never called, and freezes the router that is.
    """
    for module in list(model.modules()):
        if isinstance(module, ModulesToSaveWrapper) and "router" in dict(module.named_children()):
            del module.router
            module.set_adapter(module.active_adapters, inference_mode=config.inference_mode)
