"""The wait for decode memory ahead of a busy link, in a small fleet whose workers are not named.

The link blurs the coincidence between one request's end and the next one's admission. So a particle filter follows
which worker each request may have gone to, and what each worker then held. A queue for a link alone can be fitted so
too. But only memory depends on how long each request decoded, so the evidence is how much worse the fit gets when
neighbours swap their decode times.
"""

from itertools import product
from typing import NamedTuple

import numpy as np

from ..core.stats import Array
from . import queues

_WORKERS = (2, 3, 4, 6, 8)
_MOST_HELD = 10  # requests on a worker; with many more, one's end says little about the next admission
_OF_PEAK, _FINER = np.geomspace(0.9, 2.2, 8), np.geomspace(0.9, 1.11, 5)  # capacities, by the most tokens seen decoding
_TO_SEARCH, _TO_JUDGE = 300, 900  # consecutive transfers
_FEW_PARTICLES, _PARTICLES = 24, 80
_SWAPS, _BLOCK = (1, -1, 2), 10  # the swaps' likelihoods, summed over blocks of transfers, give the error of the gain
_STANDARD_ERRORS, _LEAST_ERROR = 4.0, 1.5
_UNDELAYED, _STRAY = 0.4, 0.01  # the shares of transfers that end just as predicted, and at any time
_NOISE = 0.12  # of a transfer's cost
_DELAY, _DELAY_IN_TURN = 1.5, 0.7  # after admission, or after its turn on a serial link, in mean costs


class Transfers(NamedTuple):
    """In order of `start`. `cost_s` is a transfer's own, and `tokens` are held from its admission until `done`."""

    start: Array
    end: Array
    done: Array
    cost_s: Array
    tokens: Array

    @property
    def delay_s(self) -> Array:
        delay_s: Array = np.maximum(self.end - self.start - self.cost_s, 0)
        return delay_s

    def most_delayed(self, count: int) -> "Transfers":
        """That many in a row, on a clock that starts with them."""
        first = int(np.convolve(self.delay_s, np.ones(min(count, len(self.end))), "valid").argmax())
        start, end, done, cost_s, tokens = (column[first : first + count] for column in self)
        return Transfers(start - start[0], end - start[0], done - start[0], cost_s, tokens)


class _Fleet(NamedTuple):
    """With `serial_links`, each worker receives one transfer at a time."""

    workers: int
    serial_links: bool
    capacity: float


def memory_share(transfers: Transfers, setup_s: float, *, serial: bool) -> tuple[float, bool] | None:
    """Of the delay, and whether the run shows such a wait. None if the fleet is too large to follow.

    `serial` says that the links may be serial.
    """
    t, rng = transfers.most_delayed(_TO_JUDGE), np.random.default_rng(0)
    if not (fleet := _likeliest(t, setup_s, serial, rng)):
        return None
    dones = [t.end + np.roll(t.done - t.end, swap) for swap in (0, *_SWAPS) for _ in _FINER]
    fleets = [fleet._replace(capacity=capacity) for capacity in np.resize(fleet.capacity * _FINER, len(dones))]
    likelihood, wait_s = _filter(t, setup_s, fleets, dones, _PARTICLES, rng)
    # The run's own decode times and each swap get the capacity that suits them best.
    best = likelihood.sum(axis=1).reshape(-1, len(_FINER)).argmax(axis=1) + np.arange(0, len(dones), len(_FINER))
    own, *swapped = np.add.reduceat(likelihood[best], np.arange(0, len(t.end), _BLOCK), axis=1)
    gain = np.sum(own - np.mean(swapped, axis=0))
    error = np.sqrt(np.var(swapped, axis=0, ddof=1).sum() * (1 + 1 / len(swapped)) + _LEAST_ERROR**2)
    return float(wait_s[best[0]].sum() / t.delay_s.sum()), bool(gain > _STANDARD_ERRORS * error)


def _likeliest(t: Transfers, setup_s: float, serial: bool, rng: np.random.Generator) -> _Fleet | None:
    one_pool = np.zeros(len(t.end), int)
    requests, tokens = (queues.peak_held(t.end, t.done, one_pool, size) for size in (np.ones(len(t.end)), t.tokens))
    few, scores = t.most_delayed(_TO_SEARCH), dict[_Fleet, float]()
    for workers, links in product(_WORKERS, {False, serial}):
        if requests <= workers * _MOST_HELD:
            fleets = [_Fleet(workers, links, capacity) for capacity in _OF_PEAK * tokens / workers]
            likelihood = _filter(few, setup_s, fleets, [few.done] * len(fleets), _FEW_PARTICLES, rng)[0]
            scores |= dict(zip(fleets, likelihood.sum(axis=1), strict=True))
    return max(scores, key=scores.__getitem__, default=None)


def _filter(
    t: Transfers, setup_s: float, fleets: list[_Fleet], dones: list[Array], particles: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Each transfer's log-likelihood and its wait for memory, in a row for each fleet. They differ in capacity alone.

    A worker admits in order of arrival. `until` has the ends of the requests that it admitted, latest first, and
    `held` the tokens that it holds until each of them.
    """
    (workers, serial, _), each = fleets[0], np.arange(len(fleets) * particles)
    capacity = np.repeat([fleet.capacity for fleet in fleets], particles)[:, None].astype(np.float32)
    until, held = np.zeros((2, _MOST_HELD + 1, len(each), workers), np.float32)
    admitted, link_free = np.zeros((2, len(each), workers))
    until[0], done = np.inf, np.repeat(dones, particles, axis=0)
    delay_s, longest_s = t.cost_s.mean() * (_DELAY_IN_TURN if serial else _DELAY), np.quantile(t.end - t.start, 0.95)
    likelihood, wait_s = np.zeros((2, len(fleets), len(t.start)))
    for row, (start, end, _, cost_s, tokens) in enumerate(np.transpose(t).tolist()):
        room_at = np.maximum(np.maximum(admitted, start), (until[1:] * (held[1:] > capacity - tokens)).max(axis=0))
        noise_s = _NOISE * cost_s
        # A transfer's end is seen at its first token, so the link may have been free sooner than it seems.
        early_s = np.where(link_free > room_at, delay_s, noise_s)
        density = _density(end - cost_s - np.maximum(room_at, link_free), noise_s, early_s, delay_s)
        weights = (density + _STRAY / longest_s).reshape(len(fleets), -1).cumsum(axis=1)
        likelihood[:, row] = np.log(weights[:, -1] / particles / workers)
        ladder = weights / weights[:, -1:] + np.arange(len(fleets))[:, None]  # for stratified resampling
        parent, worker = np.divmod(ladder.ravel().searchsorted((each + rng.random(len(each))) / particles), workers)
        until, held, admitted, link_free = until[:, parent], held[:, parent], admitted[parent], link_free[parent]
        admitted[each, worker] = at = np.minimum(room_at[parent, worker], max(end - cost_s, start))
        link_free[each, worker] = np.maximum(link_free[each, worker], (end - setup_s) * serial)
        wait_s[:, row] = at.reshape(len(fleets), -1).mean(axis=1) - start
        ends, sums = until[:, each, worker], held[:, each, worker]
        later = ends[1:] >= done[:, row]
        until[1:, each, worker] = np.where(later, ends[1:], np.minimum(ends[:-1], done[:, row]))
        held[1:, each, worker] = np.where(later, sums[1:], sums[:-1] + tokens)
    return likelihood, wait_s


def _density(late_s: Array, noise_s: float, early_s: Array, delay_s: float) -> Array:
    """Of ending this much later than predicted: a normal peak, and an exponential tail to either side."""
    peak = np.exp(-((late_s / noise_s) ** 2) / 2) / (noise_s * np.sqrt(2 * np.pi))
    tails = np.exp(-np.abs(late_s) / np.where(late_s > 0, delay_s, early_s)) / (delay_s + early_s)
    density: Array = _UNDELAYED * peak + (1 - _UNDELAYED) * tails
    return density
