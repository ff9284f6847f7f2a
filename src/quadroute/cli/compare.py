"""`quadroute compare`."""

from typing import Annotated

from typer import BadParameter, Option

from quadroute.cli import options
from quadroute.cli.start_up import quick_imports
from quadroute.experiments.settings import DEFAULT_ROUTERS, Settings


def command(
    text: options.Text = None,
    valid: options.Valid = None,
    test: options.Test = None,
    routers: Annotated[str, Option(help=f"Comma-separated: {options.ROUTER_NAMES}.")] = DEFAULT_ROUTERS,
    experts: options.Experts = Settings.experts,
    top_k: options.TopK = Settings.top_k,
    steps: options.Steps = Settings.steps,
    size: options.Size = Settings.size,
    batch: options.Batch = Settings.batch,
    lr: Annotated[str, Option(help="Comma-separated learning rates; each router is shown at its best.")] = "",
    seeds: Annotated[int, Option(help="Runs for each router and learning rate.")] = 1,
    refit: Annotated[
        str, Option(help="How learned routers are refitted: columns, groups or none.")
    ] = Settings.refit,
    refit_every: options.RefitEvery = Settings.refit_every,
    precision: options.Precision = Settings.precision,
    device: options.Device = "auto",
    cuda_graph: options.CudaGraph = False,
    out: options.Out = None,
    resume: options.Resume = False,
) -> None:
    """Train one small Transformer with each router, and compare them."""
    arguments = {**locals(), "lr": _rates(lr)}
    with quick_imports():
        from quadroute.commands.compare import compare
        from quadroute.report.comparison import print_comparison

    comparison = compare(**arguments)
    print_comparison(comparison.runs, comparison.folder)


def _rates(text: str) -> list[float]:
    try:
        return [float(rate) for rate in text.split(",") if rate.strip()]
    except ValueError:
        raise BadParameter(f"{text!r} is not numbers with commas between", param_hint="--lr") from None
