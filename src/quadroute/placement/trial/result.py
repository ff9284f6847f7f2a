"""What `place` returns, and writes to results.json."""

from dataclasses import dataclass
from pathlib import Path

from quadroute.placement import Placement
from quadroute.placement.files import ENGINES
from quadroute.placement.files.records import RowKind
from quadroute.placement.trial.scores import CopyCount, Layout, Score


@dataclass(frozen=True)
class Placed:
    """`plan` is fitted on all the loads. `scores` and `copies` are for plans that did not see `unseen_rows`.

    With one row in all nothing can be held out, and they are for the loads that were fitted on.
    `saved_excess`, `saved_eplb_excess` and `moved` are for plans of all the loads, and so are no test.
    """

    folder: Path
    engine: str
    flags: str
    launch_notes: list[str]
    inputs: list[str]
    input_notes: list[str]
    experts: int
    layers: list[int]
    model_layers: int | None
    layout: Layout
    row_kind: RowKind
    rows: int
    unseen_rows: int
    batch_tokens: int | None
    scores: list[Score]
    copies: list[CopyCount]
    copies_layers: list[int]
    saved_excess: float
    saved_eplb_excess: float
    moved: float | None
    plan: Placement

    @property
    def file(self) -> Path:
        return self.folder / ENGINES[self.engine].FILE_NAME

    def score(self, placement: str) -> Score:
        return {score.placement: score for score in self.scores}[placement]
