"""What copies and a capacity factor do to a pretrained model's step time and to its busiest rank.

    torchrun --nproc-per-node 2 benchmarks/expert_parallel/copies.py TEXT...

A step is the forward and backward pass of the first layers, without the output head or an optimiser, in
float32. Each step takes fresh windows from one of the texts, and the settings take turns on it.
"""

import argparse
import time
from copy import deepcopy
from itertools import product
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch
import torch.distributed as dist
from transformers import AutoModel, AutoTokenizer

import quadroute as qr
from quadroute.layer.parallel import experts as split

WINDOW = 256


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=512, help="on each rank")
    parser.add_argument("--redundant", type=int, default=4, help="copies in each layer, over all ranks")
    parser.add_argument("--steps", type=int, default=6, help="after one that is not counted")
    parser.add_argument("--rows-only", action="store_true", help="no backward pass and no times")
    return parser.parse_args()


def batches(options):
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    texts = [tokenizer(path.read_text(encoding="utf-8")[:300_000]).input_ids for path in options.texts]
    generator = torch.Generator().manual_seed(dist.get_rank())
    for step in range(options.steps + 1):
        windows = torch.tensor(texts[step % len(texts)]).unfold(0, WINDOW, WINDOW)
        yield windows[torch.randperm(len(windows), generator=generator)[: options.tokens // WINDOW]]


def run_step(model, ids, backward):
    """The seconds taken, and the rows on the busiest rank in each round of each layer."""
    arrived, send = [], split.to_experts

    def counting(*arguments):
        rows = send(*arguments)
        arrived.append(len(rows))
        return rows

    dist.barrier()
    start = time.perf_counter()
    with patch.object(split, "to_experts", counting), torch.set_grad_enabled(backward):
        hidden = model(ids, use_cache=False).last_hidden_state
    if backward:
        hidden.float().square().mean().backward()
    dist.barrier()
    seconds = time.perf_counter() - start
    model.zero_grad()
    dist.all_reduce(busiest := torch.tensor(arrived), dist.ReduceOp.MAX)
    return seconds, busiest.tolist()


def main():
    options = parse_options()
    dist.init_process_group("gloo")
    ranks = dist.get_world_size()
    whole = AutoModel.from_pretrained(options.model, num_hidden_layers=options.layers, dtype="float32")
    whole.train().embed_tokens.requires_grad_(False)
    models = {}
    for redundant, factor in product((0, options.redundant), (None, 1.1)):
        model = models[redundant, factor] = deepcopy(whole, {id(whole.embed_tokens): whole.embed_tokens})
        qr.split_experts(model, max_tokens=options.tokens, redundant=redundant, capacity_factor=factor)
    steps = [
        [run_step(model, ids, not options.rows_only) for model in models.values()] for ids in batches(options)
    ]
    even = options.tokens * whole.config.num_experts_per_tok
    lines = [
        "| Ranks | Copies | Capacity factor | Peak rows | Peak / even | Mean / even | Rounds | Step, s |",
        "|" + " --: |" * 8,
    ]
    for (redundant, factor), results in zip(models, zip(*steps[1:], strict=True), strict=True):
        seconds = sorted(each for each, _ in results)
        rows = [each for _, busiest in results for each in busiest]
        calls = options.steps * options.layers
        timing = "" if options.rows_only else f"{median(seconds):.2f} ({seconds[0]:.2f} to {seconds[-1]:.2f})"
        lines.append(
            f"| {ranks} | {redundant} | {factor or ''} | {max(rows):,} | {max(rows) / even:.3f} "
            f"| {sum(rows) / calls / even:.3f} | {len(rows) / calls:.2f} | {timing} |"
        )
    if dist.get_rank() == 0:
        print("\n".join(lines))
    dist.barrier()  # gloo can abort a process that exits just after its last exchange
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
