"""`train`: one model, alone or under torchrun, with checkpoints that it can resume from."""

from contextlib import ExitStack
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from quadroute.commands.job import Job, open_job
from quadroute.experiments.checkpoint import save_state
from quadroute.experiments.contestants import Contestant, RouterSpec, find_contestants
from quadroute.experiments.language_model import LanguageModel
from quadroute.experiments.run import Run, measure
from quadroute.experiments.settings import CHECKPOINT_EVERY, Settings, check_learning_rate
from quadroute.experiments.trainer import Trainer
from quadroute.runtime.device import pick_device
from quadroute.runtime.errors import InputError, check_count
from quadroute.runtime.limits import MAX_SEED
from quadroute.runtime.output import write_text
from quadroute.runtime.processes import joined, launched_count, leads, wait_for_all
from quadroute.text.documents import Paths


@dataclass(frozen=True)
class Training:
    """The output folder, and the model in eval mode. Only the first process measures, and has a `run`."""

    folder: Path
    run: Run | None
    model: LanguageModel
    tokenizer: Tokenizer


def train(
    text: Paths | None = None,
    *,
    valid: Paths | None = None,
    test: Paths | None = None,
    router: RouterSpec = "latin",
    lr: float | None = None,
    seed: int = 0,
    refit: str | None = None,
    checkpoint_every: int = CHECKPOINT_EVERY,
    device: str = "auto",
    out: str | PathLike[str] | None = None,
    resume: bool = False,
    **options: Any,
) -> Training:
    """Train one model, and keep its checkpoint and tokenizer in `out`. `options` are those of `compare`.

    Routers are refitted only if `refit` or `refit_every` is given.
    With `resume`, go on from the checkpoint in `out`, or start there if there is none.
    """
    settings = Settings(refit=refit or (Settings.refit if options.get("refit_every") else "none"), **options)
    (contestant,), chosen = find_contestants([router]), pick_device(device)
    rate, processes = check_learning_rate(lr, settings), launched_count()
    check_count("seed", seed, 0, MAX_SEED)
    check_count("checkpoint-every", checkpoint_every, 1)
    _check_processes(settings, processes)
    fixed = {"router": contestant.name, "lr": rate, "seed": seed, "processes": processes}
    texts, run = {"text": text, "valid": valid, "test": test}, None
    with ExitStack() as stack:
        with joined(chosen):
            opened = open_job(
                "train", [contestant], settings, texts, chosen, out=out, resume=resume, fixed=fixed
            )
            job = stack.enter_context(opened)
            trainer = _trained(job, contestant, settings, rate, seed, checkpoint_every)
        # The first process alone measures, once the group has closed: a refit must not wait for the others.
        if leads():
            run = measure(contestant.name, trainer)
            save_state(job.folder / "model.safetensors", trainer.model.state_dict())
            if not job.runs:
                job.add(run)
    return Training(job.folder, run, trainer.model.eval(), job.corpus.tokenizer)


def _check_processes(settings: Settings, processes: int) -> None:
    if settings.batch % processes:
        raise InputError(f"a batch of {settings.batch} does not divide among {processes} processes")
    if processes > 1 and (settings.refit_every or settings.cuda_graph):
        raise InputError("refit-every and cuda-graph need a single process")


def _trained(
    job: Job, contestant: Contestant, settings: Settings, rate: float, seed: int, checkpoint_every: int
) -> Trainer:
    if leads():
        write_text(job.folder / "tokenizer.json", job.corpus.tokenizer.to_str())
    model = contestant.build(settings, job.corpus, seed)
    trainer = Trainer(model, job.corpus, settings, learning_rate=rate, seed=seed)
    trainer.train(
        contestant.name, checkpoint=job.folder / "checkpoint.safetensors", checkpoint_every=checkpoint_every
    )
    wait_for_all()
    return trainer
