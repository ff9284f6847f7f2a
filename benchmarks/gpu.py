"""Run every GPU test and benchmark, and write JSON: `python -m benchmarks.gpu RESULTS.json`.

It needs no installation: the package is taken from the checkout.
"""

import json
import os
import subprocess
import sys
import time
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]


def run_tests():
    workers = ["-n", str(min(12, os.cpu_count())), "--dist", "worksteal"] if find_spec("xdist") else []
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "gpu or triton", *workers]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src"), "OMP_NUM_THREADS": "2"}
    result = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True)
    print(result.stdout)
    return {"passed": result.returncode == 0, "summary": result.stdout.splitlines()[-1]}


def main(out):
    if not torch.cuda.is_available():
        sys.exit("no CUDA device was found")
    sys.path.insert(0, str(ROOT / "src"))
    start = time.perf_counter()
    versions = {name: version(name) for name in ("torch", "triton", "transformers")}
    results = {"device": torch.cuda.get_device_name(), "versions": versions, "tests": run_tests()}
    for name in ("layer", "solver"):
        results[name] = import_module(f"benchmarks.gpu_{name}").main()
        results["seconds"] = round(time.perf_counter() - start)
        out.write_text(json.dumps(results, indent=1) + "\n")
    sys.exit(not results["tests"]["passed"])


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "gpu.json"))
