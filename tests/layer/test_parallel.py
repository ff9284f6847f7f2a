import json
import os
import socket
import subprocess
import sys

import pytest
import torch

import quadroute as qr
from tests.layer import parallel_cases


@pytest.fixture(scope="module", params=[2, 4])
def outcomes(request, tmp_path_factory):
    """Each rank's outcome of each case, from one start of the processes."""
    folder, ranks = tmp_path_factory.mktemp("ranks"), request.param
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    settings = {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, parallel_cases.__file__, folder]
    workers = [
        subprocess.Popen([*command, str(rank), str(ranks)], env=os.environ | settings)
        for rank in range(ranks)
    ]
    try:
        for worker in workers:
            worker.wait(timeout=900)
    finally:
        for worker in workers:
            worker.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]


@pytest.mark.parametrize("case", parallel_cases.CASES)
def test_on_every_rank(outcomes, case):
    for outcome in outcomes:
        if outcome.get(case) != "passed":
            pytest.fail(outcome.get(case, "an earlier case failed"), pytrace=False)


def test_splitting_needs_a_process_group_and_a_layer():
    with pytest.raises(ValueError, match="init_process_group"):
        qr.split_experts(parallel_cases.Model("latin"))
    with pytest.raises(ValueError, match=r"no quadroute\.MoE"):
        qr.split_experts(torch.nn.Linear(2, 2))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["latin", "top-k"])
def test_split_experts_on_one_gpu_equal_whole_ones(name):
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        model, reference = parallel_cases.Model(name).cuda(), parallel_cases.Model(name).cuda()
        qr.split_experts(model, max_tokens=parallel_cases.MAX_TOKENS)
        for each in (model, reference):
            each(*(tensor.cuda() for tensor in parallel_cases.batch(1, 0)))[1].backward()
        for parameter, expected in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(
                parallel_cases.whole(parameter.grad), expected.grad, rtol=1e-3, atol=1e-4
            )
    finally:
        torch.distributed.destroy_process_group()
