"""Make one Ctrl-C enough.

Python raises it wherever the program happens to be. Inside torch's import of NumPy, or a callback of Numba's
compiler, it is swallowed, and often comes back later as an unrelated error.
"""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Timer, current_thread, main_thread
from typing import Any

# Long enough for a job that did notice to draw its report.
_SECONDS_TO_REPEAT = 5.0


@contextmanager
def insisting_on_interrupts() -> Iterator[None]:
    """After Ctrl-C, raise it again until the block ends, and take any other error for its doing."""
    if current_thread() is not main_thread() or signal.getsignal(signal.SIGINT) != signal.default_int_handler:
        yield
        return
    repeats: list[Timer] = []
    report = sys.unraisablehook

    def interrupt(*_: Any) -> None:
        repeats.append(timer := Timer(_SECONDS_TO_REPEAT, signal.raise_signal, [signal.SIGINT]))
        timer.start()
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    sys.unraisablehook = lambda swallowed: None if repeats else report(swallowed)
    try:
        yield
    except Exception as error:
        if repeats:
            raise KeyboardInterrupt from error
        raise
    finally:
        for timer in repeats:
            timer.cancel()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.unraisablehook = report
