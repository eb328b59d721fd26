"""Model selection for one interval, by stepwise search on the penalised likelihood.

Each stage in turn offers its forms, until none improves the score. A large run is searched in stretches.

A stage is kept only if most requests that it delays then end as it predicts, and no model without it scores far better.
Otherwise some other queue is at work, and the time stays unexplained.
"""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..core.stats import Array
from .decode import EarlySetup, InPlacePrefill, Memory, Poll, Stall, Step
from .link import Handover, LinkQueue, Transfer
from .prefill import Prefill
from .regression import Fit, Mixture, Split, Stages, fit_model, split
from .run import DECODE_WORKER, Interval
from .stage import Server, Stage
from .thresholds import MIN_REQUESTS
from .unnamed import unnamed_waits

# In the order in which a request meets them. The `candidates` of each are its forms worth scoring, given the best fit.
STAGES = (Prefill, EarlySetup, Memory, LinkQueue, Transfer, InPlacePrefill, Step, Poll, Handover)
_SWEEPS = 4
_LEAST_GAIN = 0.5  # in score, for a stage to be added or changed
_QUICK_ROUNDS = 5  # of EM, enough to tell which models deserve a full fit
_APPLY_ROUNDS = 8  # of EM, to apply a fitted model to other requests
_FINALISTS = 3
_HOPELESS = 0.5  # loss per request, by which a quick fit may trail the best and still be finished
_FAR_BEHIND = 1.0  # loss per request, as of errors nearly three times as wide
_STRETCH = 300
_STRETCH_RANKS = np.array([0.1, 0.3, 0.5, 0.7, 0.85, 0.98])  # from the calmest to the most congested
_MOST_NEIGHBOURS = 20_000


@dataclass(frozen=True)
class Search:
    """The result of a search. `plain` is the fit with no waits, and `scores` has every model that was tried."""

    best: Fit
    plain: Fit
    scores: dict[Stages, float]


@dataclass(frozen=True)
class Regime:
    """A model and the requests that it covers. `search` may be of a sample, while `fit` and `seconds` are of all."""

    search: Search
    fit: Fit
    seconds: Split
    covers: Array  # a mask of the rows of `interval`
    usual: bool = True  # False for a period that the residual check found

    @property
    def interval(self) -> Interval:
        return self.fit.interval

    @property
    def model(self) -> Stages:
        return self.fit.model

    @property
    def waits_s(self) -> dict[Stage, Array]:
        """The seconds lost at each stage. The small cost of a handover goes with the lag that it follows."""
        handover_s = self.seconds.service_s * self.interval.is_wait
        waits = self.seconds.waits
        return {stage: waits[stage] + handover_s * np.any(stage.lag(self.interval)) for stage in waits}


def fit_interval(interval: Interval) -> Regime | None:
    """Return the model that a search of a sample finds, applied to the whole interval.

    There is none if the interval has too few requests, or takes no time.
    """
    if interval.scored.sum() < MIN_REQUESTS or not interval.duration[interval.scored].any():
        return None
    found = _Searcher(sample(interval)).search()
    fit = found.best
    if fit.interval is not interval:
        fit = applied(interval, fit.model, fit.mixture)
    fit = _with_last_resorts(_with_all_slow_workers(fit), found)
    if fit.model.server.sharing == "random order" and not (interval.is_prefill or interval.rows.named(DECODE_WORKER)):
        # Transfers also overtake each other if some wait for memory first, which that queue would count as its own.
        server = replace(fit.model.server.unqueued(), delay_s=fit.model.server.delay_s)
        unqueued = _with_last_resorts(applied(interval, Stages(server), fit.mixture), found)
        if any(stage.part == "memory_wait" for stage in unqueued.model.waits):
            fit = unqueued
    return Regime(found, fit, split(fit), interval.scored)


def applied(interval: Interval, model: Stages, mixture: Mixture) -> Fit:
    """Return a model on these requests, with its costs and the errors' distribution held fixed."""
    return fit_model(interval, model, rounds=_APPLY_ROUNDS, mixture=mixture)


def _with_all_slow_workers(fit: Fit) -> Fit:
    """Return the fit with the slow workers of the whole run. A sample of a large fleet has too few on each worker."""
    link = fit.model.server
    if not isinstance(link, Transfer):
        return fit
    slow = link.slow_workers(fit)
    if slow is None or slow == link.slow:
        return fit
    revised = applied(fit.interval, with_stage(fit.model, replace(link, slow=slow)), fit.mixture)
    return revised if revised.loss < fit.loss - 2 * np.log(fit.n) else fit


def _with_last_resorts(fit: Fit, found: Search) -> Fit:
    """Return the fit with the stages that are offered only the time that its own leave unexplained."""
    service_s, _, rest_s = split(fit)
    last_resorts: list[Stage] = [*unnamed_waits(fit, service_s, rest_s)] or [*Stall.candidates(found.best)]
    return replace(fit, model=Stages(fit.model.server, (*fit.model.waits, *last_resorts)))


def sample(interval: Interval) -> Interval:
    """Return stretches of consecutive requests, since rows picked at random would lose the overlap between them."""
    rows = np.flatnonzero(interval.scored)
    most = _STRETCH * len(_STRETCH_RANKS)
    if len(interval.start) <= most:
        return interval
    if len(rows) <= most:
        return interval.around(rows)
    stretches = rows[: len(rows) // _STRETCH * _STRETCH].reshape(-1, _STRETCH)
    slowness = interval.duration[stretches].sum(axis=1) / np.maximum(interval.rows.size[stretches].sum(axis=1), 1)
    picks = np.unique(slowness.argsort()[(_STRETCH_RANKS * len(stretches)).astype(int)])
    sampled = interval.around(stretches[picks].ravel())
    # Under a backlog that only grows, each request meets most of the others. The first ones do not.
    return sampled if len(sampled.start) <= _MOST_NEIGHBOURS else interval.around(rows[:most])


class _Searcher:
    """The state of one search: the models that were fitted, and the families of waits that were refuted."""

    def __init__(self, interval: Interval) -> None:
        self.interval = interval
        self.tried: dict[Stages, Fit] = {}
        self.refuted: set[Hashable] = set()

    def search(self) -> Search:
        """Return the best model whose waits are all supported. One that only wins the score is some other queue."""
        plain = self._best_of([Stages(_plain_server(self.interval))])
        server = type(plain.model.server)
        waits = [kind for kind in STAGES if not issubclass(kind, Server)]
        while True:
            best = self._descend(plain, [*waits, server])
            if best.bounds.waits:  # a wait before the server, found first, can stand in for the server's own queue
                best = min(best, self._descend(plain, [server, *waits]), key=_score)
            unsupported = [stage for stage in best.model.stages if _is_wait(stage) and not self._holds(stage, best)]
            if not unsupported:
                return Search(best, plain, {fit.model: fit.score for fit in self.tried.values()})
            weakest = min(unsupported, key=lambda stage: (best.inlier * best.waits[stage]).sum())
            self.refuted.add((type(weakest), weakest.family))

    def _holds(self, stage: Stage, fit: Fit) -> bool:
        """Return whether the fit supports this wait, and no model without it scores far better."""
        leader = min(self.tried.values(), key=_score)
        in_leader = any(other.cause == stage.cause for other in leader.model.stages)
        return fit.supports(stage) and (in_leader or fit.score < leader.score + _FAR_BEHIND * fit.n)

    def _is_refuted(self, stage: Stage) -> bool:
        return _is_wait(stage) and (type(stage), stage.family) in self.refuted

    def _descend(self, best: Fit, kinds: list[Any]) -> Fit:
        """Return the fit that is reached by adding, changing or dropping each kind of stage in turn."""
        for _ in range(_SWEEPS):
            before = best.model
            for kind in kinds:
                dropped = _without(best.model, kind)
                changed = [with_stage(best.model, form) for form in kind.candidates(best) if not self._is_refuted(form)]
                found = self._best_of([best.model, dropped, *changed])
                if found.score < best.score - _LEAST_GAIN or found.model == dropped:
                    best = found
            if best.model == before:
                break
        return best

    def _best_of(self, models: Iterable[Stages]) -> Fit:
        """Return the best fit among these models. Only the most promising get more than a few rounds."""
        tried = self.tried
        models = list(dict.fromkeys(models))
        for model in models:
            if model not in tried:
                tried[model] = fit_model(self.interval, model, rounds=_QUICK_ROUNDS)
        to_beat = min((tried[model].score for model in models if tried[model].converged), default=math.inf)
        unfinished = [model for model in models if not tried[model].converged]
        for model in sorted(unfinished, key=lambda model: tried[model].score)[:_FINALISTS]:
            if tried[model].score < to_beat + _HOPELESS * tried[model].n:
                tried[model] = fit_model(self.interval, model)
                to_beat = min(to_beat, tried[model].score)
        return min((tried[model] for model in models), key=_score)


def _score(fit: Fit) -> float:
    return fit.score


def _plain_server(interval: Interval) -> Server:
    """Return the interval's server with no queue, which is where a search starts."""
    if interval.is_prefill:
        return Prefill(with_copy=interval.closes == "first")
    return Handover() if interval.is_wait else Transfer()


def _is_wait(stage: Stage) -> bool:
    return stage.sharing != "none" if isinstance(stage, Server) else not stage.is_cost


def with_stage(model: Stages, stage: Stage) -> Stages:
    """Return the model with this stage in place of any other of its kind."""
    if isinstance(stage, Server):
        return Stages(stage, model.waits)
    waits = [*_without(model, type(stage)).waits, stage]
    waits.sort(key=lambda wait: (wait.after_copy, STAGES.index(type(wait))))
    return Stages(model.server, tuple(waits))


def _without(model: Stages, kind: type[Stage]) -> Stages:
    """Return the model without this kind of stage. A server only loses its queue."""
    if isinstance(model.server, kind):
        return Stages(model.server.unqueued(), model.waits)
    return Stages(model.server, tuple(stage for stage in model.waits if not isinstance(stage, kind)))
