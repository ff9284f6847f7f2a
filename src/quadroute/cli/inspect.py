"""`quadroute inspect`."""

from typing import Annotated

from typer import Option

from quadroute.cli.model_options import (
    Model,
    MoreText,
    Ranks,
    Revision,
    Seed,
    Text,
    all_text,
    show,
    streaming_imports,
)
from quadroute.cli.options import Column, Device, Out
from quadroute.pretrained.defaults import INSPECT_TOKENS


def command(
    model: Model,
    more_text: MoreText = None,
    text: Text = None,
    column: Column = None,
    ranks: Ranks = None,
    tokens: Annotated[int, Option(help="Tokens to route.")] = INSPECT_TOKENS,
    seed: Seed = 0,
    revision: Revision = None,
    device: Device = "auto",
    out: Out = None,
) -> None:
    """Show how a pretrained MoE routes, and what shrinking would cost.

    With no --text, it routes text sampled from the model.
    """
    with streaming_imports():
        from quadroute.commands.inspect import inspect
        from quadroute.report.inspection import budget_table, layer_table

    files = all_text(text, more_text)
    result = inspect(
        model,
        files,
        ranks=ranks,
        column=column,
        tokens=tokens,
        seed=seed,
        revision=revision,
        device=device,
        out=out,
    )
    show([layer_table(result), budget_table(result)], [], result.folder)
