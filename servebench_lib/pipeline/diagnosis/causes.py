"""Naming the cause that takes the most KV time. `docs/kv-transfer.md` gives the rules."""

from dataclasses import replace

import numpy as np
import pandas as pd

from ...core.source import Source
from ...core.stats import Estimate, alike
from ..fit import Fit
from ..leads import columns_followed, fields_to_log
from ..parts import Parts, split_run
from ..stages.link import Link
from ..stages.link_costs import no_steps_from
from ..stages.memory import Memory
from . import evidence
from .result import Diagnosis, copy_fit
from .transfers import skip_reasons

_LEAST_SHARE = 0.02  # of KV time, for a wait to be the cause
_SMALL_SAMPLE = 100
_LOOSE_FOR_FEW = 0.22
_CLEAR_LEAD = 2.0  # in log-likelihood, over the best model without the cause
_CLEAR_LEAD_OF_BLOCKS = 4.0  # among so many block sizes, one fits a small sample by chance


def find_cause(requests: pd.DataFrame) -> Diagnosis:
    """The diagnosis, still without its `findings`."""
    parts = split_run(requests, skip_reasons(requests).isna().to_numpy(), "kv")
    result = Diagnosis("too_few", int(parts.covered.sum()), doubt="few", label=Source.of(requests).label)
    result = replace(result, unit=parts.run.unit, to_log=fields_to_log(requests, parts))
    if fit := copy_fit(parts):
        result = _judged(replace(result, follows=columns_followed(requests, parts)), parts, fit)
    return result


def cause_of(requests: pd.DataFrame) -> str | None:
    """None for a run with no KV time."""
    return find_cause(requests).cause if requests["kv_s"].notna().any() else None


def _judged(result: Diagnosis, parts: Parts, fit: Fit) -> Diagnosis:
    best, span, seconds = fit.search.best, fit.span, evidence.seconds_by_cause(parts)
    link = evidence.link_of(best)
    setup_s, slope = evidence.costs(best, result.unit.per)
    typical_s = setup_s.value + link.cost[1] * np.median(link.moved(best.span.rows)[best.span.scored])
    result = replace(
        result,
        setup_s=setup_s,
        slope=slope,
        scores=evidence.scores(parts),
        shares=evidence.shares(parts, seconds),
        scatter=best.scatter,
        fixed_share=np.nan if best.loose else setup_s.value / max(typical_s, 1e-12),
        crowding=evidence.crowding(fit.search.plain),
        overlapping=float(np.mean(span.start[1:] < np.maximum.accumulate(span.end)[:-1])),
        pipeline=parts,
    )
    cause = _largest(result, link)
    strays = int((seconds["unexplained"] > parts.total_s / 3)[parts.covered].sum())
    doubt, rivals = _doubt(result, cause, fit, strays)
    if doubt:
        cause = "too_few" if doubt in ("one size", "hint", "loose for few", "rival") else "unexplained"
    result = replace(result, cause=cause, doubt=doubt, rivals=rivals)
    if doubt or best.loose:
        result = replace(result, setup_s=Estimate(), slope=Estimate())
    if doubt:
        return result
    stages = [stage for each in parts.fits for stage in each.model.stages]
    slow = next((stage.slow for stage in stages if isinstance(stage, Link) and stage.slow), None)
    return replace(
        result,
        worker=slow.name(parts.run) if slow else None,
        block=round(link.block) if link.block else None,
        capacity=next((round(stage.capacity) for stage in stages if isinstance(stage, Memory)), None),
        travels=evidence.travels(fit.search),
        no_steps_from=None if link.block or best.loose else no_steps_from(best, link.moved(best.span.rows)),
    )


def _largest(result: Diagnosis, link: Link) -> str:
    """Any other trouble comes before size, but the step only if it outweighs the copy: every run has both."""
    share = {cause: estimate.value for cause, estimate in result.shares.items()}
    least = {"slow_worker": 0.0, "decode_step": share["size"], "size": np.inf, "unexplained": np.inf}
    troubles = [cause for cause in share if share[cause] > least.get(cause, _LEAST_SHARE)]
    return troubles[0] if troubles else "blocks" if link.block else "size"


def _doubt(result: Diagnosis, cause: str, fit: Fit, strays: int) -> tuple[str | None, tuple[str, ...]]:
    """Why `cause` cannot be named after all, and the causes in question. `strays` are largely unexplained."""
    best, n, rest = fit.search.best, result.n, result.shares["unexplained"].value
    is_cost = cause in ("size", "blocks")
    if is_cost or rest > result.shares[cause].value:
        if best.loose:
            return "loose", ()
        many = strays >= 0.1 * n or (strays >= max(5, 0.01 * n) and rest > 1 / 3)
        if many and (fit.span.known_as is None or rest > 0.5):
            return "strays", ()
    if is_cost:
        one_size = alike(best.span.rows.size[best.span.scored])
        if one_size or not result.slope.low > 0:
            return "one size" if one_size and result.scatter < 0.1 and result.follows.empty else "not size", ()
        if result.crowding.low > 0.2 and result.scatter > 0.1:
            return "crowding", ()
        if n < _SMALL_SAMPLE and (strays >= 2 or (strays and rest > 0.05)):
            return "hint", ()
    if n < _SMALL_SAMPLE and result.scatter > _LOOSE_FOR_FEW and cause not in ("worker_stall", "decode_step"):
        return "loose for few", (cause,)
    if cause in evidence.causes_in(best.model) and cause != "worker_stall":
        other, lead = evidence.rival(fit.search, cause)
        clear = _CLEAR_LEAD_OF_BLOCKS if cause == "blocks" and n < _SMALL_SAMPLE else _CLEAR_LEAD
        if lead < clear and (n < _SMALL_SAMPLE or other != "size"):
            return "rival", (cause, other)
    return None, ()
