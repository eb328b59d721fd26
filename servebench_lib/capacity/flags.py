"""Engine settings as a server takes them: the pairs of sequence cap and token budget that it accepts, and its flags."""

import math
from collections.abc import Mapping
from typing import Any

from ..pipeline.model import Model
from ..pipeline.settings import SCHEDULERS
from ..readers.limits import BUDGET, CAP
from .levers import Levers


def accepted(model: Model, levers: Levers) -> Levers:
    """Return the change with its token budget raised as far as the engine needs in order to start."""
    if not (levers.max_num_seqs or levers.max_num_batched_tokens):
        return levers
    today = simulated_settings(model)
    budget = levers.max_num_batched_tokens or today.get(BUDGET)
    if budget is None:
        return levers
    cap = levers.max_num_seqs or today.get(CAP) or model.most_decoding / model.ranks
    budget = model.ran_with.accepted_budget(budget, cap)
    return levers._replace(max_num_batched_tokens=None if budget == today.get(BUDGET) else budget)


def refusal(model: Model, levers: Levers) -> str:
    """Return why the engine would not start with this change. Only settings that the user or a log gave count."""
    ran_with = model.ran_with
    budget = levers.max_num_batched_tokens or ran_with.per_engine.get(BUDGET)
    if not (ran_with.scheduler and budget and (levers.max_num_seqs or levers.max_num_batched_tokens)):
        return ""
    stated_cap = 0 if ran_with.rules.default_cap else ran_with.per_engine.get(CAP, 0)
    needed = ran_with.accepted_budget(budget, levers.max_num_seqs or stated_cap)
    if needed <= math.ceil(budget):
        return ""
    return f"{SCHEDULERS[ran_with.scheduler]} would not start with that; it needs a token budget of {needed:,}"


def simulated_settings(model: Model) -> dict[str, int]:
    """Return one engine's cap and budget, as far as it has them. Those of a decode worker count only if known."""
    values = {name: model.per_engine(name) for name in (CAP, BUDGET) if model.colocated or name in model.known}
    return {name: int(value) for name, value in values.items() if value < math.inf}


def known_settings(model: Model) -> dict[str, int]:
    """Return one engine's cap and budget, without those that are only assumed."""
    return {name: value for name, value in simulated_settings(model).items() if name in model.known}


def flags_of(model: Model, settings: Mapping[str, Any], scheduler: str | None = None) -> str:
    """Return the flags that set the sequence limit and the token budget, by default in the run's own engine."""
    limits = {name: settings[name] for name in (CAP, BUDGET) if name in settings}
    return model.ran_with.flags(limits, scheduler or model.scheduler or "vllm")
