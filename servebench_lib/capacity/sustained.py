"""What a system holds for hours: the run's traffic goes on until the queue settles or diverges."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..core.errors import InputError, require_positive
from ..core.stats import Array, Estimate, interval_of_draws
from ..engine.simulation import Timestamps, simulate
from ..pipeline.model import Model
from ..pipeline.queues import peak_held
from .baseline import MODEL_ERROR
from .levers import Levers
from .outcomes import latencies
from .scenarios import changed

# The length of a simulation.
_MIN_REQUESTS = 1500
_MAX_REQUESTS = 12_000
_TURNOVERS = 15  # of the requests in flight
_SESSION_TURNOVERS = 5
_SETTLING = 0.005  # seconds of latency gained each second
_DIVERGING = 0.03
_HOPELESS = 1.5  # times an SLO

# The search for the most traffic.
_LEAST_TRAFFIC = 1 / 32
MOST_TRAFFIC = 32.0
_WIDE_STEP = 2.0
_NARROW_STEP = 1.15
_PRECISION = 1.015
_MAX_BISECTIONS = 8

_PAST_BUSIEST_ERROR = 0.25  # of the log of how many times the run's largest batch a plan needs


class Slo(NamedTuple):
    """The limits on TTFT and TPOT at the quantile `q`. Each is None if there is none."""

    ttft_s: float | None
    tpot_s: float | None
    q: float
    miss_rate: float | None = None  # the most of the prompt tokens that may be prefilled

    @classmethod
    def checked(cls, ttft_s: float | None, tpot_s: float | None, percentile: float) -> "Slo":
        """Return the SLO that a user gave, or raise an `InputError`."""
        require_positive(slo_ttft_s=ttft_s, slo_tpot_s=tpot_s, percentile=percentile)
        if not 1 <= percentile < 100:
            raise InputError(f"percentile={percentile!r}: must be from 1 to below 100, such as 90")
        return cls(ttft_s, tpot_s, percentile / 100)


class Point(NamedTuple):
    """The steady part of one simulation. If it is `saturated`, its times only say how long it was."""

    requests_per_s: float
    output_tokens_per_s: float
    ttft_s: float
    tpot_s: float
    saturated: bool
    used: dict[str, float]  # each resource's share of the time
    most_decoding: float  # on one engine
    hit_rate: float = math.nan  # this and the next are for sessions
    sessions_per_s: float = math.nan
    sessions_in_flight: float = math.nan

    def excess(self, slo: Slo) -> float:
        """Return the factor by which the worst SLO is missed. It is at most 1 if all are met and no backlog grows."""
        factors = [self.ttft_s / (slo.ttft_s or math.inf), np.nan_to_num(self.tpot_s) / (slo.tpot_s or math.inf)]
        if slo.miss_rate:
            factors.append((1 - self.hit_rate) / slo.miss_rate)
        if self.saturated:
            factors += [1.001, *self.used.values()]
        return float(max(factors))


def sustained(model: Model, levers: Levers, q: float, draw: int = 0, give_up: Slo | None = None) -> Point:
    """Return the steady state after a change, from ever longer simulations until one is conclusive.

    A search passes `give_up`, since a backlog that is already far beyond those SLOs need not be followed.
    """
    requests = len(model.draws[draw].workload)
    per_sender = math.ceil(requests / len(model.senders.start))
    count = max(_MIN_REQUESTS, _TURNOVERS // 2 * levers.clients_of(model) * per_sender, requests)
    while True:
        point, conclusive = _simulated(model, levers, q, draw, count)
        hopeless = give_up and point.excess(give_up) > _HOPELESS
        if conclusive or hopeless or count >= _MAX_REQUESTS:
            return point
        count = min(3 * count, _MAX_REQUESTS)


def _simulated(model: Model, levers: Levers, q: float, draw: int, count: int) -> tuple[Point, bool]:
    """Return the steady part of a simulation of `count` requests, and whether more would show nothing new."""
    system, workload, rows = changed(model, levers, draw, at_least=count)
    stamps = simulate(system, workload)
    count = len(workload)
    opens = ~workload.follows
    opened = stamps.arrived[opens]
    lasted_s = np.maximum.reduceat(stamps.done, np.flatnonzero(opens)) - opened
    span_s = max(float(np.ptp(opened)), 1e-9)
    filled_at, draining_at = np.quantile(opened, [1 / 6, 11 / 12])
    if model.sessions:  # the load is steady only once the first sessions have had their last turns
        filled_at = np.clip(np.quantile(lasted_s, 0.9), filled_at, np.median(opened))
    steady = (stamps.arrived >= filled_at) & (stamps.arrived <= draining_at)
    in_flight = lasted_s.sum() / span_s
    used = {name: work_s / span_s for name, work_s in stamps.work_s.items()}
    served = model.served[rows]

    if workload.clients:  # they wait for their answers, so no backlog can grow
        saturated = False
        conclusive = True
        rate = served[steady].sum() / np.ptp(stamps.arrived[steady])
    else:
        growth = _backlog_growth(stamps, steady)
        overloaded = max(used.values(), default=0) >= 1
        turnovers = _SESSION_TURNOVERS if model.sessions else _TURNOVERS
        saturated = overloaded or growth > _DIVERGING
        conclusive = overloaded or (growth < _SETTLING and len(opened) >= turnovers * in_flight)
        rate = served.sum() / span_s / (1 + growth * saturated)

    times_s = latencies(model, stamps, workload, rows)
    scored = model.scored[rows] & steady
    output_tokens = workload.output[served].mean() if model.traffic.rows.output.any() else math.nan
    decoding = peak_held(stamps.first, stamps.done, np.zeros(count, int), np.ones(count))
    point = Point(
        requests_per_s=float(rate),
        output_tokens_per_s=float(rate * output_tokens),
        ttft_s=float(pd.Series(times_s["ttft"][scored]).quantile(q)),
        tpot_s=float(pd.Series(times_s["tpot"][scored]).quantile(q)),
        saturated=bool(saturated),
        used=used,
        most_decoding=decoding / (system.decode.count or 1),
    )
    if model.sessions:
        hit_rate = 1 - stamps.uncached[steady].sum() / workload.prompt[steady].sum()
        sessions_per_s = rate * len(opened) / served.sum()
        in_flight = sessions_per_s * lasted_s[steady[opens]].mean()
        point = point._replace(hit_rate=hit_rate, sessions_per_s=sessions_per_s, sessions_in_flight=in_flight)
    return point, bool(conclusive)


def _backlog_growth(stamps: Timestamps, steady: Array) -> float:
    """Return the seconds of latency gained each second, from the first third of the steady part to the last."""
    rows = np.flatnonzero(steady)
    first, _, last = np.array_split(rows[stamps.arrived[rows].argsort(kind="stable")], 3)
    latency_s = stamps.done - stamps.arrived
    gained_s = np.median(latency_s[last]) - np.median(latency_s[first])
    passed_s = np.median(stamps.arrived[last]) - np.median(stamps.arrived[first])
    return max(float(gained_s / max(passed_s, 1e-9)), 0.0)


def most_traffic(model: Model, slo: Slo, levers: Levers, draw: int, near: float = 1.0) -> float:
    """Return the largest factor of the run's traffic that meets the SLOs, or 0. The search starts at `near`.

    A closed loop holds whole clients.
    """

    def meets(traffic: float) -> bool:
        return sustained(model, levers._replace(traffic=traffic), slo.q, draw, slo).excess(slo) <= 1

    clients = model.traffic.clients
    least = 1 / clients if clients else _LEAST_TRAFFIC
    most = MOST_TRAFFIC * (levers.replicas or 1)
    low, high = _bracket(meets, near, least, most)
    if low in (0, most):
        return low
    for _ in range(_MAX_BISECTIONS):
        if high / low < _PRECISION:
            break
        middle = math.sqrt(low * high)
        if meets(middle):
            low = middle
        else:
            high = middle
    return Levers(traffic=low).clients_of(model) / clients if clients else low


def _bracket(meets: Callable[[float], bool], near: float, least: float, most: float) -> tuple[float, float]:
    """Return a traffic that meets the SLOs and a higher one that does not, by growing steps from `near`.

    The first is 0 if not even `least` meets them, and `most` if even that does.
    """
    step = _WIDE_STEP if near == 1 else _NARROW_STEP
    rising = meets(near)
    last = near
    while True:
        traffic = min(last * step, most) if rising else max(last / step, least)
        if meets(traffic) != rising:
            return (last, traffic) if rising else (traffic, last)
        if traffic == (most if rising else least):
            return (most, math.inf) if rising else (0.0, least)
        last = traffic
        step = min(step * step, _WIDE_STEP)


def limit_of(draws: list[float], past_busiest: float) -> Estimate:
    """Return the interval of each draw's `most_traffic`. It widens as a plan goes past any run's batch size."""
    if not all(draws):
        return Estimate(draws[0], 0.0, max(draws))
    extrapolation_error = _PAST_BUSIEST_ERROR * math.log(np.fmax(past_busiest, 1))
    return interval_of_draws(np.array(draws), MODEL_ERROR, extrapolation_error)
