"""Batches of `nnls(Z, y, simplex=True)` against SPAMS and a DAQP loop.

python -m benchmarks.solver_batches

Times are microseconds a problem, with Z'Z, Z'y and our certificate included. SPAMS has the same threads, its
own memory layout, and the faster of its two settings. DAQP's loop has one thread, and is given Z'Z and Z'y.
"""

import time
import timeit

import daqp
import numpy as np
import spams
import torch

import quadroute as qr


def problems(size, optimum, rng):
    """Batches that take SPAMS some tens of milliseconds."""
    Z = rng.normal(size=(2 * size, size))
    count = {
        "sparse": 400_000 // size,
        "medium": 2_000_000 // size**2 + 500,
        "dense": 1_500_000 // size**2 + 40,
    }
    noise = rng.normal(size=(count[optimum], 2 * size))
    if optimum == "dense":
        return Z, rng.dirichlet(np.ones(size), len(noise)) @ Z.T + 0.3 * noise / size**0.5
    return Z, noise * (1.5 * size**0.5 if optimum == "sparse" else 1)


def seconds(run, repeat):
    # The pause lets the last contender's BLAS or OpenMP threads stop spinning.
    time.sleep(0.15)
    # Threads that have just woken may share a core for a while, so short runs are repeated for longer.
    samples = []
    while len(samples) < repeat or sum(samples) < 0.2:
        samples.append(timeit.timeit(run, number=1))
    return min(samples)


def daqp_loop(A, b):
    size = len(A)
    upper, lower = np.append(np.full(size, 1e30), 1.0), np.append(np.zeros(size), 1.0)
    ones, sense = np.ones((1, size)), np.append(np.zeros(size), 5).astype(np.intc)
    return np.array([daqp.solve(A, -row, ones, upper, lower, sense, primal_tol=1e-12)[0] for row in b])


def measure(size, optimum, rng):
    Z, y = problems(size, optimum, rng)
    columns, threads = np.asfortranarray(Z), torch.get_num_threads()
    x = qr.nnls(Z, y, simplex=True).x
    ours = seconds(lambda: qr.nnls(Z, y, simplex=True), 5) / len(y)
    theirs = min(
        seconds(
            lambda gram=gram: spams.decompSimplex(y.T, columns, gram, threads), 3 if gram or size < 64 else 1
        )
        for gram in (True, False)
    )
    A, b = Z.T @ Z, y[: 10 + 20_000 // size**2] @ Z
    error = np.abs(daqp_loop(A, b) - x[: len(b)]).max()
    return (x > 0).sum(1).mean(), ours, theirs / len(y), seconds(lambda: daqp_loop(A, b), 2) / len(b), error


def main():
    rng, ratios = np.random.default_rng(0), []
    print(f"{torch.get_num_threads()} threads")
    print("   n optimum support     ours    SPAMS ratio     DAQP ratio  from DAQP")
    for size in (8, 16, 32, 64, 128, 256):
        for optimum in ("sparse", "medium", "dense"):
            support, ours, theirs, loop, error = measure(size, optimum, rng)
            ratios.append(theirs / ours)
            print(
                f"{size:4} {optimum:7} {support:7.1f} {1e6 * ours:8.2f} {1e6 * theirs:8.2f}"
                f" {theirs / ours:5.1f} {1e6 * loop:8.1f} {loop / ours:5.0f} {error:10.0e}"
            )
    print(f"SPAMS: {min(ratios):.1f}x at least, {np.exp(np.log(ratios).mean()):.1f}x in the geometric mean")


if __name__ == "__main__":
    main()
