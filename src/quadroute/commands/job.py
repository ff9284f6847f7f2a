"""What `compare` and `train` share: checks before any work, and an output folder that can be resumed."""

import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from quadroute.experiments.contestants import Contestant
from quadroute.experiments.precision import autocast, describe_machine
from quadroute.experiments.run import Run
from quadroute.experiments.settings import Settings
from quadroute.experiments.trainer import corpus_for
from quadroute.report.comparison import comparison_page
from quadroute.report.page import write_page
from quadroute.report.results import read_results, write_results
from quadroute.runtime.device import GIB, total_memory
from quadroute.runtime.errors import InputError, advice_on_stop
from quadroute.runtime.output import Folder, check_vacant, check_writable, claimed, remove_temporary_files
from quadroute.runtime.processes import from_leader, leads, wait_for_all, world_size
from quadroute.runtime.progress import announce
from quadroute.text.corpus import Corpus
from quadroute.text.documents import Paths, find_files

# Drawing the report takes a second or two, which is as long as a short run.
_SECONDS_BETWEEN_REPORTS = 60


@dataclass
class Job:
    """An open output folder. `header` is what results.json holds before `runs`."""

    command: str
    folder: Path
    corpus: Corpus
    header: dict[str, Any]
    runs: list[Run]
    _drawn_runs: int = 0
    _drawn_at: float = field(default_factory=time.monotonic)

    def add(self, run: Run) -> None:
        self.runs.append(run)
        self.save()
        if time.monotonic() - self._drawn_at > _SECONDS_BETWEEN_REPORTS:
            self.draw()

    def save(self) -> None:
        if leads():
            write_results(self.folder / "results.json", self.command, {**self.header, "runs": self.runs})

    def draw(self) -> None:
        """Bring report.html up to date."""
        if leads() and len(self.runs) > self._drawn_runs:
            write_page(self.folder / "report.html", comparison_page(self.header, self.runs))
            self._drawn_runs, self._drawn_at = len(self.runs), time.monotonic()


@contextmanager
def open_job(
    command: str,
    contestants: Sequence[Contestant],
    settings: Settings,
    texts: Mapping[str, Paths | None],
    device: torch.device,
    *,
    out: Folder | None,
    resume: bool,
    fixed: dict[str, Any] | None = None,
) -> Iterator[Job]:
    """Check everything, then claim the folder. A resumed job must keep `settings` and `fixed`."""
    with ExitStack() as stack:
        _check_device(contestants, settings, device)
        _earlier_results(out, command, resume)
        files = {split: find_files(paths) for split, paths in texts.items()}
        corpus = corpus_for(settings, **files).to(device)
        header: dict[str, Any] = {
            "settings": {**asdict(settings), **(fixed or {})},
            "model": asdict(settings.shape),
            "files": files,
            "corpus": corpus.describe(),
            "machine": describe_machine(settings.precision, device),
        }
        for contestant in contestants:
            _try_out(contestant, settings, corpus)

        def claim() -> tuple[Path, list[Run]]:
            folder = stack.enter_context(claimed(out, command))
            # Looked at again, now that no other run can write there.
            if earlier := _earlier_results(folder, command, resume):
                _check_same(folder, earlier, header)
            remove_temporary_files(folder)
            return folder, [Run(**run) for run in earlier.get("runs", [])]

        # Every process must have seen the folder vacant before one of them fills it.
        wait_for_all()
        folder, runs = from_leader(claim)
        job = Job(command, folder, corpus, header, runs)
        with advice_on_stop(f"to go on, add --resume --out {shlex.quote(str(folder))}"):
            job.save()
            tokens = header["corpus"]["train_tokens"]
            announce(f"{tokens:,} training tokens; {header['machine']}; writing to {folder}")
            try:
                yield job
            except KeyboardInterrupt:
                job.draw()
                raise
            job.draw()


def _check_device(contestants: Sequence[Contestant], settings: Settings, device: torch.device) -> None:
    if settings.cuda_graph and device.type != "cuda":
        raise InputError(f"cuda-graph needs a CUDA device, not {device}")
    routed = any(contestant.factory for contestant in contestants)
    needed, present = settings.least_memory(routed=routed, processes=world_size()), total_memory(device)
    if needed > present:
        raise InputError(
            f"this model and batch need over {needed / GIB:.0f} GiB, and {device} has {present / GIB:.0f}; "
            "lower --experts, --batch or --size"
        )


def _earlier_results(out: Folder | None, command: str, resume: bool) -> dict[str, Any]:
    if resume and out is None:
        raise InputError("--resume needs --out, the folder of the job to go on with")
    if out is None or not Path(out, "results.json").exists():
        check_vacant(out)
        return {}
    if not resume:
        raise InputError(f"{out} holds earlier results; choose another --out, or add --resume")
    check_writable(Path(out))
    return read_results(Path(out, "results.json"), command)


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
