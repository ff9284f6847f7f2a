import pytest
import torch
from torch.nn.functional import layer_norm, normalize

import quadroute as qr

DIM, EXPERTS = 16, 8


def scores(router, x):
    return layer_norm(x @ router.weight.T, (EXPERTS,)) * router.log_scale.exp()


def test_with_no_overlap_weights_and_gradients_are_the_solvers(device):
    router, x = (
        qr.SimplexRouter(DIM, EXPERTS, EXPERTS, overlap=0).to(device),
        torch.randn(50, DIM, device=device),
    )
    routing = router(x)
    both = routing.dense(), qr.solve(torch.eye(EXPERTS, device=device), scores(router, x), simplex=True).x
    torch.testing.assert_close(*both)
    gradients = (torch.autograd.grad(each.square().sum(), router.weight) for each in both)
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)
    assert torch.equal(routing.experts < 0, routing.weights == 0)


def test_with_overlap_the_weights_are_optimal():
    router, x = qr.SimplexRouter(DIM, EXPERTS, EXPERTS, overlap=0.5), torch.randn(50, DIM)
    weights, rows = router(x).dense(), normalize(router.weight)
    gradient = weights @ torch.eye(EXPERTS).lerp(rows @ rows.T, 0.5) - scores(router, x)
    assert ((weights * gradient).sum(1) - gradient.amin(1)).max() < 1e-5


@pytest.mark.parametrize(("top_k", "mean_active"), [(2, 1.5), (4, 1.2), (4, 3.0)])
def test_updates_reach_mean_active_with_even_loads(top_k, mean_active):
    router = qr.SimplexRouter(DIM, EXPERTS, top_k, mean_active=mean_active)
    x, ids = torch.randn(1000, DIM) + 1, torch.arange(1000)
    for _ in range(250):
        routing = router(x, ids)
        routing.weights.sum().backward()
        qr.update_balance(router)
    assert routing.load.sum() / 1000 == pytest.approx(mean_active, rel=0.03)
    assert routing.load.max() < 1.2 * routing.load.float().mean()


def test_token_ids_draw_a_token_to_its_cell():
    router, ids = qr.SimplexRouter(DIM, EXPERTS, prior=50), torch.arange(100)
    experts = router(torch.randn(100, DIM), ids).experts
    assert ((experts[:, :, None] == router.table(ids)[:, None]).any(-1) | (experts < 0)).all()
