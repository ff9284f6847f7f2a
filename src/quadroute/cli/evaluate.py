"""`quadroute evaluate`."""

from dataclasses import dataclass
from typing import Annotated

from typer import Option

from quadroute.cli.options import Model, ModelOptions
from quadroute.cli.start_up import streaming_imports
from quadroute.pretrained.defaults import EVALUATE_TOKENS


@dataclass(kw_only=True)
class Command(ModelOptions):
    """Compare two checkpoints' predictions on the same text."""

    original: Model
    candidate: Model
    tokens: Annotated[int, Option(help="Tokens to draw from each file.")] = EVALUATE_TOKENS
    candidate_revision: Annotated[str | None, Option(help="As --revision, for the candidate.")] = None

    def run(self) -> None:
        with streaming_imports():
            from quadroute.commands.evaluate import evaluate
            from quadroute.report.evaluation import quality_table
            from quadroute.report.table import print_result

        result = evaluate(**self.keywords())
        print_result([quality_table(result.files)], result.folder)
