"""What a decode step costs, from each request's TPOT and what ran beside it.

A request's TPOT is the mean of its steps. So it is regressed, robustly, on the means over its decoding of the sequences
running, their context, and the others' prompt tokens in a step. Gaps between tokens add equations.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..core.stats import Array, robust_sd, t_critical, t_weights
from ..engine.system import PREFILL, StepCost
from .batches import DECODE_COSTS, Batches, decode_terms
from .costs import Regression
from .patterns import Pattern
from .thresholds import MIN_REQUESTS, OUTLIER_Z

INDEPENDENT = 20  # requests that decode together share their errors, so a run is worth about this many
_FULL_WEIGHT_STEPS = 50
_MOST_ROWS = 4000
_ROWS_AT_ONCE = 50_000
_REFITS = 12
_LEAST_SCATTER = 0.005
_ROOFLINE = 0.35  # a step is bound by memory bandwidth until its tokens' compute is this share of its fixed time
_MOST_FREE_TOKENS = 256  # about the ratio of a GPU's FLOPs to its bytes a second
_CLEAR_LOG_ODDS = 3.0  # by which one shape of cost must beat the usual one
_MOST_RESIDUAL = 0.1  # of a request's TPOT, that is still taken for noise in its parts
_COSTS = len(StepCost._fields)
_BATCH_COSTS = DECODE_COSTS[1:-1]


class Problem(NamedTuple):
    """What is fitted.

    Attributes:
        rows: The requests of `batches` whose TPOT is regressed.
        with_prefill: Whether prompts are prefilled in the steps, and not beside them.
        patterns: The faults whose sizes are fitted together with the costs.
    """

    batches: Batches
    rows: Array
    token_budget: float
    with_prefill: bool
    patterns: tuple[Pattern, ...] = ()

    def weight(self, rows: Array) -> Array:
        """Return the weights of these requests of `batches`, which are less for a short reply."""
        return np.asarray(np.minimum(self.batches.steps[rows] / _FULL_WEIGHT_STEPS, 1))


@dataclass(frozen=True, eq=False)
class Design:
    """What `Batches.design` returns for one shape of cost. Only the chosen fit needs it for every request."""

    problem: Problem
    free_tokens: float
    cost: Array | None

    @cached_property
    def fitted(self) -> Array:
        """The rows of the problem's requests."""
        return self._of(self.problem.rows)

    def whole(self) -> Iterator[Array]:
        """Yield a row for each request of the batches, in pieces that bound the memory."""
        count = len(self.problem.batches.rows)
        for rows in np.array_split(np.arange(count), math.ceil(count / _ROWS_AT_ONCE)):
            yield self._of(rows)

    def _of(self, rows: Array) -> Array:
        token_budget = self.problem.token_budget if self.problem.with_prefill else None
        return self.problem.batches.design(rows, self.free_tokens, token_budget, self.cost)


class MeanSteps(NamedTuple):
    """The time of some requests' mean steps, and the part of it that went to prompts."""

    total_s: Array
    prefill_s: Array


@dataclass(frozen=True)
class StepFit:
    """The costs of a step. Arrays have an element for each of `batches.rows`.

    Attributes:
        sizes: The coefficient of each of the problem's patterns.
        scatter: The relative spread of TPOTs about the fit.
        alone_s: A prompt's time from `Prefills.begin` to its first token, as a fixed cost, a cost a token and a pair.
        rivals: The fits with other shapes of cost that the run does not rule out.
    """

    problem: Problem
    cost: StepCost
    sizes: Array
    design: Design
    regression: Regression
    scatter: float
    alone_s: Array
    rivals: tuple["StepFit", ...] = ()

    @property
    def batches(self) -> Batches:
        return self.problem.batches

    @property
    def faults(self) -> list[tuple[Pattern, float]]:
        """Each pattern with its size."""
        return list(zip(self.problem.patterns, self.sizes.tolist(), strict=True))

    @property
    def free_tokens(self) -> float:
        """The tokens that a step computes in the time of its memory traffic."""
        return self.design.free_tokens

    @property
    def terms(self) -> Array:
        """What each of `cost` is multiplied by, for the problem's requests."""
        return _terms(self.design.fitted)

    @cached_property
    def mean_steps(self) -> MeanSteps:
        """Each request's mean step by the costs alone."""
        pieces = map(self._mean_steps, self.design.whole())
        return MeanSteps(*map(np.concatenate, zip(*pieces, strict=True)))

    def _mean_steps(self, design: Array) -> MeanSteps:
        healthy_s = np.maximum(design @ [*self.cost, self.cost.per_prefill_token_s], 1e-12)
        return MeanSteps(healthy_s, design[:, PREFILL] @ self.cost[PREFILL])

    @property
    def mean_running(self) -> Array:
        """The sequences in each request's mean step."""
        return np.concatenate([design[:, 1].copy() for design in self.design.whole()])

    @property
    def healthy_s(self) -> Array:
        """Each request's TPOT by the costs alone."""
        return self.mean_steps.total_s

    @cached_property
    def fault_s(self) -> list[Array]:
        """What each pattern adds to each request's TPOT."""
        return [size * pattern.column(self.healthy_s) for pattern, size in self.faults]

    @cached_property
    def predicted_s(self) -> Array:
        return sum(self.fault_s, self.healthy_s)

    @property
    def ratio(self) -> Array:
        """Each request's TPOT over the fit's, or 1 for a reply that is too short to say."""
        return np.where(self.batches.timed, self.batches.tpot_s / self.predicted_s, 1)

    @property
    def noise(self) -> Array:
        """That ratio, as far as it is no more than the fit's own scatter."""
        return np.asarray(np.minimum(self.ratio, 1 + min(OUTLIER_Z * self.scatter, _MOST_RESIDUAL)))

    def step_s(self, times: Array) -> Array:
        """Return the time of a healthy step with no prompt in it, at these times."""
        return np.asarray(decode_terms(*self.batches.at(times), self.free_tokens) @ np.take(self.cost, DECODE_COSTS))

    def per_step_s(self, *, fitted: bool = False) -> dict[str, Array]:
        """Return the mean step by part, for every request or only for those that were `fitted`."""
        rows = self.problem.rows if fitted else slice(None)
        healthy_s, prefill_s = self._mean_steps(self.design.fitted) if fitted else self.mean_steps
        context = self.batches.rows.size[rows] + self.batches.rows.output[rows] / 2
        cost = self.cost
        own_s = cost.step_s + cost.per_sequence_s + cost.per_root_sequence_s + cost.per_context_token_s * context
        alone_s = np.minimum(own_s, healthy_s - prefill_s)
        faults_s = (size * pattern.column(healthy_s, rows) for pattern, size in self.faults)
        return {
            "alone": alone_s,
            "batch": healthy_s - prefill_s - alone_s,
            "prefill": prefill_s,
            "anomaly": sum(faults_s, np.zeros(len(context))),
        }

    def seconds(self) -> Iterator[tuple[str, Array]]:
        """Yield each part with its share of each request's decode time, in seconds."""
        decode_s = self.batches.done - self.batches.first
        steps = np.minimum(self.batches.steps * np.maximum(self.noise, 1), decode_s / self.predicted_s)
        unexplained_s = decode_s - steps * self.predicted_s
        unexplained_s[unexplained_s < 1e-9] = 0
        yield "unexplained", unexplained_s
        for part, step_s in self.per_step_s().items():
            yield part, step_s * steps

    def share_errors(self) -> dict[str, float]:
        """Return half the 95% interval of each part's share, from refits."""
        rng = np.random.default_rng(0)
        fits = [self, *(self.redrawn(rng) for _ in range(_REFITS))]
        means = pd.DataFrame([pd.DataFrame(fit.per_step_s(fitted=True)).mean() for fit in fits])
        shares = means.div(means.sum(axis=1), axis=0)
        errors = ((shares[1:] - shares.iloc[0]) ** 2).mean() ** 0.5 * t_critical(_REFITS)
        return {str(part): error for part, error in errors.items()}

    def redrawn(self, rng: np.random.Generator) -> "StepFit":
        """Return the fit with the costs that another run might have given."""
        shapes = [self, self, *self.rivals]
        fit = shapes[rng.integers(len(shapes))]
        values = fit.regression.redrawn(rng)
        values[PREFILL] *= fit.problem.with_prefill  # without equations, they would be what the redrawn prior says
        return replace(fit, cost=StepCost(*values[:_COSTS].tolist()), sizes=values[_COSTS:])

    def tilted(self, factor: float) -> "StepFit":
        """Return the fit in which the batch adds this many times as much to a step, and the mean step is the same."""
        cost = np.array(self.cost)
        batch_s = self.terms[:, _BATCH_COSTS].mean(axis=0) @ cost[_BATCH_COSTS]
        factor = min(factor, 1 + cost[0] / (batch_s or math.inf))
        cost[_BATCH_COSTS] *= factor
        cost[0] -= (factor - 1) * batch_s
        return replace(self, cost=StepCost(*cost.tolist()))

    def with_patterns(self, patterns: tuple[Pattern, ...]) -> "StepFit":
        """Return a quick refit with these patterns, in the same shape of cost."""
        return _regress(self.problem._replace(patterns=patterns), self.design, self.alone_s, concave=True)


def fit_steps(batches: Batches, scored: Array, token_budget: float, *, with_prefill: bool = True) -> StepFit | None:
    """Return the costs, or None unless enough of the `scored` rows of the table have an end and an output length."""
    rows = np.flatnonzero(batches.timed & scored[batches.rows.position])
    if len(rows) < MIN_REQUESTS:
        return None
    return solve(
        Problem(batches, _thinned(rows[batches.rows.first[rows].argsort(kind="stable")]), token_budget, with_prefill)
    )


def solve(problem: Problem) -> StepFit:
    """Return the fit in the usual shape of cost, a roofline, unless a linear or a concave one is clearly better."""
    alone_s = _alone_s(problem) if problem.with_prefill else np.zeros(3)
    linear = _fit(problem, alone_s, 0)
    fits = [linear]
    per_token_s = max(linear.cost.per_prefill_token_s, alone_s[1])
    if per_token_s:
        free_tokens = min(_ROOFLINE * linear.cost.step_s / per_token_s, _MOST_FREE_TOKENS)
        fits.insert(0, _fit(problem, alone_s, free_tokens))
    fits.append(_regress(problem, fits[0].design, alone_s, concave=True))
    losses = INDEPENDENT * np.log([fit.scatter for fit in fits])
    best = 0 if losses[0] < losses.min() + _CLEAR_LOG_ODDS else int(losses.argmin())
    close = np.flatnonzero(losses < losses[best] + _CLEAR_LOG_ODDS)
    return replace(fits[best], rivals=tuple(fits[each] for each in close if each != best))


def _thinned(rows: Array) -> Array:
    return rows[:: math.ceil(len(rows) / _MOST_ROWS)].copy()


def _terms(design: Array) -> Array:
    """Return the terms of `StepCost`. A sequence beyond the free tokens costs what a prompt token does."""
    terms = design[:, :_COSTS].copy()
    terms[:, PREFILL.start] += design[:, _COSTS]
    return terms


def _alone_s(problem: Problem) -> Array:
    """Return what a prompt takes beyond its steps' own time, by the prompts that found no other ahead of them."""
    batches = problem.batches
    prefills = batches.prefills
    if len(prefills.end) < 3:
        return np.zeros(3)
    rows = np.flatnonzero(prefills.alone)
    rows = _thinned(rows) if len(rows) >= MIN_REQUESTS / 2 else np.arange(len(prefills.end))[:_MOST_ROWS]
    design = np.column_stack([np.ones(len(rows)), prefills.terms[rows, :2]])
    time_s = (prefills.end - prefills.begin)[rows]
    terms = np.maximum(design.mean(axis=0), 1)
    typical_s = float(np.median(time_s))
    fixed_s = min(1.5 * batches.step_s, typical_s)
    prior = np.array([fixed_s, (typical_s - fixed_s) / terms[1], 0])
    prior_sd = np.array([batches.step_s + 0.1 * typical_s, 3 * typical_s, 0.3 * typical_s]) / terms
    return _robust(Regression(design, time_s, np.ones(len(rows)), prior, prior_sd))[0].solve()


def _fit(problem: Problem, alone_s: Array, free_tokens: float) -> StepFit:
    """Return the fit to means over steps. A first one, to means over time, says how long the steps are."""
    rough = _regress(problem, Design(problem, free_tokens, None), alone_s, concave=False)
    return _regress(problem, Design(problem, free_tokens, np.array(rough.cost)), alone_s, concave=False)


def _regress(problem: Problem, design: Design, alone_s: Array, *, concave: bool) -> StepFit:
    """Return the fit to this design. Only a `concave` one has a cost for the square root of the batch size."""
    batches = problem.batches
    rows = problem.rows
    # Where few steps hold a prompt, a request's median gap is a step without one.
    gap_s = batches.rows.typical_gap_s
    is_plain = (gap_s[rows] > 0) & (design.fitted[:, PREFILL.stop - 1] < 0.2) & (not problem.patterns)
    plain = rows[is_plain]
    without_prompts = design.fitted[is_plain]
    without_prompts[:, PREFILL] = 0
    requests = np.r_[rows, plain]
    order = batches.rows.first[requests].argsort()
    terms = _terms(np.vstack([design.fitted, without_prompts]))[order]
    terms[:, -1] *= concave
    values = np.r_[batches.tpot_s[rows], gap_s[plain]][order]
    requests = requests[order]
    prior, prior_sd = _prior(batches, terms, alone_s)
    prior = np.r_[prior, np.zeros(len(problem.patterns))]
    prior_sd = np.r_[prior_sd, [pattern.prior_sd(batches.step_s) for pattern in problem.patterns]]

    healthy_s = np.full(len(requests), batches.step_s)
    for _ in range(4 if any(pattern.scales for pattern in problem.patterns) else 1):
        columns = np.column_stack([terms, *(pattern.column(healthy_s, requests) for pattern in problem.patterns)])
        regression, scatter = _robust(Regression(columns, values, problem.weight(requests), prior, prior_sd))
        cost, sizes = np.split(regression.solve(), [_COSTS])
        healthy_s = terms @ cost
    return StepFit(problem, StepCost(*cost.tolist()), sizes, design, regression, scatter, alone_s)


def _prior(batches: Batches, terms: Array, alone_s: Array) -> tuple[StepCost, StepCost]:
    """Return each cost's mean and spread.

    A decoded token needs about the compute of a prefilled one. A step with a prompt may take twice as long however
    short that is, since it has no full CUDA graph and loads every expert, while finishing a prompt adds little.
    """
    step_s = batches.step_s
    running, context = np.maximum(terms[:, 1:3].mean(axis=0), 1)
    tokens, pairs, prompts = batches.prefills.terms.sum(axis=0)
    _, token_s, pair_s = alone_s
    per_sequence_s = min(token_s, step_s / 2 / running)
    spread = StepCost(
        step_s=10 * step_s,
        per_sequence_s=per_sequence_s + (0.01 if token_s else 0.3) * step_s / running,
        per_context_token_s=0.3 * step_s / context,
        per_prefill_token_s=token_s + 0.1 * step_s / max(tokens / max(prompts, 1), 1),
        per_prefill_pair_s=0.3 * pair_s + 0.02 * step_s / max(pairs / max(prompts, 1), 1),
        per_prompt_s=0.2 * step_s,
        per_prefill_step_s=step_s,
        per_root_sequence_s=0.5 * step_s / math.sqrt(running) if terms[:, -1].any() else 1e-12,
    )
    return StepCost(step_s, per_sequence_s, per_prefill_token_s=token_s), spread


def _robust(regression: Regression) -> tuple[Regression, float]:
    """Return the regression reweighted for relative errors that follow Student's t, and the scale of those."""
    design, values, weight, *_ = regression
    predicted = np.full(len(values), np.median(values))
    robust = weight
    # From a start wider than the values' own spread, the prior can cause a scatter that keeps it in force.
    scatter = min(robust_sd(values / predicted - 1), 0.3)
    for _ in range(12):
        precision = robust * INDEPENDENT / weight.sum() / (predicted * max(scatter, _LEAST_SCATTER)) ** 2
        regression = regression._replace(weight=precision)
        predicted = np.maximum(design @ regression.solve(), np.median(values) / 100)
        errors = (values / predicted - 1) * np.sqrt(weight)
        scatter = robust_sd(errors) + 1e-4
        robust = weight * t_weights(errors, max(scatter, _LEAST_SCATTER))
    return regression, scatter
