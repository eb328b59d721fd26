"""What a system holds for hours: the run's traffic goes on until the queue settles or diverges."""

import math
from typing import NamedTuple

import numpy as np

from ..core.errors import InputError, require_positive
from ..core.stats import Array, Estimate, interval_of_draws
from ..engine.simulation import Timestamps, simulate
from ..pipeline.model import Model
from ..pipeline.queues import peak_held
from .baseline import MODEL_ERROR
from .levers import Levers
from .outcomes import latencies
from .scenarios import changed

_LEAST_TRAFFIC, MOST_TRAFFIC = 1 / 32, 32.0
_LEAST_REQUESTS, _MOST_REQUESTS, _TURNOVERS = 1500, 12_000, 15  # of the requests in flight
_SETTLING, _DIVERGING = 0.005, 0.03  # seconds of latency gained each second
_BISECTIONS = 8
_HOPELESS = 1.5  # times an SLO
_PAST_BUSIEST_ERROR = 0.25  # of the log of how many times the run's largest batch a plan needs


class Slo(NamedTuple):
    """Each limit is on the quantile `q`, and None if there is none."""

    ttft_s: float | None
    tpot_s: float | None
    q: float

    @classmethod
    def checked(cls, ttft_s: float | None, tpot_s: float | None, percentile: float) -> "Slo":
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

    def excess(self, slo: Slo) -> float:
        """At most 1 where every SLO is met."""
        worst = max(self.ttft_s / (slo.ttft_s or math.inf), np.nan_to_num(self.tpot_s) / (slo.tpot_s or math.inf))
        return float(max(worst, 1.001, *self.used.values()) if self.saturated else worst)


def sustained(model: Model, levers: Levers, q: float, draw: int = 0, give_up: Slo | None = None) -> Point:
    """A search passes `give_up`, since a backlog that is already far beyond those SLOs need not be followed."""
    count = max(_LEAST_REQUESTS, _TURNOVERS // 2 * levers.clients_of(model))
    while True:
        point, count, decided = _simulated(model, levers, q, draw, count)
        if decided or count >= _MOST_REQUESTS or (give_up and point.excess(give_up) > _HOPELESS):
            return point
        count = min(3 * count, _MOST_REQUESTS)


def _simulated(model: Model, levers: Levers, q: float, draw: int, at_least: int) -> tuple[Point, int, bool]:
    """Also gives the number of requests, and whether more of them would show nothing new."""
    system, workload, rows = changed(model, levers, draw, at_least=at_least)
    stamps, count = simulate(system, workload), len(rows)
    steady = np.zeros(count, bool)
    steady[count // 6 : count - count // 12] = True  # without filling up and draining
    growth, span_s = _growth(stamps, steady), max(float(np.ptp(stamps.arrived)), 1e-9)
    used = {name: work_s / span_s for name, work_s in stamps.work_s.items()}
    overloaded = max(used.values(), default=0) >= 1 and not workload.clients
    in_flight = (stamps.done - stamps.arrived).sum() / span_s
    settled = growth < _SETTLING and count >= _TURNOVERS * in_flight
    times, scored = latencies(model, stamps, workload, rows), model.scored[rows] & steady
    known = (times[name][scored & np.isfinite(times[name])] for name in ("ttft", "tpot"))
    ttft_s, tpot_s = (float(np.quantile(each, q)) if len(each) else math.nan for each in known)
    saturated, ok = not workload.clients and (overloaded or growth > _DIVERGING), model.served[rows]
    rate = ok.sum() / span_s / (1 + growth * saturated)
    rate = ok[steady].sum() / np.ptp(stamps.arrived[steady]) if workload.clients else rate
    tokens = workload.output[ok].mean() if model.traffic.rows.output.any() else math.nan
    batch = peak_held(stamps.first, stamps.done, np.zeros(count, int), np.ones(count)) / (system.decode.count or 1)
    point = Point(float(rate), float(rate * tokens), ttft_s, tpot_s, bool(saturated), used, batch)
    return point, count, bool(settled or overloaded or workload.clients)


def _growth(stamps: Timestamps, steady: Array) -> float:
    """How fast a backlog grows, from the first third of the steady part to the last."""
    first, _, last = np.array_split(np.flatnonzero(steady), 3)
    gained_s, passed_s = (
        np.median(each[last]) - np.median(each[first]) for each in (stamps.done - stamps.arrived, stamps.arrived)
    )
    return max(float(gained_s / max(passed_s, 1e-9)), 0.0)


def most_traffic(model: Model, slo: Slo, levers: Levers, draw: int, near: float = 1.0) -> float:
    """The largest factor of today's traffic within the SLOs, by bisection. A closed loop holds whole clients."""

    def meets(traffic: float) -> bool:
        return sustained(model, levers._replace(traffic=traffic), slo.q, draw, slo).excess(slo) <= 1

    clients, reach = model.traffic.clients, levers.replicas or 1
    least, most, step = 1 / clients if clients else _LEAST_TRAFFIC, MOST_TRAFFIC * reach, 2.0 if near == 1 else 1.15
    low = high = near
    if meets(near):
        while meets(high := min(low * step, most)):
            if high == most:
                return most
            low, step = high, min(step * step, 2)
    else:
        while not meets(low := max(high / step, least)):
            if low == least:
                return 0.0
            high, step = low, min(step * step, 2)
    for _ in range(_BISECTIONS):
        if high / low < 1.015:
            break
        middle = math.sqrt(low * high)
        low, high = (middle, high) if meets(middle) else (low, middle)
    return Levers(traffic=low).clients_of(model) / clients if clients else low


def limit_of(draws: list[float], past_busiest: float) -> Estimate:
    """From each draw's `most_traffic`. The further a plan goes past what any run showed, the less its costs hold."""
    if not all(draws):
        return Estimate(draws[0], 0.0, max(draws))
    return interval_of_draws(np.array(draws), MODEL_ERROR, _PAST_BUSIEST_ERROR * math.log(np.fmax(past_busiest, 1)))
