"""What `compare` and `train` share: checks before any work, and an output folder that can be resumed."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from quadroute.experiments.contestants import Contestant
from quadroute.experiments.precision import autocast, describe_machine
from quadroute.experiments.run import Run
from quadroute.experiments.settings import Settings
from quadroute.report.comparison import comparison_page
from quadroute.report.page import write_page
from quadroute.report.results import read_results, write_results
from quadroute.runtime.errors import InputError
from quadroute.runtime.output import check_vacant, numbered_folder
from quadroute.runtime.processes import leads, wait_for_all
from quadroute.runtime.progress import announce
from quadroute.text.corpus import Corpus, load_corpus
from quadroute.text.documents import Paths, find_files


@dataclass(frozen=True)
class Job:
    """An open output folder. `header` is what results.json holds before `runs`."""

    command: str
    folder: Path
    corpus: Corpus
    header: dict[str, Any]
    runs: list[Run] = field(default_factory=list)

    def save(self) -> None:
        """Write results.json and, once there is a run to show, report.html."""
        if leads():
            write_results(self.folder / "results.json", self.command, {**self.header, "runs": self.runs})
            if self.runs:
                write_page(self.folder / "report.html", comparison_page(self.header, self.runs))

    @contextmanager
    def resumable(self) -> Iterator[None]:
        """Tell whoever interrupts the block how to go on."""
        try:
            yield
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(f"to go on, add --resume --out {self.folder}")
            raise


def open_job(
    command: str,
    contestants: Sequence[Contestant],
    settings: Settings,
    texts: Mapping[str, Paths | None],
    device: torch.device,
    *,
    out: str | PathLike[str] | None,
    resume: bool,
    fixed: dict[str, Any] | None = None,
) -> Job:
    """Check everything, then create the folder. A resumed job must keep `settings` and `fixed`."""
    if settings.cuda_graph and device.type != "cuda":
        raise InputError(f"cuda-graph needs a CUDA device, not {device}")
    if resume and out is None:
        raise InputError("--resume needs --out, the folder of the job to go on with")
    folder = numbered_folder(command) if out is None else Path(out)
    earlier = _earlier_results(folder, command, resume)
    files = {split: find_files(paths or []) for split, paths in texts.items()}
    shape = settings.shape
    corpus = load_corpus(
        files["text"],
        valid=files["valid"],
        test=files["test"],
        vocab_size=shape.vocab_size,
        context=shape.context,
        batch=settings.batch,
        steps=settings.steps,
    ).to(device)
    header: dict[str, Any] = {
        "settings": {**asdict(settings), **(fixed or {})},
        "model": asdict(shape),
        "files": files,
        "corpus": corpus.describe(),
        "machine": describe_machine(settings.precision, device),
    }
    if earlier:
        _check_same(folder, earlier, header)
    for contestant in contestants:
        _try_out(contestant, settings, corpus)
    job = Job(command, folder, corpus, header, [Run(**run) for run in earlier.get("runs", [])])
    # Every process must have seen the folder vacant before one of them fills it.
    wait_for_all()
    if leads():
        folder.mkdir(parents=True, exist_ok=True)
        for leftover in folder.glob(".*.partial"):
            leftover.unlink()
    job.save()
    announce(
        f"{header['corpus']['train_tokens']:,} training tokens; {header['machine']}; writing to {folder}"
    )
    return job


def _earlier_results(folder: Path, command: str, resume: bool) -> dict[str, Any]:
    if not (folder / "results.json").exists():
        # All that a job killed during its very first write leaves behind.
        for leftover in folder.glob(".results.json.*.partial"):
            leftover.unlink(missing_ok=True)
        check_vacant(folder)
        return {}
    if not resume:
        raise InputError(f"{folder} holds earlier results; choose another --out, or add --resume")
    return read_results(folder / "results.json", command)


def _check_same(folder: Path, earlier: dict[str, Any], header: dict[str, Any]) -> None:
    for name, value in header["settings"].items():
        if (was := earlier["settings"].get(name)) != value:
            raise InputError(
                f"cannot resume {folder}: {name.replace('_', '-')} was {was}, and is now {value}"
            )
    if earlier["corpus"] != header["corpus"]:
        raise InputError(f"cannot resume {folder}: it was started on another text")


@torch.no_grad()
def _try_out(contestant: Contestant, settings: Settings, corpus: Corpus) -> None:
    """Route one batch, so that a faulty router fails now and not after the others have trained."""
    with torch.random.fork_rng([]), autocast(settings.precision, corpus.train.device):
        contestant.build(settings, corpus, seed=0).encode(corpus.train[: settings.batch, :-1].long())
