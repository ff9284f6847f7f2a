"""Shrink a checkpoint: choose experts, keep the repairs that help, write the result and measure it."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from quadroute.pretrained.budget import Budget, groups_of
from quadroute.pretrained.calibration.batches import Batches
from quadroute.pretrained.calibration.mix import Texts
from quadroute.pretrained.calibration.windows import WINDOW
from quadroute.pretrained.model.checkpoint import Checkpoint
from quadroute.pretrained.model.stream import Stream
from quadroute.pretrained.passes import STAGES, Passes
from quadroute.pretrained.placement import even_order, max_violation, rank_loads
from quadroute.pretrained.quality import Quality, document_totals, mean_kl, summarise
from quadroute.pretrained.speed import Speed, measure_speeds
from quadroute.pretrained.workspace import Workspace
from quadroute.pretrained.writing import LayerEdit, write_checkpoint
from quadroute.runtime import processes
from quadroute.runtime.progress import announce


@dataclass(frozen=True)
class Stage:
    name: str
    kl: float  # from the original on held-out text, with this stage added to those kept before it
    kept: bool


@dataclass(frozen=True)
class LayerResult:
    index: int
    kept: list[int]  # the original's numbers, in the new order
    unreached: list[int]  # experts of the original that no calibration token went to
    errors: dict[str, float]  # the layer's own relative squared error after each of the first stages
    rank_violation: tuple[float, float] | None = None  # before and after reordering


@dataclass(frozen=True)
class Outcome:
    stages: list[Stage]
    layers: list[LayerResult]
    quality: Quality  # of the written checkpoint, on text that chose nothing
    original_speed: Speed
    speed: Speed


@torch.no_grad()
def shrink_checkpoint(
    stream: Stream,
    budget: Budget,
    texts: Texts,
    workspace: Workspace,
    *,
    parallel_ranks: int | None,
    folder: Path,
) -> Outcome:
    calibration, held_out, test = (
        Batches.of(processes.my_share(windows), stream.device) for windows in vars(texts).values()
    )
    passes = Passes(stream, budget, calibration, workspace)
    announce("Running the original and choosing experts")
    passes.survey()
    stages = _try_stages(passes, held_out) if passes.shrinks else []
    accepted = tuple(stage.name for stage in stages if stage.kept)
    layers = [_describe(passes, index) for index in stream.checkpoint.moe_layers]
    if parallel_ranks is not None:
        layers = _even_out(passes, accepted, layers, parallel_ranks)

    announce("Writing the checkpoint and testing it")
    if processes.leads():
        # A run that was killed here may have left half a file.
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        write_checkpoint(stream.checkpoint, budget, _editor(passes, accepted, layers), folder)
    processes.wait_for_all()
    written = Stream(Checkpoint(folder), stream.device)
    expected, given = (each.predictions(each.run(test, "Testing")) for each in (stream, written))
    totals = document_totals(expected, given, test)
    prompt = test.ids[: min(test.lengths[0], WINDOW)]
    return Outcome(stages, layers, summarise(totals), *measure_speeds([stream, written], prompt))


def _try_stages(passes: Passes, held_out: Batches) -> list[Stage]:
    """A lower error in each layer can make a worse model, so the whole model judges each stage."""
    stream, step = passes.stream, passes.workspace.step
    original = step("held-out-{rank}", lambda: {"hidden": stream.run(held_out, "Held-out text")})["hidden"]

    def judge(names: tuple[str, ...]) -> dict[str, Tensor]:
        if names[-1] == "refit":
            announce("Refitting down projections")
            passes.refit(names[:-1])
        hidden = stream.run(held_out, f"Judging {names[-1]}", partial(passes.edited, stages=names))
        totals = document_totals(stream.predictions(original), stream.predictions(hidden), held_out)
        return {"kl": torch.tensor(mean_kl(totals))}

    stages: list[Stage] = []
    for name in STAGES:
        accepted = [stage for stage in stages if stage.kept]
        kl = float(step(f"judged-{name}", partial(judge, (*(stage.name for stage in accepted), name)))["kl"])
        stages.append(Stage(name, kl, kept=not accepted or kl < accepted[-1].kl))
        announce(f"{name}: held-out KL {kl:.4f}, {'kept' if stages[-1].kept else 'dropped'}")
    return stages


def _describe(passes: Passes, index: int) -> LayerResult:
    plan = passes.plan(index)
    errors = dict(zip(STAGES, plan["errors"].tolist(), strict=False)) if passes.shrinks else {}
    return LayerResult(index, plan["kept"].tolist(), (plan["load"] == 0).nonzero()[:, 0].tolist(), errors)


def _even_out(
    passes: Passes, accepted: tuple[str, ...], layers: list[LayerResult], count: int
) -> list[LayerResult]:
    loads = passes.workspace.step("loads", partial(passes.loads, accepted))
    reordered = []
    for layer in layers:
        load = loads[str(layer.index)].cpu().numpy()
        order = even_order(load, count, groups_of(passes.stream.checkpoint)[0])
        before, after = (max_violation(rank_loads(each, count)) for each in (load, load[order]))
        reordered.append(replace(layer, kept=[layer.kept[i] for i in order], rank_violation=(before, after)))
    return reordered


def _editor(
    passes: Passes, accepted: tuple[str, ...], layers: list[LayerResult]
) -> Callable[[int], LayerEdit | None]:
    results = {layer.index: layer for layer in layers}

    def edit(index: int) -> LayerEdit | None:
        if index >= len(passes.stream):
            kept = passes.plan(layers[-1].index).get(f"extra-{index}")
            return None if kept is None else LayerEdit(kept)
        if index not in results:
            return None
        kept = torch.tensor(results[index].kept)
        mixture = passes.edited(index, accepted).mixture if len(accepted) > 1 else None
        # The plan holds experts in rising order, and `kept` may not.
        return LayerEdit(kept, mixture and mixture.keep(kept.argsort().argsort(), passes.budget.top_k))

    return edit
