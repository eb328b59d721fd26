"""The residual check against time. One scan finds the stretches of a run in which some time of its requests gathers.

In what a fit leaves unexplained, they are a *period*, if a model of their own wins by the penalised likelihood. In the
whole time, they are *episodes*: each covers at most a fifth of the run, holds 8% of its time, is 1.8 times as slow as
the rest, and has ten times the excess of the next worst stretch.
"""

import math
from dataclasses import replace

import numpy as np

from ..core.stats import Array
from .selection import Regime, applied, fit_interval
from .thresholds import MIN_REQUESTS

_MOST_STRETCHES = 3
_LEAST_REQUESTS = 10
_LEAST_SHARE = 0.08  # of the run's time in all requests
_LONGEST = 0.2  # of the run's length
_SLOWER = 1.8  # times the mean of the rest
_STANDS_OUT = 10.0  # times the excess of the run's next worst stretch
_PAUSE = 4  # mean gaps between arrivals
_LEAST_FOR_OWN_MODEL = 5 * MIN_REQUESTS
_NOISE = 0.03  # the unexplained share of a request's time that is as good as none
_MUCH_MORE = 3.0  # times the unexplained share of the rest
_NEARLY_ALL = 0.95
_CLEAR_GAIN = 0.5  # in the penalised log-likelihood, for each request


def with_found_period(usual: Regime) -> list[Regime]:
    """Return the fit, and another for the period in which its residuals gather, if there is one.

    Residuals in most of the run are no period. They show a fit that failed, as under a backlog that keeps growing.
    """
    rows = np.flatnonzero(usual.covers)
    share = usual.seconds.rest_s[rows] / np.maximum(usual.interval.duration[rows], 1e-12)
    period = rows[_much_unexplained(usual.interval.start[rows], share)]
    if not _LEAST_FOR_OWN_MODEL <= len(period) <= len(rows) / 2 or not usual.interval.timed:
        return [usual]
    own = fit_interval(usual.interval.around(period))
    if own is None or own.fit.poor:
        return [usual]
    to_beat = applied(own.interval, usual.model, usual.fit.mixture).score
    if own.fit.score > to_beat - _CLEAR_GAIN * len(period):
        return [usual]
    covers = usual.covers.copy()
    covers[period] = False
    return [replace(usual, covers=covers), replace(own, usual=False)]


def _much_unexplained(start: Array, share: Array) -> Array:
    """Return the places of the requests in the stretches whose `share` is far larger than that of the rest."""
    stretches, elsewhere = _worst_stretches(start, share + _NOISE)
    found = np.zeros(len(start), bool)
    for stretch in stretches:
        inside = share[stretch]
        found[stretch] = len(inside) >= MIN_REQUESTS and inside.mean() > _MUCH_MORE * elsewhere
    places = np.flatnonzero(found)
    if not len(places):
        return places
    # One stretch can span two and the calm between them, which stands out only in a scan of that stretch.
    narrower = places[_much_unexplained(start[places], share[places])]
    return narrower if share[narrower].sum() > _NEARLY_ALL * share[places].sum() else places


def find_episodes(start: Array, seconds: Array) -> list[slice]:
    """Return the short stretches that hold far more of the time than their requests and the run's burstiness explain.

    They are slices of the requests, which are in order of `start`.
    """
    stretches, usual_s = _worst_stretches(start, seconds)

    def excess_s(stretch: slice) -> float:
        return float((seconds[stretch] - usual_s).sum())

    stretches.sort(key=excess_s, reverse=True)
    for count in range(len(stretches) - 1, 0, -1):
        chosen = stretches[:count]
        stands_out = excess_s(chosen[-1]) > count * _STANDS_OUT * excess_s(stretches[count])
        if stands_out and all(_is_episode(start, seconds, stretch, usual_s) for stretch in chosen):
            return sorted(chosen, key=lambda stretch: stretch.start)
    return []


def _is_episode(start: Array, seconds: Array, stretch: slice, usual_s: float) -> bool:
    """Return whether the stretch is short and slow, and holds enough requests and time."""
    inside = seconds[stretch]
    if not _LEAST_REQUESTS <= len(inside) <= len(seconds) / 2:
        return False
    short = np.ptp(start[stretch]) <= _LONGEST * np.ptp(start)
    slow = min(inside.mean(), 2 * np.median(inside)) >= _SLOWER * usual_s
    return bool(short and slow and inside.sum() >= _LEAST_SHARE * seconds.sum())


def _worst_stretches(start: Array, values: Array) -> tuple[list[slice], float]:
    """Return the stretches with the largest values, and the mean outside them. The last one shows what chance does."""
    if len(start) < 3 * _LEAST_REQUESTS or not start[-1] > start[0] or not values.any():
        return [], math.nan
    rest = np.ones(len(start), bool)
    stretches = []
    for _ in range(_MOST_STRETCHES + 1):
        stretches.append(_worst_stretch(start, values, rest))
        rest[stretches[-1]] = False
        if not rest.any():
            return [], math.nan
    return stretches, float(values[rest].mean())


def _worst_stretch(start: Array, seconds: Array, free: Array) -> slice:
    """Return the consecutive `free` requests whose time most exceeds a level between theirs and the others'."""
    gaps = np.diff(start, prepend=start[0]) / (np.ptp(start) / len(start))
    idle = np.maximum(gaps - _PAUSE, 0)  # a long pause costs as much as the quick requests that it could have held
    level_s = 1.25 * float(seconds[free].mean())
    for _ in range(3):
        gain = np.where(free, seconds - level_s, -seconds.sum())
        stretch = _largest_sum(gain, gap_cost=idle * level_s)
        others = free.copy()
        others[stretch] = False
        inside_s = float(seconds[stretch].mean())
        outside_s = float(seconds[others].mean()) if others.any() else 0.0
        if not inside_s > outside_s > 0 or math.isclose(inside_s, outside_s):
            break
        # The time at which a request is as likely inside as outside, were both exponential.
        level_s = math.log(inside_s / outside_s) / (1 / outside_s - 1 / inside_s)
    return stretch


def _largest_sum(gain: Array, gap_cost: Array) -> slice:
    """Return the slice with the largest sum of `gain`, less the `gap_cost` before each element but its first."""
    through = (gain - gap_cost).cumsum()
    before = through - gain
    last = int((through - np.minimum.accumulate(before)).argmax())
    return slice(int(before[: last + 1].argmin()), last + 1)
