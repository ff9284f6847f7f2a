"""Run every case on as many ranks as the argument says. Each rank leaves its outcomes in RANK.json."""

import json
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
from torch.multiprocessing import start_processes

from tests.layer.parallel import moe_cases, stock_cases

CASES = moe_cases.CASES | stock_cases.CASES


def run_cases(rank, ranks):
    """Stop at the first failure: the ranks may then be out of step."""
    dist.init_process_group("gloo", Path("store").absolute().as_uri(), timedelta(minutes=10), ranks, rank)
    outcomes = {}
    for name, case in CASES.items():
        try:
            case()
            outcomes[name] = "passed"
        except BaseException:
            outcomes[name] = traceback.format_exc()
            break
    Path(f"{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


if __name__ == "__main__":
    # Forked, so that the ranks share one import of torch and transformers.
    start_processes(run_cases, (int(sys.argv[1]),), int(sys.argv[1]), start_method="fork")
