"""`quadroute evaluate`."""

from typing import Annotated

from typer import Option

from quadroute.cli.model_options import (
    Model,
    MoreText,
    Revision,
    Seed,
    Text,
    all_text,
    show,
    streaming_imports,
)
from quadroute.cli.options import Column, Device, Out
from quadroute.pretrained.defaults import EVALUATE_TOKENS


def command(
    original: Model,
    candidate: Model,
    more_text: MoreText = None,
    text: Text = None,
    column: Column = None,
    tokens: Annotated[int, Option(help="Tokens to draw from each file.")] = EVALUATE_TOKENS,
    seed: Seed = 0,
    revision: Revision = None,
    candidate_revision: Annotated[str | None, Option(help="The same, for the candidate.")] = None,
    device: Device = "auto",
    out: Out = None,
) -> None:
    """Compare two checkpoints' predictions on the same text."""
    with streaming_imports():
        from quadroute.commands.evaluate import evaluate
        from quadroute.report.evaluation import quality_table

    files = all_text(text, more_text)
    result = evaluate(
        original,
        candidate,
        files,
        column=column,
        tokens=tokens,
        seed=seed,
        revision=revision,
        candidate_revision=candidate_revision,
        device=device,
        out=out,
    )
    show([quality_table(result.files)], [], result.folder)
