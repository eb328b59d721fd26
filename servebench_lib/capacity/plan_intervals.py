"""The intervals of a plan's latencies, at one load and along its curve."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..core.stats import Estimate, interval_of_draws
from ..pipeline.model import Model
from .baseline import MODEL_ERROR
from .deployments import point_of
from .levers import Levers
from .predictions import with_ends
from .sustained import Point
from .unseen import chunk_cost_ends, widened_by

_TIMES = ("ttft_s", "tpot_s")


class Latencies(NamedTuple):
    """The fit's own steady state, and its times with their intervals."""

    point: Point
    ttft: Estimate
    tpot: Estimate

    def columns(self) -> dict[str, float]:
        """Return both times with the ends of their intervals."""
        names = [column for name in _TIMES for column in with_ends(name)]
        return dict(zip(names, (*self.ttft, *self.tpot), strict=True))


def latencies_of(model: Model, q: float, levers: Levers, points: Sequence[Point]) -> Latencies:
    """Return a change's latencies, given its steady state in each of the model's draws."""
    best = points[0]
    ends = [point_of(model, end, q) for end in chunk_cost_ends(model, levers)]
    past_busiest = np.fmax(best.most_decoding / model.most_decoding, 1)
    error = MODEL_ERROR * math.hypot(0.5, math.log(past_busiest))

    def estimate(name: str) -> Estimate:
        of_draws = interval_of_draws(np.array([getattr(point, name) for point in points]), error)
        return widened_by(of_draws, (getattr(end, name) / of_draws.value for end in ends))

    return Latencies(best, *map(estimate, _TIMES))


def with_intervals(curve: pd.DataFrame, model: Model, q: float, systems: dict[str, Levers]) -> pd.DataFrame:
    """Return the curve of these systems with its intervals. While a backlog grows, the times have none.

    Near saturation, a refit that is far slower widens an interval just as far downwards. Latency rises with load, so
    each interval is cut to those of the lighter and the heavier loads.
    """
    rows = {}
    for index, row in curve[~curve["saturated"]].iterrows():
        levers = systems[row["system"]]._replace(traffic=row["traffic"])
        points = [point_of(model, levers, q, draw) for draw in range(len(model.draws))]
        rows[index] = latencies_of(model, q, levers, points).columns()

    ends = {}
    for value, low, high in map(with_ends, _TIMES):
        found = pd.DataFrame(list(rows.values()), list(rows), [low, high], float).reindex(curve.index)
        ends[low] = found[low].groupby(curve["system"]).cummax().clip(upper=curve[value])
        ends[high] = found[high][::-1].groupby(curve["system"]).cummin()[::-1].clip(lower=curve[value])
    return curve.assign(**ends)
