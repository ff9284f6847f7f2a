import numpy as np
import pytest
import torch

from quadroute.runtime.team import team_for
from quadroute.runtime.threads import parallel_for

pytestmark = pytest.mark.parametrize("run", [parallel_for, team_for])


@pytest.fixture(autouse=True)
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    assert torch.get_num_threads() == 3
    torch.set_num_threads(before)


@pytest.mark.parametrize(("count", "grain"), [(0, 1), (5, 10), (1001, 1), (1001, 300)])
def test_every_item_is_visited_once(run, count, grain):
    def visit(start, stop, visits):
        visits[start:stop] += 1

    visits = np.zeros(count)
    run(visit, count, visits, grain=grain)
    assert (visits == 1).all()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_in_any_thread_reaches_the_caller(run, error):
    def fail(start, stop):
        if stop == 100:
            raise error

    with pytest.raises(error):
        run(fail, 100)
