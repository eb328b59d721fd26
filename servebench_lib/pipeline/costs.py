"""Costs that are linear in what a request or a step holds, by non-negative least squares with a weak prior.

Terms that move together in a run cannot be told apart: setup and cost per token if all transfers have one size, or
sequences and context if all prompts have. The prior alone then decides how they share the time, and refits that each
draw another prior (randomised maximum a posteriori) carry that doubt into every interval.
"""

from typing import NamedTuple, Self

import numpy as np

from ..core.stats import Array

_BLOCKS = 12  # of consecutive requests, which a refit weights at random


class Regression(NamedTuple):
    """`weight` is one over each value's variance. The prior of each cost is normal."""

    design: Array
    values: Array
    weight: Array
    prior: Array
    prior_sd: Array

    @classmethod
    def vague(cls, design: Array, values: Array, weight: Array, cost: Array | None = None) -> Self:
        """Any term may be anything from nothing to all of the time. With no `cost`, the first leans to nothing."""
        terms = np.maximum(weight @ design, 1e-50)
        sd = max(abs(weight @ values), 1e-50) / terms
        if cost is None:
            return cls(design, values, weight, np.zeros(len(sd)), np.r_[sd[0], np.full(len(sd) - 1, np.inf)])
        return cls(design, values, weight, cost, sd / 2)

    def solve(self) -> Array:
        from scipy.optimize import nnls

        root = np.sqrt(self.weight)
        design = np.vstack([self.design * root[:, None], np.diag(1 / self.prior_sd)])
        lengths = np.sqrt(np.einsum("ij,ij->j", design, design))
        lengths[lengths == 0] = 1
        cost: Array = nnls(design / lengths, np.r_[self.values * root, self.prior / self.prior_sd])[0] / lengths
        return cost

    def redrawn(self, rng: np.random.Generator) -> Array:
        """The costs as another run might have given them: a Bayesian bootstrap over blocks, with a prior drawn anew."""
        factor = rng.exponential(size=_BLOCKS)[np.arange(len(self.weight)) * _BLOCKS // len(self.weight)]
        return self._replace(weight=self.weight * factor, prior=rng.normal(self.prior, self.prior_sd)).solve()
