"""Inference time of one MoE layer: SimplexRouter with 1.5 experts active, against softmax top-2.

    python benchmarks/simplex_inference.py

Both layers share their experts, take turns, and see random tokens. The times include routing.
"""

import time
from pathlib import Path
from statistics import median

import torch

import quadroute as qr
from quadroute.report.results import write_results

DIM, HIDDEN, EXPERTS, VOCABULARY = 512, 1024, 8, 2048
ROUNDS = 11


def batch(tokens, dtype=torch.float32):
    return torch.randn(tokens, DIM).to(dtype), torch.randint(VOCABULARY, (tokens,))


def layers():
    simplex = qr.MoE(qr.SimplexRouter(DIM, EXPERTS, top_k=2, mean_active=1.5, seed=0), hidden=HIDDEN)
    for _ in range(200):
        simplex.router(*batch(512)).weights.sum().backward()
        qr.update_balance(simplex)
    softmax = qr.MoE(qr.TopKRouter(DIM, EXPERTS, top_k=2), hidden=HIDDEN)
    softmax.experts = simplex.experts
    return simplex.eval(), softmax.eval()


def milliseconds(layer, inputs):
    started = time.perf_counter()
    layer(*inputs)
    return 1e3 * (time.perf_counter() - started)


@torch.no_grad()
def compare(pair, tokens, dtype):
    pair = [layer.to(dtype) for layer in pair]
    batches = [batch(tokens, dtype) for _ in range(ROUNDS + 1)]
    rounds = [
        [milliseconds(layer, inputs) for layer in pair[:: (-1) ** turn]][:: (-1) ** turn]
        for turn, inputs in enumerate(batches)
    ]
    simplex, softmax = map(median, zip(*rounds[1:], strict=True))
    active = sum(pair[0].router(*inputs).load.sum().item() for inputs in batches) / (tokens * len(batches))
    return {
        "tokens": tokens,
        "dtype": str(dtype).removeprefix("torch."),
        "active": active,
        "simplex_ms": simplex,
        "softmax_ms": softmax,
    }


def main():
    torch.manual_seed(0)
    pair = layers()
    cases = [
        compare(pair, tokens, dtype) for dtype in (torch.float32, torch.bfloat16) for tokens in (64, 2048)
    ]
    print(*cases, sep="\n")
    setup = {"dim": DIM, "hidden": HIDDEN, "experts": EXPERTS, "threads": torch.get_num_threads()}
    write_results(
        Path(__file__).parent / "results" / "simplex.json", "simplex-inference", {**setup, "cases": cases}
    )


if __name__ == "__main__":
    main()
