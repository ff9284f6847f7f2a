"""Expert parallelism: Latin's equal all-to-all beside dropless top-k's, which first exchanges counts.

    torchrun --nproc-per-node 2 benchmarks/expert_parallel/seats.py [--device cuda]

Token ids follow Zipf's law. Each router first trains alone, so top-k is as even as its loss makes it.
Times are medians over steps of means over ranks; a collective's includes the wait for the slowest rank.
"""

import argparse
import os
import time
from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist

import quadroute as qr
from quadroute.routers.presets import ROUTERS

VOCABULARY, DIM, HIDDEN, LENGTH = 8192, 256, 256, 128
COUNTS = 1e6 / torch.arange(1, VOCABULARY + 1)
SHAPES = [(8, 1, 512), (8, 2, 4096), (64, 2, 4096)]
COLUMNS = ("step", "all_to_all_single", "all_gather", "all_reduce", "sent", "busiest")


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return 1000 * time.perf_counter()


@contextmanager
def timing(name, spent):
    collective = getattr(dist, name)

    def timed(*args, **kwargs):
        start = now()
        collective(*args, **kwargs)
        spent[name] += now() - start
        if name == "all_to_all_single":
            spent.update(sent=args[1].nbytes / 2**20)

    with patch.object(dist, name, timed):
        yield


def batch(embedding, tokens):
    ids = COUNTS.multinomial(tokens, replacement=True).view(-1, LENGTH).to(embedding.device)
    return (embedding[ids] + 0.5 * torch.randn_like(embedding[ids])).requires_grad_(), ids


def balanced_layer(name, experts, top_k, tokens, embedding):
    moe = qr.MoE(ROUTERS[name](DIM, experts, top_k=top_k, token_counts=COUNTS, seed=0), HIDDEN)
    dist.broadcast(moe.to(embedding.device).router.weight.detach(), 0)
    optimizer = torch.optim.Adam(moe.router.parameters(), 1e-3)
    for _ in range(100):
        routing = moe.router(*batch(embedding, min(tokens, 1024)))
        (routing.loss + 0 * routing.weights.sum()).backward()
        dist.all_reduce(moe.router.weight.grad)
        optimizer.step()
        optimizer.zero_grad()
        qr.update_balance(moe)
    qr.split_experts(moe, max_tokens=tokens)
    return moe


def step(moe, x, ids):
    spent = Counter()
    moe.zero_grad()
    dist.barrier()
    start = now()
    with timing("all_to_all_single", spent), timing("all_gather", spent), timing("all_reduce", spent):
        y, routing = moe(x, ids)
        (y.square().mean() + routing.loss).backward()
        dist.all_reduce(moe.router.weight.grad)
        qr.update_balance(moe)
    spent["step"] = now() - start
    dist.all_reduce(routing.load)
    by_rank = routing.load.view(dist.get_world_size(), -1).sum(1).float()
    spent["busiest"] = (by_rank.max() / by_rank.mean()).item()
    figures = torch.tensor([spent[column] for column in COLUMNS], device=x.device)
    dist.all_reduce(figures)
    return figures / dist.get_world_size()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    if options.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
    torch.manual_seed(0)
    embedding = torch.randn(VOCABULARY, DIM).to(options.device)
    lines = [
        "| Experts, top-k, tokens a rank | Router | Step ms | All-to-all ms | Counts ms | All-reduce ms "
        "| MiB sent | Busiest rank / mean |",
        "| --- | --- |" + " --: |" * len(COLUMNS),
    ]
    for experts, top_k, tokens in SHAPES:
        layers = {}
        for name in ("latin", "top-k"):
            torch.manual_seed(dist.get_rank())
            layers[name] = balanced_layer(name, experts, top_k, tokens, embedding)
        figures = {name: [] for name in layers}
        for _ in range(options.steps):
            x, ids = batch(embedding, tokens)
            for name, moe in layers.items():
                figures[name].append(step(moe, x, ids))
        for name, steps in figures.items():
            cells = " | ".join(f"{value:.3g}" for value in torch.stack(steps).median(0).values)
            lines.append(f"| {experts}, {top_k}, {tokens:,} | {name} | {cells} |")
    if dist.get_rank() == 0:
        print("\n".join(lines))
    dist.barrier()  # gloo can abort a process that exits just after its last exchange
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
