"""`quadroute inspect`."""

from dataclasses import dataclass
from typing import Annotated

from typer import Option

from quadroute.cli.options import Model, ModelOptions, Ranks
from quadroute.cli.start_up import streaming_imports
from quadroute.pretrained.defaults import INSPECT_TOKENS


@dataclass(kw_only=True)
class Command(ModelOptions):
    """Show how a pretrained MoE routes, and what shrinking would cost.

    With no --text, it routes text sampled from the model.
    """

    model: Model
    ranks: Ranks = None
    tokens: Annotated[int, Option(help="Tokens to route.")] = INSPECT_TOKENS

    def run(self) -> None:
        with streaming_imports():
            from quadroute.commands.inspect import inspect
            from quadroute.report.inspection import budget_table, layer_table
            from quadroute.report.table import print_result

        result = inspect(**self.keywords())
        print_result([layer_table(result), budget_table(result)], result.folder)
