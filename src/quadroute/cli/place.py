"""`quadroute place`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from quadroute.cli.model_options import Revision, Seed, Text, all_text, show, streaming_imports
from quadroute.cli.options import Column, Device, Out
from quadroute.cli.start_up import quick_imports
from quadroute.pretrained.defaults import PLACE_BATCH_TOKENS, PLACE_TOKENS


def command(
    sources: Annotated[
        list[str],
        Argument(metavar="LOADS...", help="Files or folders of recorded loads; with --text, a model."),
    ],
    ranks: Annotated[int, Option(help="Expert-parallel ranks.")],
    redundant: Annotated[int, Option(help="Extra copies of experts in each layer, over all ranks.")] = 0,
    engine: Annotated[
        str, Option(help="The plan's format: sglang, tensorrt-llm, vllm, vllm-ascend or quadroute.")
    ] = "quadroute",
    split: Annotated[
        str, Option(help="How copies share tokens: even, as engines do, or exact, for use from Python.")
    ] = "even",
    groups: Annotated[int, Option(help="The router's groups of experts; each stays within one node.")] = 1,
    nodes: Annotated[int, Option(help="Machines that the ranks are on, for --groups or for SGLang.")] = 1,
    previous: Annotated[Path | None, Option(help="The plan that runs now, in any engine's format.")] = None,
    max_moved: Annotated[
        float | None, Option(help="The largest share of slots to change from --previous, from 0 to 1.")
    ] = None,
    text: Text = None,
    column: Column = None,
    tokens: Annotated[int, Option(help="Tokens of --text to route.")] = PLACE_TOKENS,
    batch_tokens: Annotated[
        int, Option(help="Tokens in a server's step, for loads from text or from routed expert ids.")
    ] = PLACE_BATCH_TOKENS,
    revision: Revision = None,
    seed: Seed = 0,
    device: Device = "auto",
    out: Out = None,
) -> None:
    """Plan which rank holds which experts, so that all are equally busy.

    It reads the loads that SGLang, TensorRT-LLM and vLLM record, or plain arrays, and writes a plan that
    the engine loads. The model's outputs do not change.
    """
    with streaming_imports() if text else quick_imports():
        from quadroute.commands.place import place
        from quadroute.report.place import copies_table, launch_lines, score_table, summary, verdict

    # An option takes one value, so the rest of `--text a b c` arrives after the model.
    result = place(
        sources[:1] if text else sources,
        all_text(text, [Path(more) for more in sources[1:]]) if text else None,
        ranks=ranks,
        redundant=redundant,
        split=split,
        engine=engine,
        groups=groups,
        nodes=nodes,
        previous=previous,
        max_moved=max_moved,
        column=column,
        tokens=tokens,
        batch_tokens=batch_tokens,
        revision=revision,
        seed=seed,
        device=device,
        out=out,
    )
    show([], [*summary(result), ""], None)
    show(
        [score_table(result), copies_table(result)],
        [*verdict(result), "", *launch_lines(result)],
        result.folder,
    )
