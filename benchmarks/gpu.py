"""Run every GPU test and benchmark, and write JSON: `python -m benchmarks.gpu RESULTS.json`.

It needs no installation: the package is taken from the checkout.
"""

import json
import os
import signal
import subprocess
import sys
import time
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
TEST_SECONDS = 270


def run_tests():
    workers = ["-n", str(min(12, os.cpu_count())), "--dist", "worksteal"] if find_spec("xdist") else []
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-rfE", "-m", "gpu or triton", *workers]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src"), "OMP_NUM_THREADS": "2"}
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True) as tests:
        try:
            output = tests.communicate(timeout=TEST_SECONDS)[0]
        except subprocess.TimeoutExpired:
            tests.send_signal(signal.SIGINT)  # pytest then still names what has failed.
            output = tests.communicate()[0]
    print(output, flush=True)
    lines = output.splitlines()
    failed = [line for line in lines if line.startswith(("FAILED", "ERROR"))]
    return {"passed": tests.returncode == 0, "summary": lines[-1], "failed": failed}


def main(out):
    if not torch.cuda.is_available():
        sys.exit("no CUDA device was found")
    sys.path.insert(0, str(ROOT / "src"))
    start = time.perf_counter()
    versions = {name: version(name) for name in ("torch", "triton", "transformers")}
    results = {"device": torch.cuda.get_device_name(), "versions": versions, "tests": run_tests()}
    try:
        for name in ("layer", "solver"):
            results[name] = import_module(f"benchmarks.gpu_{name}").main()
    finally:
        results["seconds"] = round(time.perf_counter() - start)
        out.write_text(json.dumps(results, indent=1) + "\n")
    sys.exit(not results["tests"]["passed"])


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "gpu.json"))
