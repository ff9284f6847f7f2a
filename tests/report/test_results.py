from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch

from quadroute import InputError
from quadroute.report.results import read_results, write_results


@dataclass
class Result:
    path: Path
    values: object
    nested: dict


def test_results_are_strict_json_of_plain_types(tmp_path):
    result = Result(Path("a"), torch.tensor([1.0, torch.nan]), {3: (np.float32(0.5), float("inf"))})
    write_results(tmp_path / "results.json", "job", result)
    content = read_results(tmp_path / "results.json", "job")
    assert (content["path"], content["values"], content["nested"]) == ("a", [1.0, None], {"3": [0.5, None]})


@pytest.mark.parametrize(
    "content", ["{", "[]", '{"format": 99, "command": "job"}', '{"format": 1, "command": "x"}']
)
def test_other_files_are_refused(tmp_path, content):
    (tmp_path / "results.json").write_text(content)
    with pytest.raises(InputError, match=r"results\.json"):
        read_results(tmp_path / "results.json", "job")
