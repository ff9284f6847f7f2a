"""65,536 simplex problems on a GPU, against batched FISTA run to the same objective.

python -m benchmarks.gpu_solver [--compiled]
"""

import json
import sys
import time

import torch

import quadroute as qr

COUNT = 65_536
# FISTA may stop once 99% of its objectives are this close to ours. It is told when, and pays for no test.
GAP, MAX_STEPS = 1e-6, 2_000


def problems(size, optimum, kind, count, device):
    """Twice as many rows as variables give a condition number near 30; a common factor, thousands."""
    Z = torch.randn(count if kind == "one each" else 1, 2 * size, size, device=device) / (2 * size) ** 0.5
    if kind == "shared, correlated":
        Z += 2 * torch.randn_like(Z[:, :, :1])
    A, noise = Z.mT @ Z, torch.randn(count, size, device=device)
    if optimum == "sparse":
        return A, 0.5 * noise
    return A, times(A, torch.randn_like(noise).softmax(1)) + 0.3 * noise / size


def times(A, x):
    return x @ A[0] if len(A) == 1 else (x[:, None] @ A)[:, 0]


def fista_step(A, b, length, x, y, momentum):
    """One step with adaptive restarts, and the exact projection by sorting."""
    point = y - length * (times(A, y) - b)
    ranks = torch.arange(1, b.shape[1] + 1, device=b.device)
    level = ((point.sort(1, descending=True).values.cumsum(1) - 1) / ranks).amax(1, keepdim=True)
    new = (point - level).clamp(min=0)
    momentum = torch.where(((y - new) * (new - x)).sum(1, keepdim=True) > 0, 1.0, momentum)
    following = (1 + (1 + 4 * momentum**2).sqrt()) / 2
    return new, new + (momentum - 1) / following * (new - x), following


def fista(step, A, b, length, steps):
    x = torch.full_like(b, 1 / b.shape[1])
    state = (x, x.clone(), torch.ones_like(b[:, :1]))
    for _ in range(steps):
        state = step(A, b, length, *state)
        yield state[0]


def step_length(A):
    """1 / the largest eigenvalue, by power iteration. FISTA gets it free of charge."""
    vector = torch.randn_like(A[:, 0])
    for _ in range(60):
        vector = times(A, vector / vector.norm(dim=1, keepdim=True))
    return 1 / vector.norm(dim=1, keepdim=True)


def objective(A, b, x):
    x = x.double() / x.double().sum(1, keepdim=True)
    return (x * (0.5 * times(A, x) - b)).sum(1)


def steps_needed(A, b, length, answer):
    exact = A.double()
    target = objective(exact, b, answer)
    for steps, x in enumerate(fista(fista_step, A, b, length, MAX_STEPS), 1):
        if (objective(exact, b, x) - target <= GAP * target.abs()).float().mean() >= 0.99:
            return steps
    return MAX_STEPS


def milliseconds(run, device):
    samples = []
    while len(samples) < 4 and sum(samples[1:]) < 100:
        torch.get_device_module(device).synchronize()
        began = time.perf_counter()
        run()
        torch.get_device_module(device).synchronize()
        samples.append(1e3 * (time.perf_counter() - began))
    return min(samples)


def measure(size, optimum, kind, count, step, device):
    A, b = problems(size, optimum, kind, count, device)
    solution = qr.solve(A, b.requires_grad_(), simplex=True, check=False)
    slopes, plain, length = torch.randn_like(b), b.detach(), step_length(A)
    steps = steps_needed(A, plain, length, solution.x.detach())
    ours = milliseconds(lambda: qr.solve(A, plain, simplex=True, check=False), device)
    theirs = milliseconds(lambda: all(x is not None for x in fista(step, A, plain, length, steps)), device)
    row = {
        "variables": size,
        "optimum": optimum,
        "matrix": kind,
        "support": (solution.x > 0).sum().item() / count,
        "solved": solution.solved.float().mean().item(),
        "ours_ms": ours,
        "backward_ms": milliseconds(
            lambda: torch.autograd.grad(solution.x, b, slopes, retain_graph=True), device
        ),
        "fista_ms": theirs,
        "fista_steps": steps,
        "speedup": theirs / ours,
    }
    print(json.dumps(row), flush=True)
    return row


def main(*, compiled=False, count=COUNT, device="cuda"):
    torch.manual_seed(0)
    torch._dynamo.config.recompile_limit = 32
    step = torch.compile(fista_step, dynamic=False) if compiled else fista_step
    return [
        measure(size, optimum, kind, count, step, device)
        for size in (16, 32, 64)
        for kind in ("shared", "shared, correlated", "one each")
        for optimum in ("sparse", "dense")
    ]


if __name__ == "__main__":
    main(compiled="--compiled" in sys.argv)
