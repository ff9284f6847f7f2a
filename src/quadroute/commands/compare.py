"""`compare`: train the same small Transformer with each router, then refit the learned ones."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from os import PathLike
from pathlib import Path
from typing import Any

from quadroute.commands.job import Job, open_job
from quadroute.experiments.contestants import Contestant, RouterSpecs, find_contestants
from quadroute.experiments.run import Run, measure
from quadroute.experiments.settings import CHECKPOINT_EVERY, DEFAULT_ROUTERS, Settings, check_learning_rate
from quadroute.experiments.trainer import Trainer
from quadroute.report.table import cell
from quadroute.runtime.device import pick_device
from quadroute.runtime.errors import InputError, check_count
from quadroute.runtime.processes import joined, launched_count
from quadroute.runtime.progress import announce
from quadroute.text.documents import Paths

MAX_SEEDS = 1000


@dataclass(frozen=True)
class Comparison:
    """The folder that holds results.json and report.html, and every run in it."""

    folder: Path
    runs: tuple[Run, ...]


def compare(
    text: Paths | None = None,
    *,
    valid: Paths | None = None,
    test: Paths | None = None,
    routers: RouterSpecs = DEFAULT_ROUTERS,
    lr: float | Iterable[float] | None = None,
    seeds: int = 1,
    device: str = "auto",
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    **options: Any,
) -> Comparison:
    """Train one model for each router, learning rate and seed, at equal expert FLOPs.

    `routers` holds names, "file.py:Class", router classes or factories, or maps labels to them.
    `options` are the fields of `Settings`: experts, top_k, steps, size, batch, precision, refit, refit_every
    and cuda_graph. With `resume`, runs already in `out` are kept and an unfinished one goes on.
    """
    settings, contestants, chosen = Settings(**options), find_contestants(routers), pick_device(device)
    given = list(lr) if isinstance(lr, Iterable) else [lr]
    rates = dict.fromkeys(check_learning_rate(rate, settings) for rate in given or [None])
    check_count("seeds", seeds, 1, MAX_SEEDS)
    if launched_count() > 1:
        raise InputError("compare runs in one process; only train runs under torchrun")
    plan, texts = (
        list(product(range(seeds), rates, contestants)),
        {"text": text, "valid": valid, "test": test},
    )
    with (
        joined(chosen),
        open_job("compare", contestants, settings, texts, chosen, out=out, resume=resume) as job,
    ):
        finished = {(run.seed, run.learning_rate, run.router) for run in job.runs}
        for number, (seed, rate, contestant) in enumerate(plan, start=1):
            if (seed, rate, contestant.name) not in finished:
                _add_run(job, contestant, settings, rate, seed, f"[{number}/{len(plan)}]")
    return Comparison(job.folder, tuple(job.runs))


def _add_run(
    job: Job, contestant: Contestant, settings: Settings, rate: float, seed: int, place: str
) -> None:
    label = f"{contestant.name}, rate {rate!r}, seed {seed}"
    checkpoint = (
        job.folder / f"unfinished-{hashlib.sha256(ascii(label).encode()).hexdigest()[:12]}.safetensors"
    )
    trainer = Trainer(
        contestant.build(settings, job.corpus, seed), job.corpus, settings, learning_rate=rate, seed=seed
    )
    trainer.train(f"{place} {label}", checkpoint=checkpoint, checkpoint_every=CHECKPOINT_EVERY)
    job.add(run := measure(contestant.name, trainer))
    checkpoint.unlink()
    announce(f"{place} {label}: perplexity {cell(run.valid_perplexity, '.2f')}, load CV {run.load_cv:.3f}")
