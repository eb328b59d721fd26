"""Whatever can be said about balance from the inputs at hand."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import pandas as pd

from ..core.findings import Findings
from ..core.models import Model
from ..core.source import accounting
from ..core.table import succeeded
from ..core.words import percent
from .engine import StepTime
from .experts import expert_balance
from .measured import RankLoads, loads_from_log, loads_from_requests
from .routers import Router
from .simulator import DEFAULT_STEP_TIME, simulate
from .sweeps import paced, router_table, sweep_routers
from .wording import expert_findings, recommend
from .workloads import as_workload

_TOPICS = ("balance", "method", "ranks", "router", "loads", "model", "short", "oracle", "simulated", "experts")
_EXAMPLE_REQUESTS = 3000
_MOST_BEFORE_DECODE = 0.25  # of end-to-end time


@dataclass(frozen=True)
class Study:
    """A part that the inputs cannot give is None, and `findings` says what it needs."""

    findings: Findings
    summary: Findings
    measured: RankLoads | None = field(repr=False)
    simulated: RankLoads | None = field(repr=False)
    sweep: pd.DataFrame | None = field(repr=False)
    routers: pd.DataFrame | None = field(repr=False)
    experts: pd.DataFrame | None = field(repr=False)

    @property
    def router(self) -> str | None:
        """The router to use, if a sweep was run and speaks to this run's trouble."""
        return getattr(self.findings.numbers, "router", None)


def study(
    requests: pd.DataFrame | None = None,
    *,
    log: str | os.PathLike[str] | None = None,
    experts: str | os.PathLike[str] | None = None,
    ranks: Sequence[int] = (4, 8),
    max_total_tokens: int = 1_000_000,
    loads: Sequence[float] = (0.3, 0.6, 0.9),
    routers: Sequence[str | Router] | None = None,
    seeds: int = 5,
    step_time: StepTime = DEFAULT_STEP_TIME,
    report_age_s: float = 0.0,
    hash_groups: bool = False,
    ep_size: int = 8,
    model: Model | None = None,
) -> Study:
    """Measure balance from `log` or else `requests`, sweep routers, and read expert counts.

    `simulated` is one example: round robin at the largest rank count and the highest load.
    """
    found, measured, simulated, sweep, layers = Findings.of({}, **dict.fromkeys(_TOPICS, "")), None, None, None, None
    if requests is not None:
        counted = accounting(requests)
        found |= Findings.of({"requests": counted.numbers.records}, **{f"requests_{k}": v for k, v in counted.items()})
        measured = None if log else loads_from_requests(requests)
    if measured := loads_from_log(log) if log else measured:
        about = measured.findings
        same_records = requests is not None and not log and about.numbers.records == found.numbers.requests
        found |= about.without(*counted) if same_records else about
    else:
        found["balance"] = (
            "Balance was not measured: that takes an SGLang log, or requests with decode_worker, "
            "t_first_token and t_done."
        )
    if requests is not None and len(requests[["input_length", "output_length"]].dropna()) >= 10 * seeds:
        work = as_workload(requests, hash_groups=hash_groups)
        sweep = sweep_routers(
            work,
            max_total_tokens=max_total_tokens,
            ranks=ranks,
            loads=loads,
            routers=routers,
            seeds=seeds,
            step_time=step_time,
            report_age_s=report_age_s,
            own_rate=True,
        )
        found |= _left_out(requests, measured) or recommend(sweep)
        example = paced(
            work[:_EXAMPLE_REQUESTS],
            load=max(loads),
            ranks=max(ranks),
            max_total_tokens=max_total_tokens,
            step_time=step_time,
        )
        simulated = simulate(
            example, ranks=max(ranks), max_total_tokens=max_total_tokens, arrivals="trace", step_time=step_time
        ).loads
        simulated = replace(simulated, label=f"{simulated.label}, paced to a load of {percent(max(loads))}")
        about = simulated.findings
        found |= Findings.of({"simulated": about.numbers, "simulated_load": max(loads)}, simulated=about["balance"])
    else:
        found["router"] = f"No router was simulated: that takes {10 * seeds} requests with input and output lengths."
    if experts:
        layers = expert_balance(experts, ep_size=ep_size, model=model)
        found |= expert_findings(layers)
    summary, means = (found.without("method", "oracle", "simulated"), None if sweep is None else router_table(sweep))
    return Study(found, summary, measured, simulated, sweep, means, layers)


def _left_out(requests: pd.DataFrame, measured: RankLoads | None) -> Findings:
    """Why no router is recommended, if the trouble lies where the simulation has nothing."""
    rows = succeeded(requests)[["ttft_s", "e2e_s"]].dropna() if "ttft_s" in requests else pd.DataFrame()
    share = rows["ttft_s"].sum() / rows["e2e_s"].sum() if rows.any(axis=None) else 0.0
    reason = f"{percent(share)} of end-to-end time comes before the first token" if share > _MOST_BEFORE_DECODE else ""
    reason = "the measured ranks are prefill ranks" if measured and measured.of_prefill else reason
    text = f"No router is recommended: {reason}, and the simulation leaves out prefill and KV transfer."
    return Findings.of({"ttft_share": share}, router=text if reason else "")
