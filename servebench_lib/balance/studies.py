"""Everything that the inputs at hand can say about balance: measured ranks, simulated routers and experts."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from ..core.models import ModelLike
from ..core.results import Findings, Result
from ..core.table import has_sessions, succeeded
from ..core.words import percent
from ..readers.sglang_log import ServerSize
from .experts import expert_balance, expert_findings
from .findings import caveats, combined, record_notes
from .loads import RankLoads
from .measured import loads_from_log, loads_from_requests
from .recommendation import leading, recommend, router_means
from .routers import Router
from .simulator import simulate
from .step_time import DEFAULT_STEP_TIME, StepTime
from .sweep import paced, sweep_routers, usual_routers
from .workloads import LENGTHS, as_workload

_EXAMPLE_REQUESTS = 3000
_LEAST_REQUESTS_PER_SEED = 10
_MOST_TTFT_SHARE = 0.25  # of E2E latency, for a simulation without prefill to speak for the run


@dataclass(repr=False)
class Study(Result):
    """The parts of a study. One that the inputs cannot give is None, and a caveat says what it needs.

    Attributes:
        simulated: One example run: the baseline router, at the largest rank count and the highest load.
        routers: Each router's means over the cases that the recommendation is for.
    """

    measured: RankLoads | None = None
    simulated: RankLoads | None = None
    sweep: pd.DataFrame | None = None
    routers: pd.DataFrame | None = None
    experts: pd.DataFrame | None = None

    @property
    def router(self) -> str | None:
        """The router to use, or None if no sweep was run or the simulation cannot speak for this run."""
        return getattr(self.findings.numbers, "router", None)


def study(
    requests: pd.DataFrame | None = None,
    *,
    log: str | os.PathLike[str] | None = None,
    experts: str | os.PathLike[str] | None = None,
    ranks: Sequence[int] | None = None,
    max_total_tokens: int | None = None,
    loads: Sequence[float] = (0.3, 0.6, 0.9),
    routers: Sequence[str | Router] | None = None,
    seeds: int = 5,
    step_time: StepTime = DEFAULT_STEP_TIME,
    report_age_s: float = 0.0,
    hash_groups: bool = False,
    ep_size: int = 8,
    model: ModelLike | None = None,
    utc_offset_h: float = 0.0,
) -> Study:
    """Return the balance measured from `log` or else `requests`, a sweep of routers, and the balance of `experts`.

    The log is read over the time of `requests`. It gives the `ranks`, the KV capacity and the baseline router, which
    are otherwise 4 and 8 ranks, a million tokens and round robin.
    """
    result = Study()
    if log:
        result.measured = loads_from_log(log, during=requests, utc_offset_h=utc_offset_h)
    elif requests is not None:
        result.measured = loads_from_requests(requests)
    parts = [result.measured.findings] if result.measured else []

    if requests is not None and len(requests[LENGTHS].dropna()) >= _LEAST_REQUESTS_PER_SEED * seeds:
        work = as_workload(requests, hash_groups=hash_groups)
        server = result.measured.server if result.measured else ServerSize()
        ranks = ranks or ([server.ranks] if server.ranks and server.ranks > 1 else [4, 8])
        capacity = max_total_tokens or server.max_total_tokens or 1_000_000
        routers = routers or usual_routers(work, server.router)
        system: dict[str, Any] = {"max_total_tokens": capacity, "step_time": step_time, "report_age_s": report_age_s}
        result.sweep = sweep_routers(
            work, ranks=ranks, loads=loads, routers=routers, seeds=seeds, own_rate=True, **system
        )
        result.routers = router_means(leading(result.sweep))
        parts.append(_objection(requests, result.measured, step_time) or recommend(result.sweep))
        example = paced(work.head(_EXAMPLE_REQUESTS), max(loads), max(ranks), capacity, step_time)
        run = simulate(example, ranks=max(ranks), router=routers[0], arrivals="trace", **system).loads
        result.simulated = replace(run, label=f"{run.label}, paced to {percent(max(loads))} load")
    if experts:
        result.experts = expert_balance(experts, ep_size=ep_size, model=model)
        parts.append(expert_findings(result.experts))
    if requests is not None:
        parts.append(record_notes(requests, key="requests"))
    missing = caveats(not_measured=not result.measured, not_simulated=not result.simulated)
    headlines = [part.headline for part in parts if part.headline]
    headline = " ".join(headlines[:2]) or "These inputs give neither a measured balance nor a router to recommend."
    result.findings = combined(*parts, Findings.of("", caveats=missing), headline=headline)
    return result


def _objection(requests: pd.DataFrame, measured: RankLoads | None, step_time: StepTime) -> Findings | None:
    """Return why no router can be recommended, if the bottleneck is something that the simulation leaves out."""
    ttft_share = 0.0
    if "ttft_s" in requests:
        ttft_s, e2e_s = succeeded(requests)[["ttft_s", "e2e_s"]].dropna().sum()
        ttft_share = ttft_s / (e2e_s or 1)
    reasons = caveats(
        longest_reply=measured and getattr(measured.findings.numbers, "one_reply_sets_the_end", False),
        has_sessions=has_sessions(requests),
        prefill_ranks=measured and measured.of_prefill,
        ttft_dominates=ttft_share > _MOST_TTFT_SHARE and not step_time.per_prefill_token_s,
    )
    return Findings.of("", caveats=reasons, numbers={"ttft_share": ttft_share}) if reasons else None
