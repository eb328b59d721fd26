"""The residual check of TPOT: at most two patterns, chosen by a penalised likelihood.

Every candidate is first screened by least squares on the logarithm of TPOT. The best few are then fitted together with
the costs of a step, since a fit without the fault has charged it to other costs.
"""

import math

import numpy as np
import pandas as pd

from ..core.stats import Array
from ..engine.system import PREFILL
from .candidates import candidates
from .patterns import Pattern
from .steps import INDEPENDENT, StepFit, solve

_MOST_PATTERNS = 2
_FINALISTS = 2  # of each class
_SCREEN = 0.75  # of the variance, which a finalist leaves at most
_PENALTY = 7.0  # in log-likelihood, about twice the logarithm of the number of distinct candidates
_PREFERENCE = 1.0  # by which a later candidate must beat an earlier one
_LEAST_ERROR = 0.02  # residuals this small hold no fault


def with_found_patterns(fit: StepFit, requests: pd.DataFrame) -> StepFit:
    """Return the fit with the patterns that its residuals show, or the same fit if there are none."""
    found = fit
    for _ in range(_MOST_PATTERNS):
        if _error(found) <= _LEAST_ERROR:
            break
        best = found
        bar = _loss(found) - _PENALTY
        for pattern in _finalists(found, requests):
            tried = found.with_patterns((*found.problem.patterns, pattern))
            loss = _loss(tried)
            if loss < bar and all(each.matters(size, tried.cost) for each, size in tried.faults):
                best = tried
                bar = loss - _PREFERENCE
        if best is found:
            break
        found = best
    return fit if found is fit else solve(found.problem)


def _error(fit: StepFit) -> float:
    """Return the root mean square of the log residuals. Unlike a robust scale, it sees a slow minority."""
    rows = fit.problem.rows
    predicted_s = sum(fit.per_step_s(fitted=True).values())
    errors = np.log(fit.batches.tpot_s[rows] / predicted_s).clip(-1, 1)
    return math.sqrt(np.average(errors**2, weights=fit.problem.weight(rows)))


def _loss(fit: StepFit) -> float:
    return INDEPENDENT * math.log(max(_error(fit), _LEAST_ERROR / 10))


def _finalists(fit: StepFit, requests: pd.DataFrame) -> list[Pattern]:
    """Return the patterns of each class that explain most of what the costs and the known patterns leave.

    Amounts during a request's decoding are taken per second here. Per step, they would hold TPOT itself.
    """
    rows = fit.problem.rows
    root = np.sqrt(fit.problem.weight(rows))
    tpot_s = fit.batches.tpot_s[rows]

    def column(pattern: Pattern) -> Array:
        return np.asarray(pattern.exposure_of(rows) / (tpot_s if pattern.per_window else 1))

    terms = fit.terms
    terms[:, PREFILL] /= tpot_s[:, None]
    known = np.column_stack([terms, *map(column, fit.problem.patterns)]) * root[:, None]
    known /= np.maximum(np.abs(known).max(axis=0), 1e-300)
    inverse = np.linalg.pinv(known, rcond=1e-6)

    def left_over(values: Array) -> Array:
        return np.asarray(values * root - known @ (inverse @ (values * root)))

    residual = left_over(np.log(tpot_s))
    finalists: dict[type, list[tuple[float, Pattern]]] = {}
    for pattern in candidates(fit, requests):
        new = left_over(column(pattern))
        correlation = new @ residual / (np.linalg.norm(new) * np.linalg.norm(residual) + 1e-9)
        if correlation > math.sqrt(1 - _SCREEN):
            rivals = [*finalists.get(type(pattern), ()), (correlation, pattern)]
            finalists[type(pattern)] = sorted(rivals, key=lambda each: -each[0])[:_FINALISTS]
    return [pattern for rivals in finalists.values() for _, pattern in rivals]
