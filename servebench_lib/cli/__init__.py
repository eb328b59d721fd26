"""The `servebench` command. It imports nothing heavy until it can handle Ctrl-C."""

import gc
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

_YOUNG_OBJECTS = 50_000  # between two collections. At the default of 700, they take a tenth of a command's time


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 0, 1 when a gate of `compare` fails, or 2 for an error."""
    gc.set_threshold(_YOUNG_OBJECTS)
    try:
        from .dispatch import run

        return run(argv)
    except BaseException as error:
        if not _was_interrupted(error):
            raise
        print("servebench: interrupted", file=sys.stderr)
        return 130


def console() -> NoReturn:
    """Run the command, and exit without the tenth of a second that Python takes to free its objects one by one."""
    status = main()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(status)


def _was_interrupted(error: BaseException | None) -> bool:
    """Return whether Ctrl-C caused the error. An extension module that it stops raises ImportError instead."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or _was_interrupted(error.__context__))
