"""What a decode step costs, from each request's TPOT and what ran beside it.

A request's TPOT is the mean of its steps. So it is regressed, robustly, on the means over its decoding of
the sequences running, their context, and the others' prompt tokens in a step. Gaps between tokens add equations.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from ..core.stats import Array, robust_sd, t_critical
from ..engine.system import StepCost
from . import queues
from .costs import Regression
from .run import DECODE_WORKER, Run
from .thresholds import MIN_REQUESTS, OUTLIER_Z

_LEAST_STEPS, _FULL_WEIGHT_STEPS = 4, 50  # a short reply's time is mostly the jitter of its two ends
_MOST_ROWS, _REFITS = 4000, 12
_INDEPENDENT = 20  # requests that decode together share their errors, so a run is worth about this many
_LEAST_SCATTER = 0.005
# A step is bound by memory bandwidth until its tokens would take about this share of its fixed time in compute.
# Plain linear costs are tried too, and kept if they fit clearly better.
_ROOFLINE, _ROOFLINE_LOG_ODDS = 0.35, 3.0
_MOST_FREE_TOKENS = 256  # about the ratio of a GPU's FLOPs to its bytes a second
_MOST_RESIDUAL = 0.1  # of a request's TPOT, that is still taken for noise in its parts


class Prefills(NamedTuple):
    """The prompts of each step that gave first tokens. They were prefilled at some time from `begin` to `end`."""

    begin: Array
    end: Array
    terms: Array  # a row a step: tokens, pairs of tokens, and prompts
    step_of: Array  # each request's row here, or -1

    @classmethod
    def of(cls, start: Array, first: Array, run: Run, local: Array, step_s: float) -> Self:
        order = np.flatnonzero(local)[first[local].argsort(kind="stable")]
        opens = np.diff(first[order], prepend=-np.inf) > step_s / 4
        leaders, step_of = np.flatnonzero(opens), np.full(len(first), -1)
        step_of[order], end = opens.cumsum() - 1, first[order][leaders]
        if not len(order):
            return cls(end, end, np.zeros((0, 3)), step_of)
        begin = np.maximum(np.minimum.reduceat(start[order], leaders), np.r_[-np.inf, end[:-1]])
        return cls(np.minimum(begin, end - 1e-9), end, np.add.reduceat(run.prefill_terms[order], leaders), step_of)

    def so_far(self, values: Array, times: Array, begin: Array | None = None) -> Array:
        """The sum of a value for each step up to these times, each spread evenly from `begin` to its end."""
        total, knots = np.r_[0, values.cumsum()], np.column_stack([self.begin if begin is None else begin, self.end])
        if not len(values):
            return np.zeros(len(times))
        return np.asarray(np.interp(times, knots.ravel(), np.column_stack([total[:-1], total[1:]]).ravel()))


class Batches:
    """What was decoding at each moment. Each worker has a stretch of the clock to itself, so one pass serves all.

    Attributes:
        rows: The requests that reached their first token. `start`, `first` and `done` are theirs, on that clock.
        times: The moments at which a batch changes. `running` and `context` are the means between each two.
    """

    def __init__(self, run: Run) -> None:
        self.rows = rows = run.take(np.flatnonzero(np.isfinite(run.first)))
        done = np.fmax(rows.done, rows.first)
        offsets = queues.worker_offsets(rows.workers[DECODE_WORKER], done)
        self.first, self.done = rows.first + offsets, done + offsets
        self.start = np.fmin(np.fmax(rows.sent, rows.received), rows.first) + offsets
        self.steps = np.maximum(rows.output - 1, 0)
        self.timed = (self.steps >= _LEAST_STEPS) & (self.done > self.first)
        self.tpot_s = (self.done - self.first) / np.maximum(self.steps, 1)
        self.step_s = float(np.median(self.tpot_s[self.timed])) if self.timed.any() else 0.0
        self.prefills = Prefills.of(self.start, self.first, rows, ~rows.offloaded, self.step_s)
        moments = np.r_[self.first, self.done]
        self._order = moments.argsort(kind="stable")
        self.times, self._places = moments[self._order], np.empty(len(moments), int)
        self._places[self._order] = np.arange(len(moments))
        rate = np.divide(1, self.tpot_s, out=np.zeros(len(rows)), where=self.tpot_s > 0) * (self.steps > 0)
        self.running, self._rate = self._level(np.ones(len(rows))), self._level(rate)
        joins = np.r_[rows.size, -rows.size - self.steps * (rate > 0)][self._order]
        self._held = (joins + np.r_[0, self._rate * np.diff(self.times)]).cumsum()[:-1]
        self.context = np.maximum(self._held + self._rate * np.diff(self.times) / 2, 0) * (self.running > 0)

    def _level(self, amount: Array) -> Array:
        level: Array = np.r_[amount, -amount][self._order].cumsum()[:-1]
        return level

    def at(self, times: Array) -> tuple[Array, Array]:
        """The sequences that are decoding at these times, and their tokens."""
        place = np.clip(self.times.searchsorted(times, "right") - 1, 0, len(self.running) - 1)
        running = self.running[place] * (times >= self.times[0]) * (times < self.times[-1])
        return running, (self._held[place] + self._rate[place] * (times - self.times[place])) * (running > 0)

    def while_decoding(self, so_far: Array) -> Array:
        """How much a total, given at each of `times`, grows during each request's decoding."""
        growth: Array = so_far[self._places[len(self.rows) :]] - so_far[self._places[: len(self.rows)]]
        return growth

    def design(self, free_tokens: float, chunk_tokens: float, cost: Array | None) -> Array:
        """Each request's mean step, as the terms of `StepCost`. Given a `cost`, means are over steps and not time."""
        prefills, terms = self.prefills, self.prefills.terms.copy()
        spare = np.maximum(free_tokens - self.at((prefills.begin + prefills.end) / 2)[0], 0)
        terms[:, 0] = np.maximum(terms[:, 0] - spare * np.ceil(terms[:, 0] / chunk_tokens).clip(1), 0)
        prefilled = [prefills.so_far(term, self.times) for term in terms.T]
        beyond, weight = np.maximum(self.running - free_tokens, 0) * bool(free_tokens), np.diff(self.times)
        if cost is not None:
            decoding_s = np.maximum(weight - np.diff(cost[3:] @ prefilled), weight / 20)
            step_s = cost[0] + cost[1] * self.running + cost[2] * self.context + cost[3] * beyond
            weight = decoding_s / np.maximum(step_s, self.step_s / 100)
        total, running, context, beyond = (
            self.while_decoding(np.r_[0, (level * weight).cumsum()])
            for level in (1, self.running, self.context, beyond)
        )
        total = np.maximum(total, 1e-12)
        tokens, pairs, prompts = (self.while_decoding(term) / np.maximum(self.steps, 1) for term in prefilled)
        return np.column_stack(
            [np.ones(len(total)), running / total, context / total, tokens, pairs, prompts, beyond / total]
        )


@dataclass(frozen=True)
class StepFit:
    """The costs of a step. Arrays have an element for each of `batches.rows`.

    Attributes:
        design: The terms of `StepCost`, then the decoding sequences beyond `free_tokens`, which pay for compute.
        scatter: The relative spread of TPOTs about the fit.
        alone_s: A prompt's time from `Prefills.begin` to its first token, as a fixed cost, a cost a token and a pair.
        rival: The fit with the other shape of cost, if the run does not rule that out.
    """

    batches: Batches
    cost: StepCost
    free_tokens: float
    design: Array
    regression: Regression
    scatter: float
    loss: float
    alone_s: Array
    rival: "StepFit | None" = None

    @property
    def terms(self) -> Array:
        """What each of `cost` is multiplied by."""
        return _terms(self.design)

    @cached_property
    def predicted_s(self) -> Array:
        predicted: Array = np.maximum(self.terms @ self.cost, 1e-12)
        return predicted

    @cached_property
    def ratio(self) -> Array:
        """Each request's TPOT over the fit's; 1 for a reply that is too short to say."""
        return np.where(self.batches.timed, self.batches.tpot_s / self.predicted_s, 1)

    @property
    def noise(self) -> Array:
        """That ratio, as far as it is no more than the fit's own scatter."""
        noise: Array = np.minimum(self.ratio, 1 + min(OUTLIER_Z * self.scatter, _MOST_RESIDUAL))
        return noise

    def step_s(self, times: Array) -> Array:
        """Of a step with no prompt in it, at these times."""
        running, context = self.batches.at(times)
        beyond = np.maximum(running - self.free_tokens, 0) * bool(self.free_tokens)
        return np.asarray(np.column_stack([np.ones(len(times)), running, context, beyond]) @ self.cost[:4])

    def per_step_s(self) -> dict[str, Array]:
        """Each request's mean step by part, as the fit has it."""
        cost, rows = self.cost, self.batches.rows
        prefill = self.design[:, 3:6] @ cost[3:]
        alone = cost.step_s + cost.per_sequence_s + cost.per_context_token_s * (rows.size + rows.output / 2)
        alone = np.minimum(alone, self.predicted_s - prefill)
        return {"alone": alone, "batch": self.predicted_s - prefill - alone, "prefill": prefill}

    def seconds(self) -> dict[str, Array]:
        """Each request's decode time by part. They add up to it."""
        decode_s = self.batches.done - self.batches.first
        steps = np.minimum(self.batches.steps * np.maximum(self.noise, 1), decode_s / self.predicted_s)
        unexplained_s = np.maximum(decode_s - steps * self.predicted_s, 0)
        unexplained_s[unexplained_s < 1e-9] = 0
        return {part: each * steps for part, each in self.per_step_s().items()} | {"unexplained": unexplained_s}

    def share_errors(self) -> dict[str, float]:
        """Half the 95% interval of each part's share, from refits."""
        rng = np.random.default_rng(0)
        fits = [self, *(self.redrawn(rng) for _ in range(_REFITS))]
        means = pd.DataFrame([{part: each.mean() for part, each in fit.per_step_s().items()} for fit in fits])
        shares = means.div(means.sum(axis=1), axis=0)
        errors = ((shares[1:] - shares.iloc[0]) ** 2).mean() ** 0.5 * t_critical(_REFITS)
        return {str(part): error for part, error in errors.items()}

    def redrawn(self, rng: np.random.Generator) -> "StepFit":
        """With the costs that another run might have given."""
        fit = self.rival if self.rival and rng.random() < 1 / 3 else self
        return replace(fit, cost=StepCost(*fit.regression.redrawn(rng).tolist()))


def fit_steps(batches: Batches, scored: Array, chunk_tokens: float, *, with_prefill: bool = True) -> StepFit | None:
    """None unless enough of the `scored` rows of the table have an end and an output length."""
    rows = np.flatnonzero(batches.timed & scored[batches.rows.position])
    if len(rows) < MIN_REQUESTS:
        return None
    rows = rows[batches.rows.first[rows].argsort(kind="stable")][:: -(-len(rows) // _MOST_ROWS)]
    alone_s = _alone_s(batches) if with_prefill else np.zeros(3)
    linear = _fit(batches, rows, alone_s, 0, chunk_tokens, with_prefill)
    if not (per_token_s := max(linear.cost.per_prefill_token_s, alone_s[1])):
        return linear
    roofline = _fit(
        batches,
        rows,
        alone_s,
        min(_ROOFLINE * linear.cost.step_s / per_token_s, _MOST_FREE_TOKENS),
        chunk_tokens,
        with_prefill,
    )
    lead = linear.loss - roofline.loss
    best, other = (roofline, linear) if lead > -_ROOFLINE_LOG_ODDS else (linear, roofline)
    return replace(best, rival=other if abs(lead) < _ROOFLINE_LOG_ODDS else None)


def _terms(design: Array) -> Array:
    return np.column_stack([design[:, :3], design[:, 3] + design[:, 6], design[:, 4:6]])


def _alone_s(batches: Batches) -> Array:
    """From the steps whose first prompt found no other ahead of it, if there are enough."""
    prefills = batches.prefills
    if len(prefills.end) < 3:
        return np.zeros(3)
    rows = np.flatnonzero(prefills.begin > np.r_[-np.inf, prefills.end[:-1]])
    rows = (
        rows[:: -(-len(rows) // _MOST_ROWS)]
        if len(rows) >= MIN_REQUESTS / 2
        else np.arange(len(prefills.end))[:_MOST_ROWS]
    )
    design, time_s = (
        np.column_stack([np.ones(len(rows)), prefills.terms[rows, :2]]),
        (prefills.end - prefills.begin)[rows],
    )
    terms, typical_s = np.maximum(design.mean(axis=0), 1), float(np.median(time_s))
    prior = np.array([fixed_s := min(1.5 * batches.step_s, typical_s), (typical_s - fixed_s) / terms[1], 0])
    return _robust(
        design,
        time_s,
        np.ones(len(rows)),
        prior,
        np.array([batches.step_s + 0.1 * typical_s, 3 * typical_s, 0.3 * typical_s]) / terms,
    )[0].solve()


def _fit(
    batches: Batches, rows: Array, alone_s: Array, free_tokens: float, chunk_tokens: float, with_prefill: bool
) -> StepFit:
    cost, gap_s = None, batches.rows.typical_gap_s
    for _ in range(2):  # the second time, with means over steps
        design = batches.design(free_tokens, chunk_tokens, cost)
        design[:, 3:] *= with_prefill
        # Where few steps hold a prompt, a request's median gap is a step without one.
        steps_with_prompts = design[rows, 5] + design[rows, 3] / chunk_tokens
        plain = rows[(gap_s[rows] > 0) & (steps_with_prompts < 0.2)]
        terms = _terms(np.vstack([design[rows], design[plain] * [1, 1, 1, 0, 0, 0, 1]]))
        values, order = np.r_[batches.tpot_s[rows], gap_s[plain]], batches.rows.first[np.r_[rows, plain]].argsort()
        weight = np.minimum(batches.steps[np.r_[rows, plain]] / _FULL_WEIGHT_STEPS, 1)
        regression, scatter = _robust(terms[order], values[order], weight[order], *_prior(batches, terms, alone_s))
        cost = regression.solve()
    loss = _INDEPENDENT * math.log(scatter)
    return StepFit(
        batches, StepCost(*np.asarray(cost).tolist()), free_tokens, design, regression, scatter, loss, alone_s
    )


def _prior(batches: Batches, terms: Array, alone_s: Array) -> tuple[Array, Array]:
    """A decoded token needs about the compute of a prefilled one, which the times to first token show."""
    step_s, (_, running, context, *_) = batches.step_s, np.maximum(terms.mean(axis=0), 1)
    tokens, pairs = np.maximum(
        batches.prefills.terms[:, :2].sum(axis=0) / max(batches.prefills.terms[:, 2].sum(), 1), 1
    )
    per_sequence_s = min(alone_s[1], step_s / 2 / running)
    prior = np.array([step_s, per_sequence_s, 0, alone_s[1], 0, 0])
    sd = [
        10 * step_s,
        per_sequence_s + (0.01 if alone_s[1] else 0.3) * step_s / running,
        0.3 * step_s / context,
        alone_s[1] + 0.1 * step_s / tokens,
        0.3 * alone_s[2] + 0.02 * step_s / pairs,
        0.3 * step_s,
    ]
    return prior, np.array(sd)


def _robust(design: Array, values: Array, weight: Array, prior: Array, prior_sd: Array) -> tuple[Regression, float]:
    """Reweighted least squares for relative errors that follow Student's t, and their scale."""
    predicted, robust = np.full(len(values), np.median(values)), weight
    # From a start wider than the values' own spread, the prior can cause a scatter that keeps it in force.
    scatter = min(robust_sd(values / predicted - 1), 0.3)
    for _ in range(12):
        precision = robust * _INDEPENDENT / weight.sum() / (predicted * max(scatter, _LEAST_SCATTER)) ** 2
        regression = Regression(design, values, precision, prior, prior_sd)
        predicted = np.maximum(design @ regression.solve(), np.median(values) / 100)
        errors = (values / predicted - 1) * np.sqrt(weight)
        scatter = robust_sd(errors) + 1e-4
        robust = weight * 5 / (4 + (errors / max(scatter, _LEAST_SCATTER)) ** 2)
    return regression, scatter
