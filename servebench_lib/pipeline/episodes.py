"""Short stretches of a run that hold much of its time.

An episode covers at most a fifth of the run, holds 8% of its time, is 1.8 times as slow as the rest, and has ten times
the excess of the next worst stretch.
"""

import math

import numpy as np

from ..core.stats import Array

_MOST_EPISODES = 3
_LEAST_REQUESTS = 10
_LEAST_SHARE = 0.08  # of the run's time in all requests
_LONGEST = 0.2  # of the run's length
_SLOWER = 1.8  # times the mean of the rest
_STANDS_OUT = 10.0  # times the excess of the run's next worst stretch
_PAUSE = 4  # mean gaps between arrivals


def find_episodes(start: Array, seconds: Array) -> list[slice]:
    """Return the short stretches that hold far more of the time than their requests and the run's burstiness explain.

    They are slices of the requests, which are in order of `start`.
    """
    if len(start) < 3 * _LEAST_REQUESTS or not start[-1] > start[0] or not seconds.any():
        return []
    rest = np.ones(len(start), bool)
    stretches = []
    for _ in range(_MOST_EPISODES + 1):
        stretches.append(_worst_stretch(start, seconds, rest))
        rest[stretches[-1]] = False
        if not rest.any():
            return []
    usual_s = float(seconds[rest].mean())

    def excess_s(stretch: slice) -> float:
        return float((seconds[stretch] - usual_s).sum())

    stretches.sort(key=excess_s, reverse=True)
    for count in range(_MOST_EPISODES, 0, -1):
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
        if not inside_s > outside_s > 0:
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
