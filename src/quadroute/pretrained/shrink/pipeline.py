"""Shrink a checkpoint: choose experts, keep the repairs that help, write the result and measure it."""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from quadroute.pretrained.calibration.splits import Texts
from quadroute.pretrained.calibration.windows import WINDOW
from quadroute.pretrained.measure.loads import count_loads
from quadroute.pretrained.measure.quality import document_totals, mean_kl, summarise
from quadroute.pretrained.measure.ranks import even_order, max_violation, rank_loads
from quadroute.pretrained.measure.speed import measure_speeds
from quadroute.pretrained.model.batches import SUPPLEMENT, Batches
from quadroute.pretrained.model.checkpoint import Checkpoint
from quadroute.pretrained.model.streaming import Stream
from quadroute.pretrained.shrink.budget import Budget
from quadroute.pretrained.shrink.fitting import Fitting
from quadroute.pretrained.shrink.plan import Plan
from quadroute.pretrained.shrink.result import LayerResult, Outcome, StageResult
from quadroute.pretrained.shrink.resuming import Tensors, Workspace
from quadroute.pretrained.shrink.stages import REPAIRS, TITLES, Selection
from quadroute.pretrained.shrink.stages.base import SteeringStage
from quadroute.pretrained.shrink.writing import write_checkpoint
from quadroute.runtime import processes
from quadroute.runtime.progress import announce


@torch.no_grad()
def shrink_checkpoint(
    stream: Stream, budget: Budget, texts: Texts, workspace: Workspace, *, ranks: int | None, folder: Path
) -> Outcome:
    calibration, held_out, test = (Batches.of(windows, stream.device) for windows in vars(texts).values())
    fitting = Fitting(stream, budget, calibration, workspace)
    announce("Running the original and choosing experts")
    fitting.survey()
    plan, stages = _keep_what_helps(fitting, held_out) if fitting.shrinks else (Plan(workspace), [])
    plan, violations = _even_out(stream, plan, texts, ranks) if ranks else (plan, {})
    layers = [_describe(plan, index, violations.get(index)) for index in stream.checkpoint.moe_layers]

    announce("Writing the checkpoint and testing it")
    if processes.leads():
        # A run that was killed here may have left half a file.
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        write_checkpoint(stream, budget, plan, folder)
    processes.wait_for_all()
    written = Stream(Checkpoint(folder), stream.device)
    expected, given = (each.predictions(each.walk(test, "Testing")) for each in (stream, written))
    quality = summarise(document_totals(expected, given, test))
    prompt = test.ids[: min(test.lengths[0], WINDOW)]
    return Outcome(stages, layers, quality, *measure_speeds([stream, written], prompt))


def _keep_what_helps(fitting: Fitting, held_out: Batches) -> tuple[Plan, list[StageResult]]:
    """A lower error in each layer can make a worse model, so the whole model judges each repair."""
    stream, workspace = fitting.stream, fitting.workspace
    original = workspace.step("held-out-{rank}", lambda: {"hidden": stream.walk(held_out, "Held-out text")})

    def divergence(name: str, plan: Plan) -> Tensors:
        hidden = stream.walk(held_out, f"Judging {name}", edit=plan.apply)
        expected, given = stream.predictions(original["hidden"]), stream.predictions(hidden)
        return {"kl": torch.tensor(mean_kl(document_totals(expected, given, held_out)))}

    def judge(name: str, plan: Plan, best: float) -> StageResult:
        kl = float(workspace.step(f"judged-{name}", partial(divergence, name, plan))["kl"])
        announce(f"{name}: held-out KL {kl:.4f}, {'kept' if kl < best else 'dropped'}")
        return StageResult(name, kl, kept=kl < best)

    plan = Plan(workspace)
    results = [judge(Selection.name, plan, best=torch.inf)]
    for kind in REPAIRS:
        if issubclass(kind, SteeringStage):
            announce(f"Running the changed model to {kind.title}")
            fitting.steer(kind, plan)
        trial = replace(plan, repairs=[*plan.repairs, kind])
        results.append(judge(kind.name, trial, best=min(result.kl for result in results)))
        plan = trial if results[-1].kept else plan
    return plan, results


def _even_out(
    stream: Stream, plan: Plan, texts: Texts, ranks: int
) -> tuple[Plan, dict[int, tuple[float, float]]]:
    text = Batches.of([window for window in texts.calibration if window.source != SUPPLEMENT], stream.device)
    loads = plan.workspace.step("loads", lambda: {"loads": count_loads(stream, text, plan.apply)})["loads"]
    orders, violations = {}, {}
    for index, load in zip(stream.checkpoint.moe_layers, loads.sum(0).cpu().numpy(), strict=True):
        orders[index] = torch.tensor(order := even_order(load, ranks, stream.checkpoint.groups))
        violations[index] = tuple(max_violation(rank_loads(each, ranks)) for each in (load, load[order]))
    return replace(plan, orders=orders), violations


def _describe(plan: Plan, index: int, violation: tuple[float, float] | None) -> LayerResult:
    load, errors = plan.workspace.get(f"load-{index}")["load"], plan.workspace.get(f"errors-{index}")
    return LayerResult(
        index=index,
        kept=plan.layer(index).kept.tolist(),
        unreached=(load == 0).nonzero()[:, 0].tolist(),
        errors={name: float(errors[name]) for name in TITLES if name in errors},
        rank_violation=violation,
    )
