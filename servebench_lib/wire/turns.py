"""Join a rollout's rows again when each turn sends only its new ones. It needs only numpy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .frame import FrameError


class Turns:
    """The rows of one rollout, added turn by turn.

    Attributes:
        count: How many turns have been added, which is the number of the next one.
        rows: How many rows they hold, which is where the next one starts.
    """

    def __init__(self) -> None:
        self._parts: list[NDArray[Any]] = []
        self.count = self.rows = 0

    def add(self, rows: NDArray[Any], *, turn: int, first_row: int) -> None:
        """Add the next turn's rows. Any others raise `FrameError` and add nothing. Turns count from 0."""
        if turn != self.count:
            fault = f"turn {turn} is repeated" if turn < self.count else f"turn {self.count} is missing"
            raise FrameError(f"{fault}: got turn {turn}, but expected turn {self.count}")
        if first_row != self.rows:
            raise FrameError(
                f"turn {turn} starts at row {first_row:,}, but the turns before it hold {self.rows:,} rows"
            )
        if not rows.ndim or (self._parts and rows.shape[1:] != self._parts[0].shape[1:]):
            raise FrameError(f"turn {turn} has the shape {rows.shape}, which does not continue the turns before it")
        self._parts.append(rows)
        self.count += 1
        self.rows += len(rows)

    def joined(self) -> NDArray[Any]:
        """Return all rows so far, in a type that holds those of every turn."""
        if not self._parts:
            raise FrameError("no turn has been added")
        return np.concatenate(self._parts)
