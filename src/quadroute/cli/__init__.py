"""The `quadroute` command. Each subcommand imports its work only when it runs, so help is quick."""

import sys
from collections.abc import Callable, Sequence
from functools import wraps
from importlib import import_module
from io import TextIOWrapper
from typing import Annotated, Any

import typer

from quadroute import __version__
from quadroute.cli.interrupts import insisting_on_interrupts
from quadroute.runtime.errors import InputError
from quadroute.runtime.printable import printable

COMMANDS = ("place", "compare", "train", "inspect", "shrink", "evaluate")
INTERRUPTED = 130

# Typer exports this class only through its subclass.
_UsageError: Any = typer.BadParameter.__base__


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status. What a user can put right takes one line."""
    if isinstance(sys.stdout, TextIOWrapper):
        # A name that the terminal's encoding lacks must not cost a finished job its table.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _app()(arguments, prog_name="quadroute", standalone_mode=False) or 0
    except _UsageError as error:
        return _fail(f"{error.format_message().rstrip('.')}; see --help", 2)
    except InputError as error:
        return _fail(str(error), 1)
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 1, error)


def _app() -> typer.Typer:
    app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.callback(invoke_without_command=True)(_quadroute)
    for name in COMMANDS:
        app.command(name)(_interruptible(import_module(f"{__name__}.{name}").command))
    return app


def _quadroute(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version and exit.")] = False,
) -> None:
    """Compare and train mixture-of-experts routers, and shrink pretrained models."""
    if version or context.invoked_subcommand is None:
        print(f"quadroute {__version__}" if version else context.get_help())
        raise typer.Exit


def _interruptible(command: Callable[..., None]) -> Callable[..., int | None]:
    """Typer exits silently on Ctrl-C; say that it happened, with any advice that the job attached."""

    @wraps(command)
    def run(**options: Any) -> int | None:
        try:
            with insisting_on_interrupts():
                command(**options)
        except KeyboardInterrupt as error:
            return _fail("interrupted", INTERRUPTED, error)
        return None

    return run


def _fail(message: str, status: int, error: BaseException | None = None) -> int:
    line = "; ".join([message, *getattr(error, "__notes__", [])])
    print(f"quadroute: {printable(line)}", file=sys.stderr)
    return status
