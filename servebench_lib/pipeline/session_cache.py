"""The size of an engine's prefix cache, from which turns of its sessions found their history.

A least-recently-used cache keeps a session for as long as the tokens of the others that used that engine since, its
stack distance, leave it room. So the size that best reproduces the cached-token counts is the cache's.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from ..core.stats import Array, Estimate
from .thresholds import CAPACITY_ERROR
from .turns import Turns

_SIZES = 400  # that are tried
_BLOCKS = 12
_REFITS = 200
_MOST_ROWS = 20_000
_RUNNING_OVERSTATED = 1.3  # at most, by requests that seem to run while they still wait for memory
_VAGUE = 1.2  # times the low end of an interval
_LOST = 0.05  # of a turn's history, from which it counts as evicted
_LEAST_EVICTED = 3  # turns
_MOST_UNEXPLAINED = 0.5  # of the tokens that were evicted
_NEGLIGIBLE = 0.02  # of all prompt tokens


@dataclass(frozen=True)
class Distances:
    """What each turn needs of its engine's cache. Arrays have an element for each turn.

    Attributes:
        shared: The prefix that all sessions share, which is held once.
        certain: The tokens that a turn finds whatever the size.
        kept: The further tokens that its session's last visit to this engine left there.
        ahead: The tokens that are newer than those, or held by running requests.
        running: The tokens of the running requests, its own included.
    """

    shared: float
    certain: Array
    kept: Array
    ahead: Array
    running: Array

    @classmethod
    def of(cls, turns: Turns) -> Self:
        """Replay the run's own timestamps and routes."""
        rows = turns.rows
        first_hits = np.nan_to_num(turns.hit[turns.begins])
        shared = float(min(np.median(first_hits), rows.size[rows.size > 0].min(initial=np.inf)))
        context = np.maximum(rows.size + rows.output - shared, 0)
        held = np.maximum(rows.size + rows.output / 2 - shared, 0)
        visits = pd.Series(np.arange(len(turns))).groupby([turns.session, turns.worker]).shift(fill_value=-1).to_numpy()
        ahead = np.zeros(len(turns))
        running = np.zeros(len(turns))
        for own in (np.flatnonzero(turns.worker == worker) for worker in np.unique(turns.worker)):
            ahead[own], running[own] = _replay(turns, own, visits, context, held)
        reusable = np.nan_to_num(turns.reusable)
        certain = np.where(turns.follows, np.minimum(shared, reusable), reusable)
        left = np.where(visits >= 0, reusable[np.minimum(visits + 1, len(turns) - 1)], 0)
        return cls(
            shared, certain, np.maximum(np.minimum(left, reusable) - certain, 0), ahead + shared, running + shared
        )

    def hits(self, capacity: Array | float) -> Array:
        """Return each turn's cached tokens on engines with a KV cache of this size."""
        return np.asarray(self.certain + np.clip(capacity - self.ahead, 0, self.kept))


def _replay(turns: Turns, own: Array, visits: Array, context: Array, held: Array) -> tuple[Array, Array]:
    """Return the tokens ahead of each of one engine's turns, and those that run once it is admitted."""
    rows = turns.rows
    first = np.fmin(rows.first, turns.ended)[own]
    by_first = first.argsort(kind="stable")
    admitted = rows.received[own]
    admitted[by_first[1:]] = np.maximum(admitted[by_first[1:]], first[by_first[:-1]])  # prompts take their turns
    admitted = np.maximum(admitted, first - _longest_prefill_s(first - admitted, rows.uncached[own]))
    ended = np.maximum(turns.ended[own], admitted + 1e-9)
    events = np.r_[ended, admitted].argsort(kind="stable").tolist()
    count = len(own)
    idle = np.zeros(count)  # in order of release; zero once its session has come back
    place: dict[int, int] = {}
    ahead = np.zeros(count)
    running = np.zeros(count)
    in_use = 0.0
    for event in events:
        number = event % count
        turn = int(own[number])
        if event < count:
            in_use -= held[turn]
            idle[len(place)] = context[turn]
            place[turn] = len(place)
            continue
        since = place.get(int(visits[turn]), len(place))
        ahead[number] = in_use + idle[since + 1 : len(place)].sum()
        if since < len(place):
            idle[since] = 0
        in_use += held[turn]
        running[number] = in_use
    return ahead, running


def _longest_prefill_s(took_s: Array, uncached: Array) -> Array:
    """Return the most that each prompt's own prefill takes. Any more of the time that it `took_s` was a wait."""
    long = uncached >= np.quantile(uncached, 0.75)
    per_token_s = np.quantile(took_s[long] / np.maximum(uncached[long], 1), 0.25)
    return np.asarray(2 * (np.quantile(took_s, 0.25) + per_token_s * uncached))


class CacheFit(NamedTuple):
    """What the hits say of each engine's KV cache.

    Attributes:
        tokens: Its size. If nothing was evicted, only the `low` end is known.
    """

    tokens: Estimate
    distances: Distances

    @property
    def only_lower_bound(self) -> bool:
        """Whether the run evicted nothing."""
        return math.isnan(self.tokens.value)

    @property
    def vague(self) -> bool:
        """Whether the run did evict, and yet its hits suit a wide range of sizes."""
        return not self.only_lower_bound and self.tokens.high > _VAGUE * self.tokens.low


def fit_cache(turns: Turns) -> CacheFit | None:
    """Return the size that best reproduces the hits, or None if no size does or the file has no hits."""
    prompts = turns.rows.size.sum()
    if not np.nansum(turns.hit[turns.follows]) > 0:
        return None
    distances = Distances.of(turns)
    needed = (distances.ahead + distances.kept) * (distances.kept > 0)
    lost = np.maximum(distances.hits(np.inf) - turns.hit, 0)
    evicted = lost > _LOST * np.maximum(distances.kept, 0.1 * turns.rows.size)
    least = float(np.quantile(distances.running, 0.9)) / _RUNNING_OVERSTATED
    sizes = np.geomspace(max(least, 1), max(needed.max(), least, 1), _SIZES)
    tokens = _best_size(sizes, _errors(turns, distances, sizes))
    left = float(np.abs(distances.hits(tokens.value) - turns.hit).sum())
    if left > max(_MOST_UNEXPLAINED * lost.sum(), _NEGLIGIBLE * prompts):
        return None
    if (evicted & (needed > tokens.value)).sum() < _LEAST_EVICTED:
        bound = max(needed[~evicted].max(initial=0), distances.running.max())
        return CacheFit(Estimate(math.nan, round(bound), math.inf), distances)
    if tokens.low < least:  # the hits allow any smaller size too, but every request did fit
        tokens = tokens._replace(low=min(tokens.low, float((turns.rows.size + turns.rows.output).max())))
    return CacheFit(tokens, distances)


def _best_size(sizes: Array, errors: Array) -> Estimate:
    """Return the size with the least error. If many tie, as when every history was evicted, it is their middle."""
    total = errors.sum(axis=1)
    tied = sizes[np.isclose(total, total.min())]
    weights = np.random.default_rng(0).exponential(size=(_BLOCKS, _REFITS))
    resampled = np.quantile(sizes[(errors @ weights).argmin(axis=0)], [0.025, 0.975])
    likely = np.r_[tied, resampled]
    low = likely.min() * (1 - CAPACITY_ERROR)
    high = likely.max() * (1 + CAPACITY_ERROR)
    return Estimate(round(tied[len(tied) // 2]), round(low), round(high))


def _errors(turns: Turns, distances: Distances, sizes: Array) -> Array:
    """Return the tokens by which each size misses the hits, in each block of the run's time."""
    rows = np.flatnonzero(distances.kept > 0)
    rows = rows[turns.rows.received[rows].argsort(kind="stable")][:: len(rows) // _MOST_ROWS + 1]
    block = np.arange(len(rows)) * _BLOCKS // max(len(rows), 1)
    found = (turns.hit - distances.certain)[rows]
    ahead = distances.ahead[rows]
    kept = distances.kept[rows]
    return np.array([np.bincount(block, np.abs(np.clip(size - ahead, 0, kept) - found), _BLOCKS) for size in sizes])
