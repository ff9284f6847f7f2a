import pytest

from quadroute.qp import plan


@pytest.fixture(params=["direct", "cg"])
def method(request):
    return request.param


@pytest.fixture(params=["kernel", "lapack", "cg"])
def path(request, monkeypatch):
    """A `method`, with the direct path's choice forced so that small problems reach LAPACK too."""
    if request.param == "lapack":
        monkeypatch.setattr(plan, "LARGE_SIZE", 1)
    return "cg" if request.param == "cg" else "direct"
