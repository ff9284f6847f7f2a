"""`quadroute shrink`."""

from pathlib import Path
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
from quadroute.cli.options import Column, Device
from quadroute.pretrained.defaults import RANDOM_SHARE, SHRINK_TOKENS


def command(
    model: Model,
    more_text: MoreText = None,
    text: Text = None,
    column: Column = None,
    keep_experts: Annotated[int | None, Option(help="Experts left in each layer: a smaller model.")] = None,
    top_k: Annotated[int | None, Option(help="Experts for each token: a faster model.")] = None,
    ranks: Ranks = None,
    tokens: Annotated[int, Option(help="Calibration tokens; more is better and slower.")] = SHRINK_TOKENS,
    random_share: Annotated[
        float, Option(help="Random tokens added for each one of text, to protect what the text does not use.")
    ] = RANDOM_SHARE,
    seed: Seed = 0,
    revision: Revision = None,
    device: Device = "auto",
    dry_run: Annotated[bool, Option("--dry-run", help="Print sizes and needs, and write nothing.")] = False,
    out: Annotated[Path | None, Option(help="A new or empty folder for the checkpoint.")] = None,
) -> None:
    """Make a pretrained MoE smaller or faster, without retraining.

    With no --text, it calibrates on text sampled from the model. Repeat an interrupted command to resume it.
    """
    with streaming_imports():
        from quadroute.commands.shrink import shrink
        from quadroute.report.shrinking import notes, outcome_tables, size_table

    result = shrink(
        model,
        all_text(text, more_text),
        out=out,
        keep_experts=keep_experts,
        top_k=top_k,
        ranks=ranks,
        column=column,
        tokens=tokens,
        random_share=random_share,
        seed=seed,
        revision=revision,
        device=device,
        dry_run=dry_run,
    )
    tables = [size_table(result), *(outcome_tables(result.outcome) if result.outcome else [])]
    show(tables, notes(result), None if dry_run else result.folder)
