"""A run's traffic as a simulation takes it: the requests, whether clients waited for answers, and how it was routed."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import numpy as np

from ..core.pieces import in_flight_at_starts, longest_usual_gap_s, piece_numbers, regular_gaps
from ..core.stats import Array
from ..engine.system import Workload
from . import queues
from .run import DECODE_WORKER, PREFILL_WORKER, Run

ClientsFrom = Literal["given", "file", "arrivals", ""]
Routing = Literal["seconds", "requests", "tokens", "round robin", "random", "affinity"]  # the first three are loads

AT_ONCE = 0.1  # of a request's latency, within which all arrived
_REFUSED_BEFORE = 0.1  # a quantile of TTFT

# A large run is sampled in stretches.
_MAX_REQUESTS = 3000
_STRETCH_LENGTHS = (500, 20_000)
_STRETCH_OVER_IN_FLIGHT = 10

# A closed loop shows as a ceiling on the requests in flight.
_MIN_HELD_BACK = 8  # arrivals that an open loop would have sent past the ceiling
_MIN_AT_CEILING = 0.03  # of the arrivals
_STRAY_WEIGHT = 4  # each arrival past the ceiling cancels this many of those that support it
_PROMPT = 0.1  # a think time, as a share of the mean gap between arrivals
_EVENLY_PACED = 0.25  # the gaps' median deviation, as a share of their median

_ROUND_ROBIN = 0.85  # the share of choices that repeat the one a round before
_MIN_CHOICES = 10
_MIN_BY_LOAD = 0.3  # of the choices
_STANDARD_ERRORS = 3


@dataclass(frozen=True)
class Traffic:
    """All of an ordinary run, or stretches of a large one. Arrays have an element for each of `rows`, by arrival.

    Attributes:
        start: When the system got the request, on the run's clock.
        first: Its first token, or its last timestamp before that if it failed.
        open_arrival_s: Its arrival, on a clock on which the stretches follow each other.
        think_s: How long the client of a closed loop was idle before it sent the request.
        piece: The number of pauses before it. The system is empty at the start of each piece.
        clients: Those of a closed loop, or 0 for an open loop.
    """

    rows: Run
    start: Array
    first: Array
    done: Array
    open_arrival_s: Array
    think_s: Array
    piece: Array
    clients: int
    clients_from: ClientsFrom

    @classmethod
    def of(
        cls,
        run: Run,
        start: Array,
        stated_clients: float | None,
        closed_loop: int | None = None,
        *,
        whole: bool = False,
    ) -> Self:
        """Return the traffic of the requests that have a `start` and some later timestamp, and were not refused.

        Unless it must be `whole`, that of a large run is stretches of it.
        """
        first = np.where(np.isnan(run.first), np.fmax(run.prefill_done, run.done), run.first)
        rows = np.flatnonzero((first >= start) & ~_refused(run, start))
        rows = rows[start[rows].argsort(kind="stable")]
        start = start[rows]
        first = first[rows]
        done = np.fmax(run.done[rows], first)

        clients_from: ClientsFrom = "given"
        clients = closed_loop
        if clients is None:
            clients, clients_from = closed_loop_of(start, done, stated_clients)

        kept = np.arange(len(rows)) if whole else _stretches(start, first, done)
        longest_s = longest_usual_gap_s(start)
        gaps_s = np.diff(start, prepend=start[0])
        if len(kept) < len(rows):
            gaps_s = np.minimum(gaps_s[kept], longest_s)
        return cls(
            rows=run.take(rows[kept]),
            start=start[kept],
            first=first[kept],
            done=done[kept],
            open_arrival_s=gaps_s.cumsum(),
            think_s=np.minimum(_think_times(start, done, clients or 1), longest_s)[kept],
            piece=piece_numbers(start, done)[kept],
            clients=clients,
            clients_from=clients_from if clients else "",
        )

    @cached_property
    def at_once(self) -> bool:
        """Whether the requests arrived together, so that the run has no arrival rate."""
        return sent_at_once(self.open_arrival_s, self.done - self.start, self.piece)

    @cached_property
    def piece_begins(self) -> Array:
        """For each request, the place of the first request of its piece."""
        return self.piece.searchsorted(self.piece)

    @cached_property
    def busy_think_s(self) -> Array:
        """The think times without the pauses."""
        return np.asarray(np.minimum(self.think_s, self.start - self.start[self.piece_begins]))

    @cached_property
    def gaps_s(self) -> Array:
        """The time before each arrival, if the traffic went on with no pause.

        Requests that were sent all at once get Poisson arrivals, at the rate at which they were served.
        """
        if self.at_once:
            gaps_s = np.random.default_rng(0).exponential(size=len(self.start))
            return np.asarray(gaps_s * busy_s(self.start, self.done, self.piece) / gaps_s.sum())
        arrival_s = self.open_arrival_s
        gaps_s = np.minimum(np.diff(arrival_s, prepend=0), longest_usual_gap_s(arrival_s))
        regular = np.r_[False, regular_gaps(arrival_s, self.piece)]
        return np.where(regular, gaps_s, gaps_s[regular].mean())

    def workload(self) -> Workload:
        """Return the requests as they came, each on the workers that it had."""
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

    def routing(self, role: str) -> tuple[Routing, float]:
        """Return the router that makes the run's own choices, and the share of requests for which it goes by load."""
        is_prefill = role == PREFILL_WORKER
        chosen = self.rows.numbers(role)
        end = self.rows.prefill_done if is_prefill else self.done
        rows = (chosen >= 0) & (end >= self.start)
        workers = len(self.rows.named(role))
        if workers < 2 or not rows.any():
            return "seconds" if is_prefill else "requests", 1.0
        return _router(chosen[rows], self.start[rows], end[rows], self.rows.uncached[rows], workers)


def busy_s(start: Array, done: Array, piece: Array) -> float:
    """Return the time from the first arrival to the last answer, summed over the pieces."""
    begins = np.unique(piece, return_index=True)[1]
    return float((np.maximum.reduceat(done, begins) - np.minimum.reduceat(start, begins)).sum())


def sent_at_once(start: Array, latency_s: Array, piece: Array) -> bool:
    """Return whether the requests of each piece arrived together. `start` is sorted."""
    spans_s = np.bincount(piece[1:], np.diff(start) * regular_gaps(start, piece))
    return bool(spans_s.max(initial=0) < AT_ONCE * np.median(latency_s))


def _refused(run: Run, start: Array) -> Array:
    """Return whether each request ended with no token, sooner than nearly any got one. Those did no work."""
    answered = run.first >= start
    if not answered.any():
        return answered
    quick_s = np.quantile((run.first - start)[answered], _REFUSED_BEFORE)
    return np.asarray(np.isnan(run.first) & np.isnan(run.prefill_done) & (run.done - start < quick_s))


def _stretches(start: Array, first: Array, done: Array) -> Array:
    """Return the rows to simulate. Those of a large run are stretches, from the calmest to the slowest."""
    rows = np.arange(len(start))
    in_flight = (done - start).sum() / max(np.ptp(start), 1e-9)
    length = int(np.clip(_STRETCH_OVER_IN_FLIGHT * in_flight, *_STRETCH_LENGTHS))
    if len(rows) <= max(_MAX_REQUESTS, 2 * length):
        return rows
    stretch = rows // length
    by_ttft = (np.bincount(stretch, first - start) / np.bincount(stretch)).argsort()
    picks = max(_MAX_REQUESTS // length, 1)
    ranks = (np.arange(picks) + 0.5) / picks * len(by_ttft)
    return rows[np.isin(stretch, by_ttft[ranks.astype(int)])]


def closed_loop_of(start: Array, done: Array, stated: float | None) -> tuple[int, ClientsFrom]:
    """Return how many clients wait for their answers, or 0, and what shows that. `stated` is a benchmark's limit."""
    levels = in_flight_at_starts(start, np.sort(done))
    if stated and stated <= max(levels.max(), 1):  # a limit that was never reached held nothing back
        return int(stated), "file"
    regular = regular_gaps(start, piece_numbers(start, done))
    gaps_s = np.diff(start)[regular]
    if not gaps_s.sum() > 0:
        return 0, ""
    mean_in_flight = np.diff(_request_seconds(start, done))[regular].sum() / gaps_s.sum()
    clients = _ceiling(start, done, levels, mean_in_flight)
    if not clients:
        return 0, ""
    # Evenly paced arrivals have a ceiling too, so they count only if they come right after answers.
    paced = np.median(np.abs(gaps_s - np.median(gaps_s))) < _EVENLY_PACED * np.median(gaps_s)
    prompt = np.median(_think_times(start, done, clients)) < _PROMPT * gaps_s.mean()
    return (clients, "arrivals") if prompt or not paced else (0, "")


def _ceiling(start: Array, done: Array, levels: Array, mean_in_flight: float) -> int:
    """Return the number in flight that arrivals keep reaching and Poisson arrivals would have passed, or 0.

    `levels` are the numbers in flight just after the arrivals. A few may pass the ceiling, as health checks do.
    """
    from scipy import special

    count = len(start)
    one_worker = np.zeros(count, int)
    others = queues.in_flight(start, done, one_worker, start, one_worker)
    reached = np.bincount(others + 1)
    ceilings = np.arange(len(reached))
    passed = count - np.sort(levels).searchsorted(ceilings, "right")
    poisson_passed = count * special.pdtrc(np.maximum(ceilings - 1, 0), mean_in_flight)
    held_back = poisson_passed > _MIN_HELD_BACK + _STRAY_WEIGHT * passed
    often_reached = reached > _MIN_AT_CEILING * count + _STRAY_WEIGHT * passed
    # One that most arrivals reach comes first, since a slow stray request lifts the level for as long as it lasts.
    return int(max(ceilings[held_back & often_reached], key=lambda each: (reached[each] > count / 2, each), default=0))


def _request_seconds(start: Array, done: Array) -> Array:
    """Return the integral of the number in flight, up to each arrival."""
    moments = start - start[0]
    return np.asarray(_seconds_since(moments, moments) - _seconds_since(np.sort(done) - start[0], moments))


def _seconds_since(events: Array, moments: Array) -> Array:
    """Return at each moment the summed ages of the sorted `events` that have happened."""
    happened = events.searchsorted(moments)
    return np.asarray(happened * moments - np.r_[0, events.cumsum()][happened])


def _think_times(start: Array, done: Array, clients: int) -> Array:
    """Return the time to each start from the end that freed a client. Their mean is the one that Little's law gives."""
    first_wave = np.full(min(clients, len(start)), start[0])
    freed = np.r_[first_wave, np.sort(done)][: len(start)]
    return np.asarray(np.maximum(start - freed, 0))


def _router(chosen: Array, start: Array, end: Array, tokens: Array, workers: int) -> tuple[Routing, float]:
    """Return the kind of router that best explains the `chosen` workers, and how often it goes by load."""
    if len(chosen) > workers and np.mean(chosen[workers:] == chosen[:-workers]) > _ROUND_ROBIN:
        return "round robin", 1.0
    loads = np.array([_worker_loads(chosen == worker, start, end, tokens) for worker in range(workers)])
    kinds: list[Routing] = ["seconds", "requests", "tokens"]
    shares: dict[Routing, float] = {"random": _MIN_BY_LOAD}
    for place, kind in enumerate(kinds):
        shares[kind] = _share_by_load(chosen, loads[:, place])
    return max(shares.items(), key=lambda item: item[1])


def _worker_loads(own: Array, start: Array, end: Array, tokens: Array) -> list[Array]:
    """Return the seconds of work, the requests and the tokens that one worker holds just before each arrival."""
    busy_until = np.r_[-np.inf, np.maximum.accumulate(np.where(own, end, -np.inf))[:-1]]
    by_end = np.flatnonzero(own)[end[own].argsort()]
    ended = end[by_end].searchsorted(start, "right")
    tokens_in = np.r_[0, (tokens * own).cumsum()[:-1]]
    tokens_out = np.r_[0, tokens[by_end].cumsum()][ended]
    return [np.maximum(busy_until - start, 0), own.cumsum() - own - ended, tokens_in - tokens_out]


def _share_by_load(chosen: Array, loads: Array) -> float:
    """Return how often, beyond chance, the least loaded worker was chosen. `loads` has a row for each worker."""
    least_loaded = loads == loads.min(axis=0)
    mattered = ~least_loaded.all(axis=0)
    if mattered.sum() < _MIN_CHOICES:
        return 0.0
    hits = least_loaded[chosen, np.arange(len(chosen))][mattered].mean()
    by_chance = least_loaded[:, mattered].mean()
    error = np.sqrt(by_chance * (1 - by_chance) / mattered.sum())
    if hits - by_chance <= _STANDARD_ERRORS * error:
        return 0.0
    return float((hits - by_chance) / (1 - by_chance))
