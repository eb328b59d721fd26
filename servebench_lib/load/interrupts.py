"""What an interrupted measurement had gathered.

This is the library's only state: an interrupt in Jupyter ends the cell before anything is assigned.
"""

import asyncio
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import pandas as pd

from ..core.errors import InputError
from ..core.words import counted

_kept: dict[str, pd.DataFrame] = {}
_sweep_calls: ContextVar[list[pd.DataFrame] | None] = ContextVar("sweep_calls", default=None)


def interrupted_result(*, calls: bool = False) -> pd.DataFrame:
    """What the last interrupted `measure` or `sweep` had gathered.

    Of a sweep, that is its table of the loads that were finished. With `calls`, it is every call of those loads and of
    the unfinished one, with its load in the column `rate` or `clients`.
    """
    if not _kept:
        raise InputError("no measurement has been interrupted after its warm-up")
    return _kept["calls" if calls else "result"]


def forget() -> None:
    _kept.clear()


def keep_calls(calls: pd.DataFrame) -> None:
    """Keep the calls of an interrupted run, or hand them to the sweep that it is part of."""
    unfinished = _sweep_calls.get()
    if unfinished is not None:
        unfinished.append(calls)
        return
    _kept.update(result=calls, calls=calls)
    print(f"Interrupted; load.interrupted_result() has the {len(calls):,} rows.", file=sys.stderr)


@contextmanager
def keeping_sweep(finished: list[pd.DataFrame], table: Callable[[], pd.DataFrame], load: str) -> Iterator[None]:
    """If the body is interrupted, keep the sweep's `table()` and all its calls. `load` is "rate" or "clients"."""
    unfinished: list[pd.DataFrame] = []
    token = _sweep_calls.set(unfinished)
    try:
        yield
    except (asyncio.CancelledError, KeyboardInterrupt):
        runs = [run.assign(**{load: run.attrs["load"][load]}) for run in (*finished, *unfinished)]
        calls = pd.concat(runs, ignore_index=True) if runs else pd.DataFrame()
        _kept.update(result=table(), calls=calls)
        print(
            f"Interrupted; load.interrupted_result() has {counted(len(finished), 'finished load')}, "
            f"and load.interrupted_result(calls=True) has {counted(len(calls), 'call')}.",
            file=sys.stderr,
        )
        raise
    finally:
        _sweep_calls.reset(token)
