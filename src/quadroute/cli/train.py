"""`quadroute train`."""

from typing import Annotated

from typer import Option

from quadroute.cli import options
from quadroute.cli.start_up import quick_imports
from quadroute.experiments.settings import CHECKPOINT_EVERY, Settings


def command(
    text: options.Text = None,
    valid: options.Valid = None,
    test: options.Test = None,
    router: Annotated[str, Option(help=f"One of {options.ROUTER_NAMES}.")] = "latin",
    experts: options.Experts = Settings.experts,
    top_k: options.TopK = Settings.top_k,
    steps: options.Steps = Settings.steps,
    size: options.Size = Settings.size,
    batch: options.Batch = Settings.batch,
    lr: Annotated[float | None, Option(help="The peak learning rate. Default: set by --size.")] = None,
    seed: Annotated[int, Option(help="Fixes the weights, the data order and any noise.")] = 0,
    refit: Annotated[
        str | None, Option(help="Refit learned routers at the end, by columns or groups.")
    ] = None,
    refit_every: options.RefitEvery = Settings.refit_every,
    checkpoint_every: Annotated[int, Option(help="Steps between checkpoints.")] = CHECKPOINT_EVERY,
    precision: options.Precision = Settings.precision,
    device: options.Device = "auto",
    cuda_graph: options.CudaGraph = False,
    out: options.Out = None,
    resume: options.Resume = False,
) -> None:
    """Train one model, alone or under torchrun, with checkpoints."""
    arguments = dict(locals())
    with quick_imports():
        from quadroute.commands.train import train
        from quadroute.report.comparison import print_comparison

    training = train(**arguments)
    if training.run:
        print_comparison([training.run], training.folder)
