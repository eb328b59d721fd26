"""The search for what to deploy: replicas and engine settings, or workers and links."""

import math
from functools import cache
from itertools import product
from typing import Any

import numpy as np

from ..pipeline.model import Model
from .baseline import Baseline
from .flags import accepted
from .levers import Levers
from .sustained import Point, Slo, sustained

FACTORS = (1, 1.25, 1.5, 2, 2.5, 3, 4, 6, 8, 12, 16)
COUNTS = ("prefill_workers", "decode_workers")
MOST_SIMULATED, _MOST_REPLICAS = 8, 100_000
_MUST_MEET = range(4)  # the fit and three refits, so that no option rests on the luck of one simulation
_CAPS, _BUDGETS = (32, 1024), (512, 16_384)


def point_of(model: Model, levers: Levers, q: float, draw: int = 0, give_up: Slo | None = None) -> Point:
    """As `sustained`, but a large fleet is simulated as a few replicas with their share of the traffic."""
    if (scale := (levers.replicas or 1) / MOST_SIMULATED) <= 1:
        return sustained(model, levers, q, draw, give_up)
    share = levers._replace(replicas=MOST_SIMULATED, traffic=levers.traffic / scale)
    few = sustained(model, share, q, draw, give_up)
    return few._replace(requests_per_s=few.requests_per_s * scale, output_tokens_per_s=few.output_tokens_per_s * scale)


def meets(model: Model, slo: Slo, levers: Levers) -> bool:
    return all(point_of(model, levers, slo.q, draw, slo).excess(slo) <= 1 for draw in _MUST_MEET)


def engine_settings(model: Model) -> list[Levers]:
    """Today's first, then other sequence caps and token budgets within what engines are run with and accept."""
    today_cap = model.per_engine("max_num_seqs")

    def near(value: float, factors: tuple[float, ...], ends: tuple[int, int]) -> list[int | None]:
        others = {int(np.clip(value * factor, *ends)) for factor in factors} - {value}
        return [None, *sorted(others)]

    caps = near(today_cap, (0.5, 2, 4), (round(min(_CAPS[0], today_cap)), _CAPS[1]))
    budgets = near(model.per_engine("max_num_batched_tokens"), (0.25, 4), _BUDGETS)
    tried = (Levers(max_num_seqs=cap, max_num_batched_tokens=budget) for cap, budget in product(caps, budgets))
    return list(dict.fromkeys(accepted(model, levers) for levers in tried))


def fewest_replicas(model: Model, slo: Slo, guess: int, levers: Levers, most: int = _MOST_REPLICAS) -> Levers | None:
    """By doubling and bisection from `guess`. None if not even a nearly idle fleet, or `most`, meets the SLOs."""

    @cache
    def enough(count: int) -> bool:
        return meets(model, slo, levers._replace(replicas=count))

    most = min(most, math.ceil(FACTORS[-1] * max(guess, levers.traffic)))
    low, high = 0, min(guess, most)
    while not enough(high):
        if high == most:
            return None
        low, high = high, min(max(high + 1, high * 3 // 2), most)
    if high > 1 and not enough(high - 1):
        low = high - 1
    while high - low > max(1, high // 50):
        middle = (low + high) // 2
        low, high = (low, middle) if enough(middle) else (middle, high)
    return levers._replace(replicas=high)


def grids_of(baseline: Baseline) -> tuple[dict[str, list[Any]], dict[str, str]]:
    """For a disaggregated run: each lever's settings from today's upwards, and why the others have none."""
    assert baseline.model
    grids: dict[str, list[Any]] = {name: list(FACTORS) for name in ("link_speed", "decode_memory")}
    counts = {name: baseline.today[name] or 1 for name in COUNTS}
    if "max_num_seqs" in baseline.model.known:
        counts["max_num_seqs"] = round(baseline.model.per_engine("max_num_seqs"))
    for name, count in counts.items():
        grids[name] = np.unique(np.geomspace(count, count * FACTORS[-1], 26).round().astype(int)).tolist()
    tops = {name: accepted(baseline.model, Levers()._replace(**{name: grid[-1]})) for name, grid in grids.items()}
    reasons = {name: baseline.declines(levers) for name, levers in tops.items()}
    return {name: grids[name] for name in grids if not reasons[name]}, {k: v for k, v in reasons.items() if v}


def smallest_change(model: Model, slo: Slo, start: Levers, grids: dict[str, list[Any]]) -> Levers | None:
    """Raise whichever lever gains most for its step, then lower each wherever the SLOs allow."""

    def levers(places: dict[str, int]) -> Levers:
        return accepted(model, start._replace(**{name: grids[name][place] for name, place in places.items() if place}))

    @cache
    def excess(pulled: Levers, draw: int) -> float:
        return sustained(model, pulled, slo.q, draw, slo).excess(slo)

    def enough(places: dict[str, int]) -> bool:
        return all(excess(levers(places), draw) <= 1 for draw in _MUST_MEET)

    def worth(step: tuple[str, int]) -> float:
        name, place = step
        gain = math.log(excess(levers(places), 0) / excess(levers(places | {name: place}), 0))
        return gain / math.log(grids[name][place] / grids[name][places[name]])

    places, top = dict.fromkeys(grids, 0), {name: len(grid) - 1 for name, grid in grids.items()}
    if not enough(places) and not enough(top):
        return None
    while not enough(places):
        name, place = max(((name, place + 1) for name, place in places.items() if place < top[name]), key=worth)
        places[name] = place
    for name in sorted(places, key=lambda name: -grids[name][places[name]] / grids[name][0]):
        if enough(places | {name: 0}):
            places[name] = 0
        while places[name] and enough(places | {name: places[name] - 1}):
            places[name] -= 1
    return levers(places)
