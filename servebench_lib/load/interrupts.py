"""What an interrupted measurement had gathered.

This is the library's only state: an interrupt in Jupyter ends the cell before anything is assigned.
"""

import asyncio
import sys

import pandas as pd

from ..core.errors import InputError

INTERRUPTS = (asyncio.CancelledError, KeyboardInterrupt)
kept: dict[str, pd.DataFrame] = {}


def interrupted_result(*, calls: bool = False) -> pd.DataFrame:
    """Return what the last interrupted `measure` or `sweep` had gathered.

    Of a sweep, that is its table of the loads that were finished. With `calls`, it is every call of those loads and of
    the unfinished one, with its load in the column `rate` or `clients`.
    """
    if not kept:
        raise InputError("no measurement has been interrupted after its warm-up")
    return kept["calls" if calls else "result"]


def keep(interrupt: BaseException, result: pd.DataFrame, calls: pd.DataFrame) -> None:
    """Keep both tables and say so, once. The interrupt carries its `calls` on to the sweep that it passes through."""
    if not hasattr(interrupt, "calls"):
        print("Interrupted; sb.load.interrupted_result() has what was gathered.", file=sys.stderr)
    vars(interrupt)["calls"] = calls
    kept.update(result=result, calls=calls)
