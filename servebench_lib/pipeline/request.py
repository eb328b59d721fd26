"""One request: its parts, and the requests that it waited for."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from ..core.columns import named_columns, with_columns
from ..core.errors import InputError
from ..core.findings import Findings, Result
from ..core.stats import Array
from ..core.table import is_outlier
from ..core.words import in_words, percent, seconds
from .attribution import Pipeline
from .budget import Budget
from .causes import PART_NAMES, PARTS
from .run import DECODE_WORKER, PREFILL_WORKER
from .wording import time_name

_WAITS = ("prefill_wait", "slot_wait", "memory_wait", "link_wait", "worker_wait")
_WORTH_NAMING, _MOST_NAMED = 0.01, 3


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

    def shown(self) -> tuple[Findings, pd.DataFrame]:
        return self.findings, self.waited_for.replace({"part": PART_NAMES})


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


def _in_the_way(pipeline: Pipeline, row: int, part: str, by: str | None) -> pd.DataFrame:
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
    budget, spent = request.budget, request.parts[request.parts["share"] >= _WORTH_NAMING]
    workers = in_words(list(dict.fromkeys(identity[["prefill_worker", "decode_worker"]].dropna())))
    when = f" started {request.start_s:,.1f} s in and" if request.start_s >= 0 else ""
    listed = [
        f"{budget.part_names[str(part)]} {seconds(row['seconds'])} ({percent(row['share'])})"
        for part, row in spent.sort_values("seconds", ascending=False).iterrows()
    ]
    behind = []
    for part, ids in request.waited_for.groupby("part", sort=False)["request_id"]:
        more = [f"{len(ids) - _MOST_NAMED:,} more"] if len(ids) > _MOST_NAMED else []
        behind.append(f"While {budget.part_names[str(part)]}, it met {in_words([*ids.head(_MOST_NAMED), *more])}.")
    return Findings.of(
        {name: getattr(request, name) for name in ("request_id", "start_s", "total_s", "rank", "parts", "waited_for")},
        request=f"Request {request.request_id}{when} had a {time_name(budget)} of {seconds(request.total_s)}"
        f"{f' on {workers}' if workers else ''}, which ranks {request.rank:,} of {len(budget.requests):,} by slowness.",
        reused="Several requests have this id, and this is the slowest of them." if reused else "",
        parts=f"Its parts: {in_words(listed)}." if listed else "",
        waited_for=" ".join(behind) or "No other request was found in its way.",
        source=f"From {budget.label}.",
    )
