"""The shares of requests that failed, got stuck or froze, and whether such a share changed."""

import math
from typing import Any

import numpy as np
import pandas as pd

from ..core.stats import Array, binomial_interval
from ..core.table import failed_share
from .intervals import Samples
from .sides import MIN_REQUESTS, Sides

STRAGGLER_FACTOR = 5  # times the better side's p90
STRAGGLER_MARGIN_S = 0.25
STRETCHES = 40  # of the shorter side, in which rare events are looked for


def judge_share(marks: Samples, confidence: float, min_change: float) -> dict[str, Any]:
    """Return the verdict on a share, with its ratio's interval. `marks` are 1 for each request that counts.

    One stall hits many requests, so a change in the counts must show over time too: in the blocks' shares, or as
    separate episodes on one side.
    """
    baseline, candidate = marks.pooled
    # Given the total, the candidate's count is binomial.
    bounds = np.array(binomial_interval(int(candidate.sum()), int(baseline.sum() + candidate.sum())))
    with np.errstate(divide="ignore"):
        low, high = bounds / (1 - bounds) * len(baseline) / len(candidate)
    change = marks.difference(np.mean, confidence)
    stretch = min(len(baseline), len(candidate)) / STRETCHES
    episodes = [_episodes(side, round(len(side) / stretch)) for side in (baseline, candidate)]

    verdict = "no_difference"
    if low > 1 and (change.low > 0 or episodes[1] >= 2 + 3 * episodes[0]):
        verdict = "worse"
    elif high < 1 and (change.high < 0 or episodes[0] >= 2 + 3 * episodes[1]):
        verdict = "better"
    unsure = verdict == "no_difference" and max(change.high, -change.low) > min_change
    judged = {"verdict": verdict, "inconclusive": unsure}
    if verdict == "no_difference" or not baseline.any():
        return judged
    return judged | {"ratio_low": low, "ratio_high": high}


def _episodes(marks: Array, stretches: int) -> int:
    """Return the number of separate episodes with a marked request. A long one counts once for three stretches."""
    hit = np.r_[False, [stretch.any() for stretch in np.array_split(marks, stretches)], False]
    lengths = np.diff(np.flatnonzero(np.diff(hit)))[::2]
    return int(np.ceil(lengths / 3).sum())


def stragglers(times_s: Samples, *, allow_backlog: bool) -> Samples | None:
    """Mark the requests far beyond the better side's p90, which may be too few for any percentile to show.

    With `allow_backlog`, the bar rises where a request's neighbours are slow too: that is for percentiles to judge.
    """
    if times_s.size < MIN_REQUESTS:
        return None
    usual_s = min(np.quantile(side, 0.9) for side in times_s.pooled)
    bar_s = max(STRAGGLER_FACTOR * usual_s, usual_s + STRAGGLER_MARGIN_S)

    def late(run: Array) -> Any:
        window = max(2 * len(run) // STRETCHES, 15)
        nearby_s = pd.Series(run).rolling(window, min_periods=1, center=True).median().to_numpy()
        backlog = np.maximum(nearby_s / (np.median(run) or math.inf), 1) if allow_backlog else 1
        return run > bar_s * backlog

    marks = Samples([list(map(late, side)) for side in times_s.sides])
    return marks if any(map(np.any, marks.pooled)) else None


def failures(sides: Sides) -> tuple[Samples, Array]:
    """Return a mark for each failed request, and each side's failure rate. A rate that cannot be known is NaN."""
    # Arrivals alone read as a workload. Beside a run that has answers, they are a run that got none.
    any_answers = any(run.has_answers for run in sides.runs)
    marks = sides.samples(lambda run: ~run.rows["ok"] | (any_answers and not run.has_answers))
    rates = pd.Series(marks.values(np.mean)).fillna(sides.means(lambda run: [failed_share(run.requests)])[0])
    hidden = sides.means(lambda run: [run.source.hides_failures])[0] > 0
    if hidden.any() and not rates[1] > rates[0]:  # fewer failures on record are not fewer failures
        return sides.samples(lambda _: []), rates.mask(hidden & (rates == 0)).to_numpy()
    return marks, rates.to_numpy()
