"""Times at which a whole system stands still."""

from typing import NamedTuple

import numpy as np

from ..core.stats import Array


class Stalls(NamedTuple):
    """Each stall lasts from its `start` to its `end`. The pattern repeats after `cycle_s`."""

    start: Array
    end: Array
    cycle_s: float

    @property
    def share(self) -> float:
        """The share of the time that is lost."""
        return float((self.end - self.start).sum() / self.cycle_s)

    def working_time(self, times: Array) -> Array:
        """Return these times on a clock that stops during the stalls."""
        wall, working = self._knots()
        return _cyclic(times, wall, working)

    def wall_time(self, times: Array) -> Array:
        """Return the inverse of `working_time`."""
        wall, working = self._knots()
        return _cyclic(times, working, wall)

    def _knots(self) -> tuple[Array, Array]:
        wall = np.r_[0, np.column_stack([self.start, self.end]).ravel(), self.cycle_s]
        lost_s = np.r_[0, (self.end - self.start).cumsum()].repeat(2)
        return wall, np.maximum.accumulate(wall - lost_s)


def _cyclic(times: Array, source: Array, target: Array) -> Array:
    cycles, rest = np.divmod(times, source[-1])
    return np.asarray(cycles * target[-1] + np.interp(rest, source, target))
