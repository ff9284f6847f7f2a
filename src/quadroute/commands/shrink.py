"""`quadroute.shrink`: a smaller stock checkpoint from a pretrained mixture of experts."""

from collections.abc import Iterable
from dataclasses import replace
from os import PathLike
from pathlib import Path

import torch

from quadroute import __version__
from quadroute.commands.reports import write_report
from quadroute.pretrained.calibration.sampling import check_fits
from quadroute.pretrained.calibration.splits import (
    FIRST_SHARE,
    Texts,
    check_sample,
    fewest_tokens,
    gather_texts,
)
from quadroute.pretrained.defaults import RANDOM_SHARE, SHRINK_TOKENS
from quadroute.pretrained.model.checkpoint import Checkpoint
from quadroute.pretrained.model.streaming import Stream
from quadroute.pretrained.shrink.budget import Budget, resolve_budget
from quadroute.pretrained.shrink.pipeline import shrink_checkpoint
from quadroute.pretrained.shrink.result import Shrunk
from quadroute.pretrained.shrink.resuming import folder_for, open_workspace
from quadroute.pretrained.shrink.sizes import check_disk, needs_of, size_of
from quadroute.report.shrinking import shrink_page
from quadroute.runtime import processes
from quadroute.runtime.device import pick_device
from quadroute.runtime.errors import InputError, check_range
from quadroute.runtime.output import check_vacant, check_writable
from quadroute.runtime.progress import announce
from quadroute.text.documents import Paths, find_files


def shrink(
    model: str | PathLike[str],
    text: Paths | None = None,
    *,
    out: str | PathLike[str] | None = None,
    keep_experts: int | None = None,
    top_k: int | None = None,
    ranks: int | None = None,
    tokens: int = SHRINK_TOKENS,
    random_share: float = RANDOM_SHARE,
    seed: int = 0,
    device: str | torch.device = "auto",
    dry_run: bool = False,
) -> Shrunk:
    """Write `model` to `out` with fewer experts, a lower top-k, or both, beside results.json and report.html.

    `model` is a folder or a hub name. With `ranks`, experts are ordered to even the load of that many
    expert-parallel ranks. A dry run only works out sizes and needs. The same call resumes an interrupted one.
    """
    device, files = pick_device(device), find_files(text)
    if out is None and not dry_run:
        raise InputError("give --out, a new folder for the smaller checkpoint")
    if out is not None:
        _check_out(Path(out), Path(model))
    source = Checkpoint(model)
    budget = resolve_budget(source, keep_experts, top_k, ranks)
    check_sample(tokens, seed, fewest=fewest_tokens(source))
    check_range("random-share", random_share, 0, 1)
    source.check_weights()
    result = Shrunk(
        model=source.name,
        folder=None if out is None else Path(out),
        original=size_of(source, Budget.of(source)),
        shrunk=size_of(source, budget),
        needs=needs_of(source, budget, round(tokens * (1 + random_share + FIRST_SHARE))),
        settings={
            "text": files,
            "ranks": ranks,
            "tokens": tokens,
            "random_share": random_share,
            "seed": seed,
        },
        device=str(device),
    )
    if dry_run:
        return result
    with processes.joined(device):
        return _run(result, source, budget, device)


def _check_out(out: Path, model: Path) -> None:
    check_vacant(out)
    # The work is done beside `out`, so its parent must be writable too.
    check_writable(folder_for(out).parent)
    if model.is_dir() and out.resolve().is_relative_to(model.resolve()):
        raise InputError(f"{out} is inside the source model's folder; choose another --out")
    if out.resolve().is_mount() or out.resolve() == Path.cwd():
        raise InputError(f"{out} cannot be replaced in one step; give --out a folder inside it")


def _run(result: Shrunk, source: Checkpoint, budget: Budget, device: torch.device) -> Shrunk:
    assert result.folder is not None
    settings, files = result.settings, result.settings["text"]
    check_disk(result.needs.disk, folder_for(result.folder))

    def gather() -> Texts:
        options = {name: settings[name] for name in ("tokens", "random_share", "seed")}
        return gather_texts(source, files, device=device, **options)

    # Text is refused before anything is written. Sampled text is slow to make, so it is a step of the work.
    texts = gather() if files else None
    if not files:
        check_fits(source, device)
    stream = Stream(source, device)
    job = {
        **settings,
        "text": _stamps(files),
        "model": _stamps([source.folder / "config.json", *source.weight_files]),
        "keep_experts": budget.experts,
        "top_k": budget.top_k,
        "processes": processes.world_size(),
        "version": __version__,
    }
    with open_workspace(result.folder, job, device) as workspace:
        leads = processes.leads()
        texts = Texts.unpacked(
            workspace.step("texts", lambda: (texts or gather()).packed() if leads else torch.empty(0))
        )
        _announce_text(texts.counts()["calibration"], settings["tokens"])
        folder = workspace.folder / "checkpoint"
        outcome = shrink_checkpoint(stream, budget, texts, workspace, ranks=settings["ranks"], folder=folder)
        finished = replace(result, tokens=texts.counts(), outcome=outcome)
        # Every process must have finished reading the checkpoint before it moves.
        processes.wait_for_all()
        if leads:
            write_report(folder, "shrink", finished, shrink_page)
            folder.rename(result.folder.resolve())
    return finished


def _announce_text(found: int, wanted: int) -> None:
    """Said before the long passes, while stopping to find more text costs nothing."""
    advice = "raise --tokens" if found >= wanted else "give more text, or leave out --text to sample it"
    warning = f", which is little: for a better model, {advice}" if found < SHRINK_TOKENS // 4 else ""
    announce(f"Calibrating on {found:,} tokens{warning}")


def _stamps(files: Iterable[Path]) -> list[tuple[str, int, int]]:
    return [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
