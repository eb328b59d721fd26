"""Run the command that the arguments name, and report its errors and warnings in one line each."""

import gc
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from ..core.errors import DataWarning, InputError
from .arguments import as_typed, parser
from .common import in_flags

_MODULES = {"explain": "capacity", "plan": "capacity", "cache": "capacity", "runs": "compare", "init": "review"}

gc.freeze()  # what was imported lives to the end, so no collection has to scan it


def run(argv: Sequence[str] | None) -> int:
    """Return the command's exit status."""
    args = None
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", DataWarning)
            args = parser().parse_args(argv)
            module = import_module(f".{_MODULES.get(args.command, args.command)}", __package__)
            status: int = getattr(module, args.command)(args) or 0
            sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (InputError, OSError, MemoryError) as error:
        text = as_typed(in_flags(" ".join(str(error).split())), args)
        print(f"servebench: error: {text or 'out of memory'}", file=sys.stderr)
        return 2
    for warning in caught:
        print(f"servebench: warning: {in_flags(str(warning.message))}", file=sys.stderr)
    return status
