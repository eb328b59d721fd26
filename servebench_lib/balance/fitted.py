"""The router simulation's costs, from a run that was fitted."""

import numpy as np

from ..core.errors import InputError
from ..pipeline.budget import Budget
from .lockstep import StepTime


def fitted_step_time(budget: Budget) -> StepTime:
    """The costs of a step and of prefill in one of the run's engines, for `step_time`."""
    if not (steps := budget.pipeline.steps) or not steps.cost.step_s > 0:
        raise InputError(
            f"{budget.label}: no step costs can be fitted; that takes first tokens, ends and output lengths"
        )
    cost, (tokens, *others) = steps.cost, steps.terms[steps.batches.timed, 3:].mean(axis=0)
    per_prompt_token_s = cost.per_prefill_token_s + (others @ np.array(cost[4:]) / tokens if tokens else 0)
    return StepTime(cost.step_s, cost.per_context_token_s, cost.per_sequence_s, float(per_prompt_token_s))
