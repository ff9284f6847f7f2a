import os
import subprocess
import sys
from threading import Barrier, Event, current_thread, main_thread

import numpy as np
import pytest
import torch

from quadroute.runtime import threads
from quadroute.runtime.threads import parallel_for


@pytest.fixture(autouse=True)
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    assert torch.get_num_threads() == 3
    torch.set_num_threads(before)


def visits(count, grain=1):
    def visit(start, stop, counts):
        counts[start:stop] += 1

    counts = np.zeros(count)
    parallel_for(visit, count, counts, grain=grain)
    return counts


@pytest.mark.parametrize(("count", "grain"), [(0, 1), (5, 10), (1001, 1), (1001, 300)])
def test_every_item_is_visited_once(count, grain):
    assert (visits(count, grain) == 1).all()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("in_caller", [True, False])
def test_an_error_in_any_thread_reaches_the_caller(error, in_caller):
    both_started = Barrier(2, timeout=30)

    def fail(start, stop):
        both_started.wait()
        if (current_thread() is main_thread()) == in_caller:
            raise error

    with pytest.raises(error):
        parallel_for(fail, 2)


def test_a_job_does_not_wait_for_threads_that_are_busy():
    release = Event()
    others = [threads._pool().submit(release.wait, 30) for _ in range(os.cpu_count())]
    counts = visits(100)
    assert not any(other.done() for other in others)
    release.set()
    assert (counts == 1).all()


def test_the_pool_needs_no_torch_and_works_while_python_exits():
    code = """
import atexit, sys
from quadroute.runtime.threads import parallel_for, thread_count

@atexit.register
def last_job():
    seen = []
    parallel_for(lambda start, stop: seen.extend(range(start, stop)), 50)
    print(thread_count(), sorted(seen) == list(range(50)), "torch" in sys.modules)
"""
    environment = os.environ | {"OMP_NUM_THREADS": "3"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["3", "True", "False"], done.stderr
