import signal
import time
from contextlib import suppress

import pytest

from quadroute.cli import interrupts
from quadroute.cli.interrupts import insisting_on_interrupts


@pytest.fixture(autouse=True)
def usual_handler():
    """A test run in the background starts with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def press_and_swallow():
    with suppress(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


def test_a_swallowed_ctrl_c_is_raised_again(monkeypatch):
    monkeypatch.setattr(interrupts, "_SECONDS_TO_REPEAT", 0.2)
    with pytest.raises(KeyboardInterrupt), insisting_on_interrupts():
        press_and_swallow()
        for _ in range(6000):
            time.sleep(0.01)


def test_an_error_is_blamed_on_ctrl_c_only_after_one():
    with pytest.raises(RecursionError), insisting_on_interrupts():
        raise RecursionError
    with pytest.raises(KeyboardInterrupt), insisting_on_interrupts():
        press_and_swallow()
        raise RecursionError
