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
_COARSE_CAPACITIES = np.geomspace(0.9, 2.2, 8)  # as factors of the most tokens seen decoding
_FINE_CAPACITIES = np.geomspace(0.9, 1.11, 5)  # as factors of the best coarse one
_SEARCH_TRANSFERS = 300
_SEARCH_PARTICLES = 24
_TEST_TRANSFERS = 900
_TEST_PARTICLES = 80
_SWAPS = (1, -1, 2)  # places by which decode times are moved
_BLOCK = 10  # the swaps' likelihoods, summed over this many transfers, give the error of the gain
_STANDARD_ERRORS = 4.0
_LEAST_ERROR = 1.5
_UNDELAYED = 0.4  # the share of transfers that end just as predicted
_STRAY = 0.01  # the share that end at any time
_NOISE = 0.12  # of a transfer's cost
_DELAY = 1.5  # after admission, in mean costs
_DELAY_IN_TURN = 0.7  # after its turn on a serial link, in mean costs


class Transfers(NamedTuple):
    """Transfers in order of `start`. `cost_s` is each one's own, and it holds `tokens` from admission until `done`."""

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
        """Return the `count` consecutive transfers with the most delay, on a clock that starts with them."""
        window = np.ones(min(count, len(self.end)))
        first = int(np.convolve(self.delay_s, window, "valid").argmax())
        start, end, done, cost_s, tokens = (column[first : first + count] for column in self)
        return Transfers(start - start[0], end - start[0], done - start[0], cost_s, tokens)


class MemoryWait(NamedTuple):
    """The share of the delay that the likeliest fleet spends waiting for memory, and whether the run shows that."""

    share: float = 0.0
    shown: bool = False


class _Fleet(NamedTuple):
    """Identical workers. With `serial_links`, each receives one transfer at a time."""

    workers: int
    serial_links: bool
    setup_s: float  # of a transfer, which does not occupy its link


def memory_wait(transfers: Transfers, setup_s: float, *, serial: bool) -> MemoryWait:
    """Return the wait for memory, which is none if the fleet is too large to follow. Links may be `serial`."""
    transfers = transfers.most_delayed(_TEST_TRANSFERS)
    rng = np.random.default_rng(0)
    likeliest = _likeliest(transfers, setup_s, serial, rng)
    if likeliest is None:
        return MemoryWait()
    fleet, capacity = likeliest
    # The run's own decode times, then each swap. Each gets the capacity that suits it best.
    dones = [transfers.end + np.roll(transfers.done - transfers.end, swap) for swap in (0, *_SWAPS)]
    tried = len(_FINE_CAPACITIES)
    capacities = np.tile(capacity * _FINE_CAPACITIES, len(dones))
    likelihood, wait_s = _filter(transfers, fleet, capacities, np.repeat(dones, tried, axis=0), _TEST_PARTICLES, rng)
    best = likelihood.sum(axis=1).reshape(-1, tried).argmax(axis=1) + tried * np.arange(len(dones))
    own, *swapped = np.add.reduceat(likelihood[best], np.arange(0, len(transfers.end), _BLOCK), axis=1)
    gain = np.sum(own - np.mean(swapped, axis=0))
    variance = np.var(swapped, axis=0, ddof=1).sum() * (1 + 1 / len(swapped)) + _LEAST_ERROR**2
    share = wait_s[best[0]].sum() / transfers.delay_s.sum()
    return MemoryWait(float(share), shown=bool(gain > _STANDARD_ERRORS * np.sqrt(variance)))


def _likeliest(
    transfers: Transfers, setup_s: float, serial: bool, rng: np.random.Generator
) -> tuple[_Fleet, float] | None:
    """Return the fleet and the capacity per worker that fit best, or None if too many requests decode at once."""
    count = len(transfers.end)
    one_pool = np.zeros(count, int)
    peak_requests = queues.peak_held(transfers.end, transfers.done, one_pool, np.ones(count))
    peak_tokens = queues.peak_held(transfers.end, transfers.done, one_pool, transfers.tokens)
    sample = transfers.most_delayed(_SEARCH_TRANSFERS)
    dones = np.tile(sample.done, (len(_COARSE_CAPACITIES), 1))
    scores: dict[tuple[_Fleet, float], float] = {}
    for workers, serial_links in product(_WORKERS, {False, serial}):
        if peak_requests > workers * _MOST_HELD:
            continue
        fleet = _Fleet(workers, serial_links, setup_s)
        capacities = _COARSE_CAPACITIES * peak_tokens / workers
        likelihood, _ = _filter(sample, fleet, capacities, dones, _SEARCH_PARTICLES, rng)
        for capacity, score in zip(capacities, likelihood.sum(axis=1), strict=True):
            scores[fleet, capacity] = score
    return max(scores, key=scores.__getitem__, default=None)


class _Particles:
    """What each worker may hold. The last two axes of every array are the particle and the worker.

    Attributes:
        until: The ends of the requests that a worker admitted, latest first, after an infinite one.
        held: The tokens that it holds until each of those ends.
        admitted: When it last admitted a request. It admits them in order of arrival.
        link_free: When its serial link came free.
    """

    def __init__(self, capacities: Array, workers: int) -> None:
        shape = (len(capacities), workers)
        self.capacity = capacities[:, None].astype(np.float32)
        self.until = np.zeros((_MOST_HELD + 1, *shape), np.float32)
        self.until[0] = np.inf
        self.held = np.zeros_like(self.until)
        self.admitted = np.zeros(shape)
        self.link_free = np.zeros(shape)
        self._each = np.arange(len(capacities))

    def room_at(self, start: float, tokens: float) -> Array:
        """Return when each worker could admit a request that asks for `tokens` at `start`."""
        too_full = self.held[1:] > self.capacity - tokens
        room_at: Array = np.maximum(np.maximum(self.admitted, start), (self.until[1:] * too_full).max(axis=0))
        return room_at

    def resample(self, parent: Array) -> None:
        """Replace each particle by a copy of its `parent`."""
        self.until = self.until[:, parent]
        self.held = self.held[:, parent]
        self.admitted = self.admitted[parent]
        self.link_free = self.link_free[parent]

    def admit(self, worker: Array, at: Array, tokens: float, done: Array, link_free: float) -> None:
        """Put a request on one worker of each particle, keeping `until` sorted."""
        each = self._each
        self.admitted[each, worker] = at
        self.link_free[each, worker] = np.maximum(self.link_free[each, worker], link_free)
        until = self.until[:, each, worker]
        held = self.held[:, each, worker]
        ends_later = until[1:] >= done
        self.until[1:, each, worker] = np.where(ends_later, until[1:], np.minimum(until[:-1], done))
        self.held[1:, each, worker] = np.where(ends_later, held[1:], held[:-1] + tokens)


def _filter(
    transfers: Transfers, fleet: _Fleet, capacities: Array, dones: Array, count: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return each transfer's log-likelihood and its wait for memory, in a row for each of `capacities`.

    One filter of `count` particles runs for each capacity, all at once. Each has its own row of `dones`.
    """
    filters = len(capacities)
    particles = _Particles(np.repeat(capacities, count), fleet.workers)
    dones = np.repeat(dones, count, axis=0)
    delay_s = transfers.cost_s.mean() * (_DELAY_IN_TURN if fleet.serial_links else _DELAY)
    stray_density = _STRAY / np.quantile(transfers.end - transfers.start, 0.95)
    likelihood = np.zeros((filters, len(transfers.start)))
    wait_s = np.zeros_like(likelihood)
    for row, (start, end, _, cost_s, tokens) in enumerate(np.transpose(transfers).tolist()):
        room_at = particles.room_at(start, tokens)
        late_s = end - cost_s - np.maximum(room_at, particles.link_free)
        noise_s = _NOISE * cost_s
        # A transfer's end is seen at its first token, so the link may have been free sooner than it seems.
        early_s = np.where(particles.link_free > room_at, delay_s, noise_s)
        density = _density(late_s, noise_s, early_s, delay_s) + stray_density
        cumulative = density.reshape(filters, -1).cumsum(axis=1)
        likelihood[:, row] = np.log(cumulative[:, -1] / count / fleet.workers)

        parent, worker = np.divmod(_stratified(cumulative, count, rng), fleet.workers)
        admitted = np.minimum(room_at[parent, worker], max(end - cost_s, start))
        link_free = end - fleet.setup_s if fleet.serial_links else 0.0
        particles.resample(parent)
        particles.admit(worker, admitted, tokens, dones[:, row], link_free)
        wait_s[:, row] = admitted.reshape(filters, -1).mean(axis=1) - start
    return likelihood, wait_s


def _stratified(cumulative: Array, count: int, rng: np.random.Generator) -> Array:
    """Return `count` flat indices from each row of `cumulative` weights, by stratified resampling."""
    rows = len(cumulative)
    ladder: Array = cumulative / cumulative[:, -1:] + np.arange(rows)[:, None]
    draws = (np.arange(rows * count) + rng.random(rows * count)) / count
    return ladder.ravel().searchsorted(draws)


def _density(late_s: Array, noise_s: float, early_s: Array, delay_s: float) -> Array:
    """Return the density of ending this much later than predicted: a normal peak with two exponential tails."""
    peak = np.exp(-((late_s / noise_s) ** 2) / 2) / (noise_s * np.sqrt(2 * np.pi))
    tails = np.exp(-np.abs(late_s) / np.where(late_s > 0, delay_s, early_s)) / (delay_s + early_s)
    density: Array = _UNDELAYED * peak + (1 - _UNDELAYED) * tails
    return density
