"""Costs that are linear in what a request or a step holds, by non-negative least squares with a weak prior.

Terms that move together in a run cannot be told apart: setup and cost per token if all transfers have one size, or
sequences and context if all prompts have. The prior alone then decides how they share the time, and refits that each
draw another prior (randomised maximum a posteriori) carry that doubt into every interval.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from ..core.stats import Array, t_weights

_REWEIGHTS = 5
_BLOCKS = 12  # of consecutive requests, which a refit weights at random


class Regression(NamedTuple):
    """A weighted regression with a normal prior on each cost. `weight` is one over each value's variance."""

    design: Array
    values: Array
    weight: Array
    prior: Array
    prior_sd: Array

    @classmethod
    def vague(cls, design: Array, values: Array, weight: Array, cost: Array | None = None) -> Self:
        """Return a regression whose prior lets any term take anything from none to all of the time.

        The prior is centred on `cost`. Without one, only the first term has a prior, which is centred on zero.
        """
        cost_if_alone = max(abs(weight @ values), 1e-50) / np.maximum(weight @ design, 1e-50)
        if cost is not None:
            return cls(design, values, weight, cost, cost_if_alone / 2)
        prior_sd = np.full(len(cost_if_alone), np.inf)
        prior_sd[0] = cost_if_alone[0]
        return cls(design, values, weight, np.zeros(len(prior_sd)), prior_sd)

    def solve(self) -> Array:
        """Return the most probable non-negative costs."""
        from scipy.optimize import nnls

        root = np.sqrt(self.weight)
        design = np.vstack([self.design * root[:, None], np.diag(1 / self.prior_sd)])
        values = np.concatenate([self.values * root, self.prior / self.prior_sd])
        norms = np.sqrt(np.einsum("ij,ij->j", design, design))
        norms[norms == 0] = 1
        cost: Array = nnls(design / norms, values)[0] / norms
        return cost

    def solve_robustly(self, errors_of: Callable[[Array], Array]) -> Array:
        """Return the costs for errors that follow Student's t. `errors_of` gives those of any costs."""
        cost = self.solve()
        for _ in range(_REWEIGHTS):
            cost = self._replace(weight=self.weight * t_weights(errors_of(cost))).solve()
        return cost

    def redrawn(self, rng: np.random.Generator) -> Array:
        """Return the costs that another run might give, by a Bayesian bootstrap over blocks with a redrawn prior."""
        block = np.arange(len(self.weight)) * _BLOCKS // len(self.weight)
        weight = self.weight * rng.exponential(size=_BLOCKS)[block]
        return self._replace(weight=weight, prior=rng.normal(self.prior, self.prior_sd)).solve()
