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
    column: options.Column = None,
    router: Annotated[str, Option(help=f"One of {options.ROUTER_NAMES}.")] = "latin",
    experts: options.Experts = Settings.experts,
    top_k: options.TopK = Settings.top_k,
    steps: options.Steps = Settings.steps,
    size: options.Size = Settings.size,
    batch: options.Batch = Settings.batch,
    lr: Annotated[float | None, Option(help="The peak learning rate. Default: set by --size.")] = None,
    seed: Annotated[int, Option(help="Fixes the weights, the data order and any noise.")] = 0,
    refit: options.Refit = None,
    refit_every: options.RefitEvery = Settings.refit_every,
    checkpoint_every: Annotated[int, Option(help="Steps between checkpoints.")] = CHECKPOINT_EVERY,
    precision: options.Precision = Settings.precision,
    device: options.Device = "auto",
    cuda_graph: options.CudaGraph = False,
    out: options.Out = None,
    resume: options.Resume = False,
) -> None:
    """Train one model, alone or under torchrun, with checkpoints."""
    with quick_imports():
        from quadroute.commands.train import train
        from quadroute.report.comparison import print_comparison

    training = train(
        text,
        valid=valid,
        test=test,
        column=column,
        router=router,
        experts=experts,
        top_k=top_k,
        steps=steps,
        size=size,
        batch=batch,
        lr=lr,
        seed=seed,
        refit=refit,
        refit_every=refit_every,
        checkpoint_every=checkpoint_every,
        precision=precision,
        device=device,
        cuda_graph=cuda_graph,
        out=out,
        resume=resume,
    )
    if training.run:
        print_comparison([training.run], training.folder)
