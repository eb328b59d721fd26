"""The search for what to deploy: replicas and engine settings, or workers and links."""

import math
from functools import cache
from itertools import product
from typing import Any

import numpy as np

from ..pipeline.model import Model
from ..pipeline.run import DECODE_WORKER
from ..readers.limits import BUDGET, CAP, KV_CACHE
from .actions import FP8_GAIN, can_use_fp8
from .baseline import Baseline
from .flags import accepted
from .levers import BUDGET_STEP, Levers, counts, larger_budget
from .sustained import Point, Slo, sustained
from .unseen import chunk_cost_ends

FACTORS = (1, 1.25, 1.5, 2, 2.5, 3, 4, 6, 8, 12, 16)
MOST_SIMULATED = 8  # replicas
_MOST_REPLICAS = 100_000
_COUNTS_TRIED = 26  # between today's and the largest of `FACTORS` times that
_MUST_MEET = range(4)  # the fit and three refits, so that no option rests on the luck of one simulation
_CAP_FACTORS = (0.5, 2, 4)
_SMALLEST_CAP = 32
_LARGEST_CAP = 1024
_BUDGET_RANGE = (512, 16_384)

Grids = dict[str, list[Any]]  # each change's values, from today's upwards


def point_of(model: Model, levers: Levers, q: float, draw: int = 0, give_up: Slo | None = None) -> Point:
    """Return what `sustained` does, but simulate a large fleet as a few replicas with their share of the traffic."""
    scale = (levers.replicas or 1) / MOST_SIMULATED
    if scale <= 1:
        return sustained(model, levers, q, draw, give_up)
    share = levers._replace(replicas=MOST_SIMULATED, traffic=levers.traffic / scale)
    few = sustained(model, share, q, draw, give_up)
    totals = ("requests_per_s", "output_tokens_per_s", "sessions_per_s", "sessions_in_flight")
    return few._replace(**{name: getattr(few, name) * scale for name in totals})


def caps_near(cap: float) -> list[int]:
    """Return the other sequence caps to try, within those that engines are run with."""
    caps = {int(np.clip(cap * factor, min(_SMALLEST_CAP, cap), _LARGEST_CAP)) for factor in _CAP_FACTORS}
    return sorted(caps - {cap})


def budgets_near(model: Model, budget: float) -> list[int]:
    """Return the other token budgets to try. Without chunked prefill, a smaller one would not split a prompt."""
    budgets = {larger_budget(budget)}
    if model.ran_with.rules.chunked_prefill:
        budgets.add(int(np.clip(budget / BUDGET_STEP, *_BUDGET_RANGE)))
    return sorted(budgets - {budget})


def engine_settings(model: Model) -> list[Levers]:
    """Return today's settings and then the others to try, with an fp8 KV cache if the run filled its own.

    Sessions are also tried with affinity.
    """
    caps = [None, *caps_near(model.per_engine(CAP))]
    budgets = [None, *budgets_near(model, model.per_engine(BUDGET))]
    tried = [Levers(max_num_seqs=cap, max_num_batched_tokens=budget) for cap, budget in product(caps, budgets)]
    if (model.limit == "kv_cache" or model.cache_tokens.value > 0) and can_use_fp8(model):
        tried.append(Levers(kv_cache_tokens=FP8_GAIN * round(model.per_engine(KV_CACHE))))
    if model.simulates_sessions_cache and model.routing[DECODE_WORKER][0] != "affinity":
        tried.append(Levers(router="affinity"))
    return list(dict.fromkeys(accepted(model, levers) for levers in tried))


def fewest_replicas(model: Model, slo: Slo, guess: int, levers: Levers, most: int = _MOST_REPLICAS) -> Levers | None:
    """Return the change with the fewest replicas that meet the SLOs, or None if no nearly idle fleet or `most` do."""

    @cache
    def enough(count: int) -> bool:
        fleet = levers._replace(replicas=count)
        cases = [(fleet, draw) for draw in _MUST_MEET] + [(end, 0) for end in chunk_cost_ends(model, fleet)]
        return all(point_of(model, each, slo.q, draw, slo).excess(slo) <= 1 for each, draw in cases)

    most = min(most, math.ceil(FACTORS[-1] * max(guess, levers.traffic)))
    low = 0
    high = min(guess, most)
    while not enough(high):
        if high == most:
            return None
        low = high
        high = min(max(high + 1, high * 3 // 2), most)
    if high > 1 and not enough(high - 1):
        low = high - 1
    while high - low > max(1, high // 50):
        middle = (low + high) // 2
        if enough(middle):
            high = middle
        else:
            low = middle
    return levers._replace(replicas=high)


def grids_of(baseline: Baseline) -> tuple[Grids, dict[str, str]]:
    """Return the values to search for a disaggregated run, and why each other change cannot be predicted."""
    model = baseline.model
    assert model
    grids: Grids = {"link_speed": list(FACTORS), "decode_memory": list(FACTORS)}
    today = {name: count or 1 for name, count in counts(model).items()}
    if CAP in model.known:
        today[CAP] = round(model.per_engine(CAP))
    for name, count in today.items():
        grid = np.geomspace(count, count * FACTORS[-1], _COUNTS_TRIED)
        grids[name] = np.unique(grid.round().astype(int)).tolist()
    reasons = {name: baseline.declines(accepted(model, Levers(**{name: grid[-1]}))) for name, grid in grids.items()}
    untried = {name: reason for name, reason in reasons.items() if reason}
    return {name: grid for name, grid in grids.items() if name not in untried}, untried


def smallest_change(model: Model, slo: Slo, start: Levers, grids: Grids) -> Levers | None:
    """Return a small change that meets the SLOs, or None if not even the largest does.

    It raises whatever gains most for its step until they are met, and then lowers each value as far as they allow.
    """

    def change_at(places: dict[str, int]) -> Levers:
        return accepted(model, start._replace(**{name: grids[name][place] for name, place in places.items() if place}))

    @cache
    def excess(levers: Levers, draw: int) -> float:
        return sustained(model, levers, slo.q, draw, slo).excess(slo)

    def enough(places: dict[str, int]) -> bool:
        return all(excess(change_at(places), draw) <= 1 for draw in _MUST_MEET)

    def worth_of_raising(name: str) -> float:
        place = places[name]
        gain = excess(change_at(places), 0) / excess(change_at(places | {name: place + 1}), 0)
        return math.log(gain) / math.log(grids[name][place + 1] / grids[name][place])

    places = dict.fromkeys(grids, 0)
    top = {name: len(grid) - 1 for name, grid in grids.items()}
    if not enough(places) and not enough(top):
        return None
    while not enough(places):
        raisable = [name for name in grids if places[name] < top[name]]
        places[max(raisable, key=worth_of_raising)] += 1
    for name in sorted(places, key=lambda name: -grids[name][places[name]] / grids[name][0]):
        if enough(places | {name: 0}):
            places[name] = 0
        while places[name] and enough(places | {name: places[name] - 1}):
            places[name] -= 1
    return change_at(places)
