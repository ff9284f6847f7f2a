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
    column: options.Column = None,
    routers: Annotated[str, Option(help=f"Comma-separated: {options.ROUTER_NAMES}.")] = DEFAULT_ROUTERS,
    experts: options.Experts = Settings.experts,
    top_k: options.TopK = Settings.top_k,
    steps: options.Steps = Settings.steps,
    size: options.Size = Settings.size,
    batch: options.Batch = Settings.batch,
    lr: Annotated[str, Option(help="Comma-separated learning rates; each router is shown at its best.")] = "",
    seeds: Annotated[int, Option(help="Runs for each router and learning rate.")] = 1,
    refit: options.Refit = None,
    refit_every: options.RefitEvery = Settings.refit_every,
    precision: options.Precision = Settings.precision,
    device: options.Device = "auto",
    cuda_graph: options.CudaGraph = False,
    out: options.Out = None,
    resume: options.Resume = False,
) -> None:
    """Train one small Transformer with each router, and compare them."""
    rates = _rates(lr)
    with quick_imports():
        from quadroute.commands.compare import compare
        from quadroute.experiments.run import check_converged
        from quadroute.report.comparison import print_comparison

    comparison = compare(
        text,
        valid=valid,
        test=test,
        column=column,
        routers=routers,
        experts=experts,
        top_k=top_k,
        steps=steps,
        size=size,
        batch=batch,
        lr=rates,
        seeds=seeds,
        refit=refit,
        refit_every=refit_every,
        precision=precision,
        device=device,
        cuda_graph=cuda_graph,
        out=out,
        resume=resume,
    )
    print_comparison(comparison.runs, comparison.folder)
    check_converged(comparison.runs)


def _rates(text: str) -> list[float]:
    try:
        return [float(rate) for rate in text.split(",") if rate.strip()]
    except ValueError:
        raise BadParameter(f"{text!r} is not numbers with commas between", param_hint="--lr") from None
