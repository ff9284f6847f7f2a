"""The options that commands have in common."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from quadroute.experiments.settings import SIZES

ROUTER_NAMES = (
    "latin, latin-position, switch, top-k, loss-free, quantile, hash, hash-balanced, simplex, dense, "
    "or your own as file.py:Class"
)

TEXT_HELP = "UTF-8 text, JSON Lines, JSON, CSV or Parquet, or folders of them."

Text = Annotated[
    list[Path] | None, Argument(help=f"{TEXT_HELP} Default: Python's own documentation and source.")
]
Column = Annotated[
    str | None, Option(help="The key of each row that holds the text, or QUESTION,ANSWER for two keys.")
]
Valid = Annotated[Path | None, Option(help="Validation text. Default: the end of TEXT.")]
Test = Annotated[Path | None, Option(help="A further text, used only to report perplexity.")]
Experts = Annotated[int, Option(help="Experts in each layer.")]
TopK = Annotated[int, Option(help="Experts for each token; each is that many times narrower.")]
Steps = Annotated[int, Option(help="Optimiser steps.")]
Size = Annotated[str, Option(help=f"The model: {', '.join(SIZES)}.")]
Batch = Annotated[int, Option(help="Sequences in a step, over all processes.")]
Refit = Annotated[str | None, Option(help="Refit learned routers at the end: columns, groups or none.")]
RefitEvery = Annotated[int, Option(help="Also refit during training, every so many steps; 0 for never.")]
Precision = Annotated[str, Option(help="float32, bfloat16, or auto: bfloat16 where the hardware has it.")]
Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]
CudaGraph = Annotated[bool, Option("--cuda-graph", help="Replay each step as one CUDA graph.")]
Out = Annotated[Path | None, Option(help="A new or empty folder. Default: the next one under runs/.")]
Resume = Annotated[bool, Option("--resume", help="Go on with the job in --out.")]
