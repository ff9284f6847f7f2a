"""Each public call at its extreme sizes, beside a peer or a limit: `python -m benchmarks.interfaces`."""

import subprocess
import sys
import warnings
from functools import partial
from itertools import product

import numpy as np
import spams
import torch

import quadroute as qr
from benchmarks.layer_cases import Case
from benchmarks.layer_cpu import race
from quadroute.routers.presets import ROUTERS


def solver():
    rng = np.random.default_rng(0)
    Z = np.asfortranarray(rng.normal(size=(24, 12)))
    for count, convert in product((1, 10**6), (np.asarray, torch.from_numpy)):
        y = rng.normal(size=(count, 24))
        peer = partial(spams.decompSimplex, y.T, Z, computeXtX=count > 1, numThreads=torch.get_num_threads())
        ours = partial(qr.nnls, convert(Z), convert(y), simplex=True)
        yield f"`nnls`, {count:,} x 12, {'NumPy' if convert is np.asarray else 'torch'}", ours, "SPAMS", peer


def serving():
    for experts, tokens in product((2, 512), (1, 65_536)):
        case = Case(experts, 2, tokens, 192, 96, torch.float32)
        moe, (block, _) = case.latin().eval(), case.transformers()
        inputs, size = (
            (case.x, case.ids, torch.arange(case.ids.shape[1])),
            f"{experts} experts, T = {tokens:,}",
        )
        yield f"`MoE`, {size}", partial(moe, *inputs), "transformers", partial(block, case.x)
        for name in ("latin", "simplex", "top-k", "hash"):
            router = ROUTERS[name](case.dim, experts, top_k=2, token_counts=case.counts, seed=0).eval()
            yield f"{name} router, {size}", partial(router, *inputs), "its gate", partial(block.gate, case.x)


def set_up():
    ids = torch.randint(50_000, (10**7,))
    yield "`count_tokens`, 10 million", partial(qr.count_tokens, ids), "`bincount`", ids.bincount
    for n in (7, 509):
        yield (
            f"`latin_squares({n})`",
            partial(qr.latin_squares, n),
            "filling it",
            partial(np.ones, (n - 1, n, n), "i4"),
        )
    counts, python = 1 / np.arange(1, 150_001), partial(subprocess.run, check=True, capture_output=True)
    build = partial(qr.LatinRouter, 2048, 512, 8, token_counts=counts)
    yield (
        "building a router, 512 experts",
        build,
        "one expert's weights",
        partial(torch.nn.Linear, 2048, 6144),
    )
    show_help = partial(python, [sys.executable, "-m", "quadroute", "--help"])
    yield "`quadroute --help`", show_help, "starting Python", partial(python, [sys.executable, "-c", ""])


@torch.no_grad()
def main():
    warnings.simplefilter("ignore")
    print("| Call | ms | Beside | ms | Ratio |\n| --- | --: | --- | --: | --: |")
    for group in (solver, serving, set_up):
        for name, ours, peer_name, peer in group():
            times = race({"ours": ours, "peer": peer}, 0.1)
            ratio = times["peer"] / times["ours"]
            print(
                f"| {name} | {times['ours']:.3g} | {peer_name} | {times['peer']:.3g} | {ratio:.2g} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
