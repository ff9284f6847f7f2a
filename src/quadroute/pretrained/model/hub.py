"""Reach the Hugging Face hub."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub.errors import HFValidationError
from transformers.utils import logging

from quadroute.runtime.errors import InputError


@contextmanager
def bars_on_terminal_only() -> Iterator[None]:
    """Those of transformers and of the hub, which draw into pipes too."""
    silence = logging.is_progress_bar_enabled() and not sys.stderr.isatty()
    if silence:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        if silence:
            logging.enable_progress_bar()


@contextmanager
def hub_access(name: str) -> Iterator[None]:
    try:
        with bars_on_terminal_only():
            yield
    except (OSError, HFValidationError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"{name} is not a folder, and the hub did not supply it: {cause}") from error
