"""A fitted span, made ready to be played again and again."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ...core.stats import Array
from ..fit import MIN_REQUESTS
from ..reading import Model, Reading, read
from ..run import DECODE_WORKER, Run, Span
from ..split import Split, split
from ..stage import Stage
from ..stages.handover import Handover
from ..stages.prefill import Prefill

_ALIKE = 20  # a request borrows the luck of one that is within this many places of it by cost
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
    def of(cls, whole: Reading, seconds: Split, sample: Reading, rows: Run, until: Array, draws: int) -> Self:
        """`until` is when each of `rows` began its next span. The cost's error comes from the `sample`."""
        span, server, rng = whole.span, whole.model.server, np.random.default_rng(len(whole.span.opens))
        places = np.full(max(span.rows.position.max(), rows.position.max()) + 1, -1)
        places[span.rows.position] = np.arange(len(span.start))
        at = places[rows.position]
        there = at >= 0
        stalls_s = sum(wait_s[at] for stage, wait_s in seconds.waits.items() if stage.last_resort)
        unexplained_s = (seconds.rest_s[at] + stalls_s) * there
        carried_s = unexplained_s + seconds.own_s[at] * span.is_wait + np.fmax(until - span.end[at], 0)
        costs = np.maximum(server.costs(rows), server.delay_s / 10 + 1e-12)
        own = np.where(there, np.maximum(seconds.own_s[at] - server.delay_s, 0) / costs, 1)
        typical = there & (whole.seen & ~whole.late & ~whole.early)[at]
        stages = [stage for stage in whole.model.stages if not stage.last_resort and not isinstance(stage, Handover)]
        return cls(
            [stages, *([stage.redrawn(sample, rng) for stage in stages] for _ in range(draws))],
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
    span = Span("sent", "first", run, run.received, run.first, np.ones(len(run), bool), run.take(local[:0]))
    if not span.duration.any():
        return None
    forms = InPlace(sharing="serial", per=DECODE_WORKER), InPlace()
    reading = min((read(span, Model(form)) for form in forms), key=lambda reading: reading.loss)
    return Leg.of(reading, split(reading), reading, replace(rows, position=np.arange(len(rows))), rows.first, draws)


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
