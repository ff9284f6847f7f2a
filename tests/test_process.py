"""The library leaves its user's process as it found it. Each test starts a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

from tests.pretrained.tiny import prose, save, tiny_model

WATCH = """
import os, random, warnings
from contextlib import contextmanager
import numpy as np, torch
import quadroute as qr

def settings():
    return {
        "environment": dict(os.environ),
        "threads": torch.get_num_threads(),
        "defaults": (torch.get_default_dtype(), torch.get_default_device(), torch.is_grad_enabled()),
        "precision": (torch.get_float32_matmul_precision(), torch.backends.mkldnn.enabled),
        "determinism": (torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark),
        "denormals": float(torch.tensor(1e-40) * 1) > 0,
        "torch's generator": torch.get_rng_state().tolist(),
        "NumPy's generator and errors": (repr(np.random.get_state()[1:3]), np.geterr()),
        "Python's generator": random.getstate(),
    }

@contextmanager
def unchanged():
    before = settings()
    yield
    changed = [name for name, value in settings().items() if value != before[name]]
    assert not changed, (changed, os.environ.items() ^ before["environment"].items())

torch.manual_seed(1234)
"""


def run(program, folder):
    paths = os.pathsep.join(str(Path(path).absolute()) for path in sys.path)
    # Whatever this process has loaded may already have set the variables that the child watches for.
    needed = "PATH", "HOME", "SYSTEMROOT", "LD_LIBRARY_PATH", "NUMBA_CACHE_DIR"
    kept = {name: os.environ[name] for name in needed if name in os.environ}
    environment = kept | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_solver_the_layer_and_placement_change_no_setting(tmp_path):
    program = """
Z, y, x, ids = torch.rand(9, 4), torch.rand(9), torch.randn(2, 64, 8), torch.randint(50, (2, 64))
with unchanged():
    routers = qr.LatinRouter, qr.TopKRouter, qr.HashRouter, qr.SimplexRouter
    qr.nnls(Z, y)
    qr.plan_placement(np.arange(16).reshape(2, 8), ranks=2, redundant=2)
# Modules draw their first weights from torch's generator, as torch's own do.
layers = [qr.MoE(router(8, 4, top_k=2), 8) for router in routers]
assert torch.initial_seed() == 1234
with unchanged():
    for moe in layers:
        moe(x, ids)[0].sum().backward()
        qr.update_balance(moe)
"""
    run(WATCH + program, tmp_path)


def test_the_commands_as_functions_change_no_setting(tmp_path):
    save(tiny_model("mixtral"), tmp_path / "model")
    (tmp_path / "text.txt").write_text(prose(20_000))
    program = """
import rich.style  # Its import draws a random number.
from transformers import AutoTokenizer, MixtralForCausalLM  # Theirs sets variables.
with unchanged():
    qr.shrink("model", "text.txt", out="small", keep_experts=6, tokens=256)
    qr.inspect("model", "text.txt", out="inspected", tokens=256)
    qr.evaluate("model", "small", "text.txt", out="evaluated", tokens=256)
with unchanged():
    qr.train("text.txt", out="trained", steps=2, size="micro", experts=4, batch=8)
"""
    run(WATCH + program, tmp_path)


def test_a_layer_still_works_in_an_exit_handler_and_spares_earlier_outputs(tmp_path):
    program = """
import atexit

@atexit.register  # Before torch is imported, and so run after torch's own handlers.
def last_evaluation():
    moe(torch.randn(4096, 256))
    print(torch.equal(kept, copy))

import torch
import quadroute as qr
moe = qr.MoE(qr.TopKRouter(256, 8, 1), 8).requires_grad_(False)
kept = moe(torch.randn(4096, 256))[0]
copy = kept.clone()
"""
    assert run(program, tmp_path).split() == ["True"]
