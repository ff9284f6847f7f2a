"""Balance updates under transformers' Trainer."""

from typing import Any

from transformers import TrainerCallback

from quadroute.routers.updates import update_balance


class BalanceCallback(TrainerCallback):
    """Calls `update_balance` after each optimiser step."""

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        update_balance(kwargs["model"])
