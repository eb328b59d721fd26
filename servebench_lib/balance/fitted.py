"""The router simulation's step costs, from a fitted run."""

from ..core.errors import InputError
from ..pipeline.budget import Budget
from .step_time import StepTime


def fitted_step_time(budget: Budget) -> StepTime:
    """Return the costs of a step and of prefill in one of the run's engines, for use as `step_time`."""
    steps = budget.pipeline.steps
    if not steps or not steps.cost.step_s > 0:
        raise InputError(f"{budget.label}: fitting step costs needs first-token times, end times and output lengths")
    cost = steps.cost
    # The fit has further prefill terms. They are spread over the mean step's prefill tokens.
    prefill = steps.terms[steps.batches.timed, 3:].mean(axis=0)
    per_prefill_token_s = prefill @ cost[3:] / prefill[0] if prefill[0] else cost.per_prefill_token_s
    return StepTime(cost.step_s, cost.per_context_token_s, cost.per_sequence_s, float(per_prefill_token_s))
