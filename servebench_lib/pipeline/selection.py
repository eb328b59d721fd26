"""Model selection for one interval, by stepwise search on the penalised likelihood.

Each stage in turn offers its forms, until none improves the score. A large run is searched in stretches.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..core.stats import Array
from .decode import EarlySetup, InPlacePrefill, Memory, Poll, Stall, Step
from .link import Handover, LinkQueue, Transfer
from .prefill import Prefill
from .regression import Fit, Split, Stages, fit_model, split
from .run import DECODE_WORKER, Interval
from .stage import Server, Stage
from .thresholds import MIN_REQUESTS
from .unnamed import unnamed_waits

# In the order in which a request meets them. The `candidates` of each are its forms worth scoring, given the best fit.
STAGES = (Prefill, EarlySetup, Memory, LinkQueue, Transfer, InPlacePrefill, Step, Poll, Handover)
_SWEEPS = 4
_QUICK_ROUNDS, _FINALISTS = 5, 3
_HOPELESS = 0.5  # loss a request, by which a quick reading may trail the best and still be finished
_FAR_BEHIND = 1.0  # loss a request, as of errors nearly three times as wide
_STRETCH = 300
_STRETCH_RANKS = np.array([0.1, 0.3, 0.5, 0.7, 0.85, 0.98])  # from the calmest to the most congested
_MOST_NEIGHBOURS = 20_000


@dataclass(frozen=True)
class Search:
    """`plain` is the reading with no waits, and `scores` has every model that was tried."""

    best: Fit
    plain: Fit
    scores: dict[Stages, float]


def search(interval: Interval) -> Search:
    """A stage that wins the score without being supported is some other queue, and is left out."""
    tried: dict[Stages, Fit] = {}
    plain = _best_of(interval, [Stages(plain_server(interval))], tried)
    refuted: set[Hashable] = set()
    server = type(plain.model.server)
    waits = [kind for kind in STAGES if not issubclass(kind, Server)]
    while True:
        best = _descend(plain, [*waits, server], tried, refuted)
        if best.bounds.waits:  # a wait before the server, found first, can stand in for the server's own queue
            best = min(best, _descend(plain, [server, *waits], tried, refuted), key=lambda fit: fit.score)
        leader = min(tried.values(), key=lambda fit: fit.score)
        false = [stage for stage in filter(is_wait, best.model.stages) if not _holds(stage, best, leader)]
        if not false:
            return Search(best, plain, {fit.model: fit.score for fit in tried.values()})
        weakest = min(false, key=lambda stage: (best.inlier * best.waits[stage]).sum())
        refuted.add((type(weakest), weakest.family))


def _holds(stage: Stage, fit: Fit, leader: Fit) -> bool:
    """`leader` scores best of all, supported or not. A wait that it does far better without only stands in for one."""
    needed = any(other.cause == stage.cause for other in leader.model.stages)
    return fit.supports(stage) and (needed or fit.score < leader.score + _FAR_BEHIND * fit.n)


def plain_server(interval: Interval) -> Server:
    """Where a search starts: the interval's server with no queue."""
    if interval.is_prefill:
        return Prefill(with_copy=interval.closes == "first")
    return Handover() if interval.is_wait else Transfer()


def is_wait(stage: Stage) -> bool:
    return stage.sharing != "none" if isinstance(stage, Server) else not stage.is_cost


def with_stage(model: Stages, stage: Stage) -> Stages:
    if isinstance(stage, Server):
        return Stages(stage, model.waits)
    waits = [*without(model, type(stage)).waits, stage]
    return Stages(model.server, tuple(sorted(waits, key=lambda wait: (wait.after_copy, STAGES.index(type(wait))))))


def without(model: Stages, kind: type[Stage]) -> Stages:
    if isinstance(model.server, kind):
        return Stages(model.server.unqueued(), model.waits)
    return Stages(model.server, tuple(stage for stage in model.waits if not isinstance(stage, kind)))


def _descend(best: Fit, kinds: list[Any], tried: dict[Stages, Fit], refuted: set[Hashable]) -> Fit:
    for _ in range(_SWEEPS):
        before = best
        for kind in kinds:
            forms = [form for form in kind.candidates(best) if not (is_wait(form) and (kind, form.family) in refuted)]
            models = [without(best.model, kind), *(with_stage(best.model, form) for form in forms)]
            found = _best_of(best.interval, [best.model, *models], tried)
            best = found if found.score < best.score - 0.5 or found.model == models[0] else best
        if best.model == before.model:
            break
    return best


def _best_of(interval: Interval, models: Iterable[Stages], tried: dict[Stages, Fit]) -> Fit:
    """A few rounds of fitting are enough to tell which of the new models deserve the rest."""
    models = list(dict.fromkeys(models))
    tried |= {model: fit_model(interval, model, rounds=_QUICK_ROUNDS) for model in models if model not in tried}
    quick = {model: tried[model] for model in models if not tried[model].converged}
    known = min((tried[model].score for model in models if model not in quick), default=float("inf"))
    for model in sorted(quick, key=lambda model: quick[model].score)[:_FINALISTS]:
        if quick[model].score < known + _HOPELESS * quick[model].n:
            tried[model] = fit_model(interval, model)
            known = min(known, tried[model].score)
    return min((tried[model] for model in models), key=lambda fit: fit.score)


@dataclass(frozen=True)
class Regime:
    """`search` may be of a sample. `fit` and `seconds` are of all the requests that this model covers."""

    search: Search
    fit: Fit
    seconds: Split
    covers: Array  # a mask of the rows of `interval`
    usual: bool = True  # False for the model of some stretches alone

    @property
    def interval(self) -> Interval:
        return self.fit.interval

    @property
    def model(self) -> Stages:
        return self.fit.model

    @property
    def waits_s(self) -> dict[Stage, Array]:
        """The seconds lost at each stage. The small cost of a handover goes with the lag that it follows."""
        service_s = self.seconds.service_s * self.interval.is_wait
        return {stage: s + service_s * np.any(stage.lag(self.interval)) for stage, s in self.seconds.waits.items()}


def fit_interval(interval: Interval) -> list[Regime]:
    """The run's usual model, then another for any stretches that follow it badly and another well.

    Empty if the interval has too few requests, or takes no time.
    """
    if interval.scored.sum() < MIN_REQUESTS or not interval.duration[interval.scored].any():
        return []
    usual = _fit_one(interval)
    odd = _badly_explained(usual)
    if len(odd) < 5 * MIN_REQUESTS:
        return [usual]
    other = _fit_one(interval.around(odd))
    as_tight = other.fit.mixture.scale < 1.5 * usual.fit.mixture.scale + 0.03 and not other.fit.poor
    if not as_tight or other.fit.late[other.covers].sum() > usual.fit.late[odd].sum() / 3:
        return [usual]
    covers = usual.covers.copy()
    covers[odd] = False
    return [replace(usual, covers=covers), replace(other, usual=False)]


def _fit_one(interval: Interval) -> Regime:
    found = search(sample(interval))
    fit, model = found.best, found.best.model
    if fit.interval is not interval:
        fit = fit_model(interval, model, rounds=8, mixture=fit.mixture)
    if isinstance(model.server, Transfer) and (server := model.server.revised(fit)):
        revised = fit_model(interval, with_stage(model, server), rounds=8, mixture=fit.mixture)
        if revised.loss < fit.loss - 2 * np.log(fit.n):
            fit = revised
    fit = _with_last_resorts(fit, found)
    if fit.model.server.sharing == "random order" and not (interval.is_prefill or interval.rows.named(DECODE_WORKER)):
        # Transfers also overtake each other if some wait for memory first, which that queue would count as its own.
        cost = replace(fit.model.server.unqueued(), delay_s=fit.model.server.delay_s)
        apart = _with_last_resorts(fit_model(interval, Stages(cost), rounds=8, mixture=fit.mixture), found)
        fit = apart if any(stage.part == "memory_wait" for stage in apart.model.waits) else fit
    return Regime(found, fit, split(fit), interval.scored)


def _with_last_resorts(fit: Fit, found: Search) -> Fit:
    service_s, _, rest_s = split(fit)
    last_resorts: list[Stage] = [*unnamed_waits(fit, service_s, rest_s)] or [*Stall.candidates(found.best)]
    return replace(fit, model=Stages(fit.model.server, (*fit.model.waits, *last_resorts)))


def sample(interval: Interval) -> Interval:
    """Runs of consecutive requests: rows picked at random would lose the overlap between them."""
    rows, most = np.flatnonzero(interval.scored), _STRETCH * len(_STRETCH_RANKS)
    if len(rows) <= most:
        return interval if len(interval.start) <= most else interval.around(rows)
    stretches = rows[: len(rows) // _STRETCH * _STRETCH].reshape(-1, _STRETCH)
    slowness = interval.duration[stretches].sum(axis=1) / np.maximum(interval.rows.size[stretches].sum(axis=1), 1)
    picks = np.unique(slowness.argsort()[(_STRETCH_RANKS * len(stretches)).astype(int)])
    sample = interval.around(stretches[picks].ravel())
    # Under a backlog that only grows, each request meets most of the others. The first ones do not.
    return sample if len(sample.start) <= _MOST_NEIGHBOURS else interval.around(rows[:most])


def _badly_explained(usual: Regime) -> Array:
    """The rows of the blocks in which far more is unexplained than in the typical one."""
    rows = np.flatnonzero(usual.covers)
    block = np.arange(len(rows)) // int(np.clip(len(rows) // 40, MIN_REQUESTS, _STRETCH))
    rest_s, total_s = (np.bincount(block, seconds[rows]) for seconds in (usual.seconds.rest_s, usual.interval.duration))
    share, outliers = (
        rest_s / np.maximum(total_s, 1e-12),
        np.bincount(block, usual.fit.late[rows]) / np.bincount(block),
    )
    odd = (share > 0.1 + 3 * np.median(share)) & (outliers > 0.1) & usual.interval.timed
    # A block at either edge also holds usual requests, so each stretch is cut back to where the outliers are dense.
    late, kept = usual.fit.late[rows], [rows[:0]]
    dense = late & (np.convolve(late, np.ones(MIN_REQUESTS), "same") >= 3)
    for first, last in np.flatnonzero(np.diff(np.r_[False, odd, False])).reshape(-1, 2):
        begin, end = block.searchsorted([first, last])
        if len(inside := begin + np.flatnonzero(dense[begin:end])):
            kept.append(rows[inside[0] : inside[-1] + 1])
    return np.concatenate(kept)
