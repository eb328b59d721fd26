"""A fitted span, made ready to be played again and again."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ...core.stats import Array, least_squares
from ..decode import Memory
from ..link import Handover
from ..prefill import Prefill
from ..regression import Fit, Split, Stages, fit_model, split
from ..run import DECODE_WORKER, Interval, Run
from ..stage import Server, Stage
from ..thresholds import MIN_REQUESTS

_ALIKE = 20  # a request borrows the luck of one that is within this many places of it by cost
_SEEDS = {"sent": 4, "handed": 6, "copy_start": 10, "copy_end": 8}
_MODEL_ERROR = 0.01  # of every cost, beyond what resampling shows


@dataclass(frozen=True)
class InPlace(Prefill):
    """Prefill on the decode worker."""

    own_part = "in_place_prefill"


@dataclass(frozen=True)
class Leg:
    """Arrays have an element for each replayed request.

    Draw 0 is the fit itself, and each request has its own luck: its own time over its fitted cost. Every other draw
    is a refit, in which each has the luck of another request.
    """

    draws: list[list[Stage]]
    luck: list[Array]
    carried_s: Array  # what no playable stage accounts for, which a replay adds as it is
    unexplained_s: Array  # the part of that which is neither a handover nor a gap between spans
    waits_s: dict[str, float]  # the mean at each part's queue

    @classmethod
    def of(cls, whole: Fit, seconds: Split, sample: Fit, rows: Run, until: Array, draws: int) -> Self:
        """`until` is when each of `rows` began its next span. The cost's error comes from the `sample`."""
        interval, server, rng = whole.interval, whole.model.server, np.random.default_rng(_SEEDS[whole.interval.opens])
        places = np.full(max(interval.rows.position.max(), rows.position.max()) + 1, -1)
        places[interval.rows.position] = np.arange(len(interval.start))
        at = places[rows.position]
        there = at >= 0
        stalls_s = sum(wait_s[at] for stage, wait_s in seconds.waits.items() if stage.last_resort)
        unexplained_s = (seconds.rest_s[at] + stalls_s) * there
        carried_s = unexplained_s + seconds.service_s[at] * interval.is_wait + np.fmax(until - interval.end[at], 0)
        costs = np.maximum(server.costs(rows), server.delay_s / 10 + 1e-12)
        own = np.where(there, np.maximum(seconds.service_s[at] - server.delay_s, 0) / costs, 1)
        typical = there & (whole.observed & ~whole.late & ~whole.early)[at]
        stages = [stage for stage in whole.model.stages if not stage.last_resort and not isinstance(stage, Handover)]
        return cls(
            [stages, *([_redrawn(stage, sample, rng) for stage in stages] for _ in range(draws))],
            [own, *(_borrowed(own, costs, typical, rng) * rng.lognormal(0, _MODEL_ERROR) for _ in range(draws))],
            np.where(there, carried_s, np.median(carried_s[there]) if there.any() else 0),
            unexplained_s,
            _mean_waits(seconds, stages, at[there]),
        )


def in_place_leg(rows: Run, draws: int) -> Leg | None:
    """The route of the requests that were served in place, in turn on their worker or with no queue."""
    local = np.flatnonzero(~rows.offloaded)
    if len(local) < MIN_REQUESTS:
        return None
    run = replace(rows.take(local), position=local)
    interval = Interval("sent", "first", run, run.received, run.first, np.ones(len(run), bool), run.take(local[:0]))
    if not interval.duration.any():
        return None
    forms = InPlace(sharing="fcfs", per=DECODE_WORKER), InPlace()
    fit = min((fit_model(interval, Stages(form)) for form in forms), key=lambda fit: fit.loss)
    return Leg.of(fit, split(fit), fit, replace(rows, position=np.arange(len(rows))), rows.first, draws)


def _borrowed(luck: Array, costs: Array, typical: Array, rng: np.random.Generator) -> Array:
    if not typical.any():
        return luck
    order = np.flatnonzero(typical)[costs[typical].argsort()]
    reach = min(_ALIKE, len(order) // 2)
    near = np.clip(costs[order].searchsorted(costs), reach, len(order) - 1 - reach)
    borrowed: Array = luck[order[np.clip(near + rng.integers(-reach, reach + 1, len(luck)), 0, len(order) - 1)]]
    return borrowed


def _mean_waits(seconds: Split, stages: list[Stage], at: Array) -> dict[str, float]:
    queues = [stage for stage in stages if stage.grows_with_load and len(at)]
    return {stage.part: float(seconds.waits[stage][at].mean()) for stage in queues}


def _redrawn(stage: Stage, fit: Fit, rng: np.random.Generator) -> Stage:
    """The stage as another run might have fitted it, by a Bayesian bootstrap over blocks of the requests."""
    if isinstance(stage, Memory):
        return replace(stage, capacity=stage.capacity * rng.lognormal(0, 0.015))
    if not isinstance(stage, Server):
        return stage
    design, weight = fit.service.design, fit.inlier * fit.observed / fit.spread**2
    factor = rng.exponential(size=12)[np.arange(len(weight)) * 12 // len(weight)]
    refits = [least_squares(design, fit.service.seconds, each) for each in (weight * factor, weight)]
    drawn, terms = stage.cost + (refits[0] - refits[1]), design.mean(axis=0)
    cost = np.maximum(drawn, 0)
    return replace(stage, cost=tuple((cost * max(terms @ drawn, 0) / (terms @ cost or 1)).tolist()))
