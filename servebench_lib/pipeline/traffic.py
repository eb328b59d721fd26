"""A run's traffic as a simulation takes it: the requests, whether clients waited for answers, and how it was routed."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import numpy as np

from ..core.pieces import longest_usual_gap_s
from ..core.stats import Array
from ..engine.system import Workload
from . import queues
from .run import DECODE_WORKER, PREFILL_WORKER, Run

ClientsFrom = Literal["given", "file", "arrivals", ""]
Routing = Literal["seconds", "requests", "tokens", "round robin", "random"]  # the first three go by that load
_MOST_REQUESTS, _LEAST_STRETCH, _MOST_STRETCH = 3000, 500, 20_000
_STRETCH_OVER_IN_FLIGHT = 10
_CLEAR_CEILING = 8  # arrivals that an open loop would have sent past the most ever in flight
AT_ONCE = 0.1  # of a request's time, within which all arrived
_ROUND_ROBIN = 0.85  # the share of choices that repeat the one a round before
_LEAST_CHOICES, _LEAST_BY_LOAD = 10, 0.3


@dataclass(frozen=True)
class Traffic:
    """All of an ordinary run, or stretches of a large one. Arrays have an element for each of `rows`, by arrival."""

    rows: Run
    start: Array  # when the system got it, on the run's clock
    first: Array  # its first token, or its last timestamp before that if it failed
    done: Array
    open_arrival_s: Array  # on a clock on which stretches follow each other
    think_s: Array  # of the clients of a closed loop
    clients: int  # 0 for an open loop
    clients_from: ClientsFrom

    @classmethod
    def of(cls, run: Run, start: Array, stated_clients: float | None, closed_loop: int | None = None) -> Self:
        """Of the requests that have a `start` and some later timestamp."""
        first = np.where(np.isnan(run.first), np.fmax(run.prefill_done, run.done), run.first)
        rows = np.flatnonzero(first >= start)
        rows = rows[start[rows].argsort(kind="stable")]
        start, first, done = start[rows], first[rows], np.fmax(run.done, first)[rows]
        loop: tuple[int, ClientsFrom] | None = None if closed_loop is None else (closed_loop, "given")
        clients, source = loop or closed_loop_of(start, done, stated_clients)
        gaps_s, usual_s = np.diff(start, prepend=start[0]), longest_usual_gap_s(start)
        think_s = np.minimum(think_times(start, done, clients or 1), usual_s)
        kept = _stretches(first - start, (done - start).sum() / max(np.ptp(start), 1e-9))
        arrival_s = (np.minimum(gaps_s, usual_s)[kept] if len(kept) < len(rows) else gaps_s).cumsum()
        times = start[kept], first[kept], done[kept], arrival_s, think_s[kept]
        return cls(run.take(rows[kept]), *times, clients, source if clients else "")

    @cached_property
    def at_once(self) -> bool:
        """Whether all requests arrived together, so that the run has no arrival rate."""
        return bool(np.ptp(self.open_arrival_s) < AT_ONCE * np.median(self.done - self.start))

    @cached_property
    def gaps_s(self) -> Array:
        """Before each arrival, without idle gaps. Requests that all came at once get Poisson ones, as served."""
        gaps_s, lasted_s = np.diff(self.open_arrival_s), self.done.max() - self.start[0]
        if self.at_once:
            gaps_s = np.random.default_rng(0).exponential(size=len(self.start))
            return np.asarray(gaps_s * lasted_s / gaps_s.sum())
        gaps_s = np.minimum(gaps_s, longest_usual_gap_s(self.open_arrival_s))
        return np.insert(gaps_s, 0, gaps_s.mean())

    def workload(self) -> Workload:
        """With each request on the workers that it had, and at its fitted costs."""
        rows = self.rows
        output = np.where(np.isnan(rows.first), 1, np.maximum(rows.output, 1)).astype(int)
        return Workload.of(
            self.think_s if self.clients else self.open_arrival_s,
            rows.size,
            output,
            uncached=rows.uncached,
            offloaded=rows.offloaded,
            prefill_worker=rows.numbers(PREFILL_WORKER),
            decode_worker=rows.numbers(DECODE_WORKER),
            clients=self.clients,
        )

    def routing(self, role: str, among: Array) -> tuple[Routing, float]:
        """The router that makes the run's own choices, and the share of requests for which it goes by load."""
        chosen, end = self.rows.numbers(role), self.rows.prefill_done if role == PREFILL_WORKER else self.done
        rows = among & (chosen >= 0) & (end >= self.start)
        if (count := len(self.rows.named(role))) < 2 or not rows.any():
            return "seconds" if role == PREFILL_WORKER else "requests", 1.0
        return _router(chosen[rows], self.start[rows], end[rows], self.rows.uncached[rows], count)


def think_times(start: Array, done: Array, clients: int) -> Array:
    """From the end that freed a client to each start, in order. Their mean is the one that Little's law gives."""
    freed = np.r_[np.full(min(clients, len(start)), start[0]), np.sort(done)][: len(start)]
    think_s: Array = np.maximum(start - freed, 0)
    return think_s


def closed_loop_of(start: Array, done: Array, stated: float | None) -> tuple[int, ClientsFrom]:
    """How many clients wait for their answers, or 0, and what shows that. `stated` is a benchmark's own limit."""
    most = round(queues.peak_held(start, done, np.zeros(len(start), int), np.ones(len(start))))
    if stated and stated <= most:  # a limit that was never reached held nothing back
        return int(stated), "file"
    return (most, "arrivals") if _looks_closed(start, done, most) else (0, "")


def _looks_closed(start: Array, done: Array, most: int) -> bool:
    """Whether the number in flight keeps meeting a ceiling that Poisson arrivals would have passed.

    Evenly paced arrivals have such a ceiling too, so they count only if they come right after answers.
    """
    from scipy import special

    gaps_s, span_s = np.diff(start), start[-1] - start[0]
    if not span_s > 0:
        return False
    mean = (np.minimum(done, start[-1]) - start).sum() / span_s
    past_ceiling = len(start) * special.pdtrc(most - 1, mean)
    prompt = np.median(think_times(start, done, most)) < 0.1 * gaps_s.mean()
    paced = np.median(np.abs(gaps_s - np.median(gaps_s))) < 0.25 * np.median(gaps_s)
    worker = np.zeros(len(start), int)
    at_ceiling = (queues.in_flight(start, done, worker, start, worker) == most - 1).mean()
    return bool(past_ceiling > _CLEAR_CEILING and at_ceiling > 0.03 and (prompt or not paced))


def _router(chosen: Array, start: Array, end: Array, tokens: Array, count: int) -> tuple[Routing, float]:
    """Each kind of load is scored by how often the least loaded worker was chosen, where the loads differed."""
    if np.mean(chosen[count:] == chosen[:-count] if len(chosen) > count else 0) > _ROUND_ROBIN:
        return "round robin", 1.0
    backlog_s, requests, tokens_held = np.zeros((3, count, len(start)))
    for worker in range(count):
        own = chosen == worker
        backlog_s[worker] = np.r_[-np.inf, np.maximum.accumulate(np.where(own, end, -np.inf))[:-1]] - start
        order = np.flatnonzero(own)[end[own].argsort()]
        ended = end[order].searchsorted(start, "right")
        requests[worker] = own.cumsum() - own - ended
        tokens_held[worker] = np.r_[0, (tokens * own).cumsum()[:-1]] - np.r_[0, tokens[order].cumsum()][ended]
    by_load: dict[Routing, float] = {"random": _LEAST_BY_LOAD}
    loads: dict[Routing, Array] = {"seconds": np.maximum(backlog_s, 0), "requests": requests, "tokens": tokens_held}
    for router, load in loads.items():
        best = load == load.min(axis=0)
        mattered = ~best.all(axis=0)
        if mattered.sum() >= _LEAST_CHOICES:
            hits, by_chance = best[chosen, np.arange(len(chosen))][mattered].mean(), best[:, mattered].mean()
            beyond_chance = hits - by_chance > 3 * np.sqrt(by_chance * (1 - by_chance) / mattered.sum())
            by_load[router] = float(beyond_chance * (hits - by_chance) / (1 - by_chance))
    return max(by_load.items(), key=lambda item: item[1])


def _stretches(time_s: Array, in_flight: float) -> Array:
    """Stretches at even ranks of slowness, each many times as long as the requests in flight."""
    length = int(np.clip(_STRETCH_OVER_IN_FLIGHT * in_flight, _LEAST_STRETCH, _MOST_STRETCH))
    if len(time_s) <= max(_MOST_REQUESTS, 2 * length):
        return np.arange(len(time_s))
    stretch = np.arange(len(time_s)) // length
    ranked = (np.bincount(stretch, time_s) / np.bincount(stretch)).argsort()
    picks = max(_MOST_REQUESTS // length, 1)
    return np.flatnonzero(np.isin(stretch, ranked[((np.arange(picks) + 0.5) / picks * len(ranked)).astype(int)]))
