"""Short stretches of a run that hold much of its time."""

import math

import numpy as np

from ..core.stats import Array

_MOST_EPISODES = 3
_LEAST_REQUESTS, _LEAST_SHARE = 10, 0.08
_SLOWER = 1.8  # times the mean of the rest
_STANDS_OUT = 10.0  # times the excess of the run's next worst stretch


def find_episodes(start: Array, seconds: Array) -> list[slice]:
    """Short stretches that hold far more of the time than their requests and the run's own burstiness explain.

    They are slices of the requests, which are in order of `start`.
    """
    if len(start) < 3 * _LEAST_REQUESTS or not start[-1] > start[0] or not seconds.any():
        return []
    rest, found = np.ones(len(start), bool), []
    for _ in range(_MOST_EPISODES + 1):
        found.append(stretch := _worst_stretch(start, seconds, rest))
        rest[stretch] = False
        if not rest.any():
            return []
    usual_s = float(seconds[rest].mean())
    excess = {index: float((seconds[stretch] - usual_s).sum()) for index, stretch in enumerate(found)}
    ranked = sorted(excess, key=excess.__getitem__, reverse=True)
    for count in range(_MOST_EPISODES, 0, -1):
        chosen = [found[index] for index in ranked[:count]]
        stands_out = excess[ranked[count - 1]] > count * _STANDS_OUT * excess[ranked[count]]
        if stands_out and all(_is_episode(start, seconds, stretch, usual_s) for stretch in chosen):
            return sorted(chosen, key=lambda stretch: stretch.start)
    return []


def _is_episode(start: Array, seconds: Array, stretch: slice, usual_s: float) -> bool:
    inside = seconds[stretch]
    if not _LEAST_REQUESTS <= len(inside) <= len(seconds) / 2:
        return False
    short = np.ptp(start[stretch]) <= np.ptp(start) / 5
    slow = min(inside.mean(), 2 * np.median(inside)) >= _SLOWER * usual_s
    return bool(short and slow and inside.sum() >= _LEAST_SHARE * seconds.sum())


def _worst_stretch(start: Array, seconds: Array, free: Array) -> slice:
    """The consecutive `free` requests whose time most exceeds a level between theirs and the others'."""
    gaps = np.diff(start, prepend=start[0]) / (np.ptp(start) / len(start))
    idle = np.maximum(gaps - 4, 0)  # a long pause costs as much as the quick requests that it could have held
    level_s = 1.25 * float(seconds[free].mean())
    for _ in range(3):
        gain = np.where(free, seconds - level_s, -seconds.sum())
        through = (gain - idle * level_s).cumsum()
        before = through - gain
        last = int((through - np.minimum.accumulate(before)).argmax())
        stretch = slice(int(before[: last + 1].argmin()), last + 1)
        inside_s, others = float(seconds[stretch].mean()), free.copy()
        others[stretch] = False
        outside_s = float(seconds[others].mean()) if others.any() else 0.0
        if not inside_s > outside_s > 0:
            break
        # The time at which a request is as likely inside as outside, were both exponential.
        level_s = math.log(inside_s / outside_s) / (1 / outside_s - 1 / inside_s)
    return stretch
