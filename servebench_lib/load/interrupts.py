"""What an interrupted measurement had gathered.

This is the library's only state. An interrupt in Jupyter ends the cell before anything is
assigned, so there is nobody to hand the rows to.
"""

from collections import deque

import pandas as pd

from ..core.errors import InputError

_last: deque[pd.DataFrame] = deque(maxlen=1)


def keep(table: pd.DataFrame) -> None:
    _last.append(table)


def interrupted_result() -> pd.DataFrame:
    """What the last interrupted `measure` or `sweep` had gathered."""
    if not _last:
        raise InputError("no measurement has been interrupted")
    return _last[0]
