"""A Latin layer's forward and backward pass on the CPU, against transformers' back ends."""

import sys
import time
import warnings
from itertools import product
from statistics import geometric_mean, median

import torch

from benchmarks.layer_cases import Case

SHAPES = [(8, 2, 256, 256), (64, 4, 256, 128), (256, 8, 256, 64)]
TOKENS = [512, 4096, 16384]


def race(steps, seconds):
    """Median milliseconds of each step, taking turns so that all meet the same machine."""
    for step in steps.values():
        step()
    times, end = {name: [] for name in steps}, time.perf_counter() + seconds
    while time.perf_counter() < end or len(next(iter(times.values()))) < 7:
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            times[name].append(1e3 * (time.perf_counter() - start))
    return {name: median(values) for name, values in times.items()}


def saved_megabytes(forward, module):
    """What the forward pass keeps for the backward pass, parameters aside."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    for parameter in module.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values()) / 1e6


def measure(case):
    moe, (block, config) = case.latin(), case.transformers()
    ours, theirs = (lambda: moe(case.x, case.ids)[0]), (lambda: block(case.x))

    def back_end(name):
        def forward():
            config._experts_implementation = name
            return theirs()

        return case.step(forward, block)

    # The eager loop's backward pass makes a full-size gradient for each expert, so it can win only with few.
    peers = ["eager", "grouped_mm"] if case.experts <= 16 else ["grouped_mm"]
    times = race(
        {"bare": case.products(), "ours": case.step(ours, moe)} | {n: back_end(n) for n in peers}, 1.0
    )
    pull = torch.randn(case.tokens, case.top_k)
    routing = {
        "routing": case.step(lambda: moe.router(case.x, case.ids).weights.flatten(0, 1), moe.router, pull),
        "peer routing": case.step(lambda: block.gate(case.x.flatten(0, 1))[1], block.gate, pull),
    }
    memory = {"MB": saved_megabytes(ours, moe), "peer MB": saved_megabytes(theirs, block)}
    best = {"bare": times["bare"], "ours": times["ours"], "peer": min(times[name] for name in peers)}
    return case.describe() | best | race(routing, 0.2) | memory


def main(dtypes):
    warnings.filterwarnings("ignore", ".*(spare seats|balance updates)")
    rows = []
    for dtype, (experts, top_k, dim, hidden), tokens in product(dtypes, SHAPES, TOKENS):
        rows.append(measure(Case(experts, top_k, tokens, dim, hidden, getattr(torch, dtype))))
        if len(rows) == 1:
            print(*rows[0], sep=" | ")
        print(
            *(f"{value:.2f}" if isinstance(value, float) else value for value in rows[-1].values()), sep=" | "
        )
    print(f"layer: {geometric_mean(row['peer'] / row['ours'] for row in rows):.2f}x the peer")
    print(f"routing: {geometric_mean(row['peer routing'] / row['routing'] for row in rows):.2f}x the peer")
    shares = [(row["ours"] - row["bare"]) / (row["peer"] - row["bare"]) for row in rows]
    print(f"overhead over the peer's: median {median(shares):.2f}, worst {max(shares):.2f}")


if __name__ == "__main__":
    main(sys.argv[1:] or ["float32", "bfloat16"])
