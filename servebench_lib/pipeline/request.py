"""One request: its parts, and the requests that it waited for."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from ..core.columns import named_columns, with_columns
from ..core.display import Column, display_table
from ..core.errors import InputError
from ..core.results import Findings, Result
from ..core.stats import Array
from ..core.table import is_outlier
from ..core.words import in_words, percent, seconds
from .budget import Budget
from .causes import PARTS
from .findings import time_name
from .fitted import FittedRun
from .run import DECODE_WORKER, PREFILL_WORKER

_WAITS = ("prefill_wait", "slot_wait", "memory_wait", "link_wait", "worker_wait")
_WORTH_NAMING = 0.01
_MOST_LISTED = 10


@dataclass(frozen=True)
class RequestBudget(Result):
    """What `explain_request` found. Times are seconds from the run's first request.

    Attributes:
        parts: Its `seconds` in each part, and their `share`.
        waited_for: A row for each other request and `part`: it used or queued for that resource `from_s` until
            `to_s`, and `overlap_s` of that falls in this request's time there. The longest come first.
        rank: 1 for the slowest request of the budget.
    """

    request_id: str
    start_s: float
    total_s: float
    rank: int
    parts: pd.DataFrame
    waited_for: pd.DataFrame
    budget: Budget = field(repr=False)
    findings: Findings = field(default_factory=Findings, repr=False)


def explain_request(budget: Budget, request_id: str | int | None = None) -> RequestBudget:
    """Show where one request's time went, and which requests were in its way.

    Args:
        budget: What `explain` gave.
        request_id: As in the tables and the figures' CSV files. By default, the slowest request.

    Returns:
        Its parts, and the requests that it waited for.

    Example:
        >>> import servebench_lib as sb
        >>> budget = sb.explain(sb.load_requests(sb.sample()))
        >>> set(sb.explain_request(budget).waited_for["part"])
        {'link_wait'}
    """
    pipeline = budget.pipeline
    everyone = pipeline.identities
    named = (
        np.ones(len(everyone), bool) if request_id is None else (everyone["request_id"] == str(request_id)).to_numpy()
    )
    if not (chosen := np.flatnonzero(named & pipeline.covered)).size:
        whose = "successful, offloaded" if budget.offloaded_only else "successful"
        cause = (
            f"the budget covers only the {whose} requests with a {time_name(budget)}"
            if named.any()
            else "no such request"
        )
        if request_id is not None and len(odd := pipeline.requests[named & is_outlier(pipeline.requests)]):
            cause = f"it is an outlier ({odd['outlier'].iloc[0]}), and no fit explains it"
        which = "the slowest request" if request_id is None else f"request_id={request_id!r}"
        raise InputError(f"{which} in {budget.label}: {cause}")
    row = int(chosen[pipeline.total_s[chosen].argmax()])
    total_s, own = float(pipeline.total_s[row]), pd.Series({part: pipeline.seconds[part][row] for part in PARTS})
    others = [_in_the_way(pipeline, row, part, budget.by) for part in _WAITS if own[part] > _WORTH_NAMING * total_s]
    result = RequestBudget(
        request_id=everyone["request_id"].iloc[row],
        start_s=everyone["start_s"].iloc[row],
        total_s=total_s,
        rank=int((pipeline.total_s[pipeline.covered] > total_s).sum()) + 1,
        parts=pd.DataFrame({"seconds": own, "share": own / (total_s or 1)}).rename_axis("part"),
        waited_for=pd.concat(others or [_in_the_way(pipeline, row, "link_wait", budget.by)[:0]]),
        budget=budget,
    )
    return replace(
        result, findings=_findings(result, everyone.iloc[row], reused=request_id is not None and len(chosen) > 1)
    )


def _in_the_way(pipeline: FittedRun, row: int, part: str, by: str | None) -> pd.DataFrame:
    """The others on the same worker or link at the same time. In a queue, only those that got through it first."""
    run = pipeline.run
    stages = [stage for regime in pipeline.regimes for stage in regime.model.stages if stage.part == part]
    stage: Any = next((stage for stage in stages if getattr(stage, "sharing", "") != "none"), None)
    role = getattr(stage, "per", PREFILL_WORKER if part == "prefill_wait" else DECODE_WORKER)
    since, until = run.handed, np.fmin(run.copy_end, run.first)
    if part == "prefill_wait":
        since, until = np.fmax(run.sent, run.received), run.first if pipeline.client_only else run.prefill_done
    ours, eligible = (
        (since[row], run.first[row] if part != "prefill_wait" else until[row]),
        run.offloaded == run.offloaded[row],
    )
    if pipeline.engine:  # the sequences that held a slot, memory or the step, or the prompts that went first
        role, since = DECODE_WORKER, np.fmax(run.sent, run.received)
        until = run.first if part == "prefill_wait" else run.done
        ours, eligible = (since[row], run.first[row]), run.first <= run.first[row]
    elif part == "memory_wait":
        until, eligible = run.done, eligible & (since < since[row])
    elif part == "worker_wait":  # a prompt prefilled in place; a decode step is nobody's in particular
        since, until, eligible = run.received, run.first, ~run.offloaded
    elif getattr(stage, "sharing", "") != "processor sharing":
        eligible = eligible & (until <= until[row])
    overlap_s: Array = np.minimum(until, ours[1]) - np.maximum(since, ours[0])
    rows = np.flatnonzero(
        eligible & (overlap_s > 0) & (run.workers_of(role) == run.workers_of(role)[row]) & (run.position != row)
    )
    columns = {"input_length": run.size, "from_s": since, "to_s": until, "overlap_s": overlap_s}
    table = (
        pipeline.identities.take(rows)
        .drop(columns="start_s")
        .assign(part=part, **{k: v[rows] for k, v in columns.items()})
    )
    table = with_columns(table, pipeline.requests, rows, named_columns(pipeline.requests, by))
    return table.rename(columns={"input_length": run.unit.column}).sort_values("overlap_s", ascending=False)


def _findings(request: RequestBudget, identity: "pd.Series[Any]", *, reused: bool) -> Findings:
    budget = request.budget
    part = Column("part", "part", budget.part_names)
    spent = request.parts[request.parts["share"] >= _WORTH_NAMING].sort_values("share", ascending=False).reset_index()
    headline = f"Request {request.request_id} had a {time_name(budget)} of {seconds(request.total_s)}"
    if len(spent):
        headline += f", and {percent(spent['share'][0])} of it was {budget.part_names[spent['part'][0]]}"
    facts = [f"rank {request.rank:,} of {len(budget.requests):,}, slowest first"]
    if request.start_s >= 0:
        facts.append(f"arrived at {request.start_s:,.1f} s")
    workers = identity[["prefill_worker", "decode_worker"]].dropna().unique().tolist()
    if workers:
        facts.append(f"served by {in_words(workers)}")
    others = display_table(
        request.waited_for.sort_values("overlap_s", ascending=False),
        Column("request", "request_id"),
        part._replace(heading="during"),
        Column("overlap", "overlap_s", seconds),
        Column("from (s)", "from_s", "{:,.2f}".format),
        Column("to (s)", "to_s", "{:,.2f}".format),
        Column(budget.pipeline.run.unit.noun, budget.pipeline.run.unit.column),
        *(Column(str(name), name) for name in named_columns(budget.pipeline.requests, budget.by)),
    )
    keys = ("request_id", "start_s", "total_s", "rank", "parts", "waited_for")
    return Findings.of(
        f"{headline}.",
        context=f"{budget.label}: {'; '.join(facts)}",
        tables={
            "Parts": display_table(spent, part, Column("time", "seconds", seconds), Column("share", "share", percent)),
            f"Requests in its way ({len(others):,} in all)": others[:_MOST_LISTED],
        },
        details={"The other requests in its way": others[_MOST_LISTED:]},
        caveats=[("reused_id", "Several requests have this id, and this is the slowest of them.")] * reused,
        numbers={name: getattr(request, name) for name in keys},
    )
