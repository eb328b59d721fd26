"""One request: its parts, and the requests that it waited for."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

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
from .stage import Stage

_WAITS = ("prefill_wait", "slot_wait", "memory_wait", "link_wait", "worker_wait")
_LEAST_SHARE = 0.01  # of the request's time, for a part to be listed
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
    rows = _rows_of(budget, request_id)
    row = int(rows[pipeline.total_s[rows].argmax()])
    identity = pipeline.identities.iloc[row]
    total_s = float(pipeline.total_s[row])
    parts_s = pd.Series({part: pipeline.seconds[part][row] for part in PARTS})
    others = [_in_the_way(budget, row, part) for part in _WAITS if parts_s[part] > _LEAST_SHARE * total_s]
    result = RequestBudget(
        request_id=identity["request_id"],
        start_s=identity["start_s"],
        total_s=total_s,
        rank=int((pipeline.total_s[pipeline.covered] > total_s).sum()) + 1,
        parts=pd.DataFrame({"seconds": parts_s, "share": parts_s / (total_s or 1)}).rename_axis("part"),
        waited_for=pd.concat(others) if others else _in_the_way(budget, row, "link_wait")[:0],
        budget=budget,
    )
    reused = request_id is not None and len(rows) > 1
    return replace(result, findings=_findings(result, identity, reused=reused))


def _rows_of(budget: Budget, request_id: str | int | None) -> Array:
    """Return the budget's rows that have this id, or all for None. Raise `InputError` if there are none."""
    pipeline = budget.pipeline
    named = np.ones(len(pipeline.run), bool)
    if request_id is not None:
        named = (pipeline.identities["request_id"] == str(request_id)).to_numpy()
    rows = np.flatnonzero(named & pipeline.covered)
    if len(rows):
        return rows
    outliers = pipeline.requests[named & is_outlier(pipeline.requests)]
    if not named.any():
        cause = "no such request"
    elif request_id is not None and len(outliers):
        cause = f"it is an outlier ({outliers['outlier'].iloc[0]}), and no fit explains it"
    else:
        whose = "successful, offloaded" if budget.offloaded_only else "successful"
        cause = f"the budget covers only the {whose} requests with a {time_name(budget)}"
    which = "the slowest request" if request_id is None else f"request_id={request_id!r}"
    raise InputError(f"{which} in {budget.label}: {cause}")


class _Use(NamedTuple):
    """When each request used or queued for a resource, and which of them one request can have waited for."""

    since: Array
    until: Array
    eligible: Array
    own_span: tuple[float, float]  # in which that request may have waited
    role: str | None  # whose workers each have the resource


def _use_on_one_engine(pipeline: FittedRun, row: int, part: str) -> _Use:
    """Return the sequences that held a slot, memory or the step, or the prompts that went first."""
    run = pipeline.run
    since = np.fmax(run.sent, run.received)
    until = run.first if part == "prefill_wait" else run.done
    return _Use(since, until, run.first <= run.first[row], (since[row], run.first[row]), DECODE_WORKER)


def _use_of_stage(pipeline: FittedRun, row: int, part: str) -> _Use:
    """Return the requests at the stage of this part. In a queue, only those that got through it first count."""
    run = pipeline.run
    stage = _stage_of(pipeline, part)
    if part == "prefill_wait":
        since = np.fmax(run.sent, run.received)
        until = pipeline.prefill_end
        own_span = since[row], until[row]
        role = getattr(stage, "per", PREFILL_WORKER)
    else:
        since = run.handed
        until = np.fmin(run.copy_end, run.first)
        own_span = since[row], run.first[row]
        role = getattr(stage, "per", DECODE_WORKER)
    if part == "worker_wait":  # for a colocated prefill; a decode step is nobody's in particular
        return _Use(run.received, run.first, ~run.offloaded, own_span, role)
    eligible = run.offloaded == run.offloaded[row]
    if part == "memory_wait":
        return _Use(since, run.done, eligible & (since < since[row]), own_span, role)
    if getattr(stage, "sharing", None) != "processor sharing":
        eligible &= until <= until[row]
    return _Use(since, until, eligible, own_span, role)


def _stage_of(pipeline: FittedRun, part: str) -> Stage | None:
    """Return the first fitted stage whose waits go to this part. A server with no queue has no waits."""
    stages = (stage for regime in pipeline.regimes for stage in regime.model.stages)
    return next((stage for stage in stages if stage.part == part and getattr(stage, "sharing", None) != "none"), None)


def _in_the_way(budget: Budget, row: int, part: str) -> pd.DataFrame:
    """Return the other requests that were on the same worker or link while this one waited, longest first."""
    pipeline = budget.pipeline
    run = pipeline.run
    use = _use_on_one_engine(pipeline, row, part) if pipeline.engine else _use_of_stage(pipeline, row, part)
    own_since, own_until = use.own_span
    overlap_s = np.minimum(use.until, own_until) - np.maximum(use.since, own_since)
    worker = run.workers_of(use.role)
    rows = np.flatnonzero(use.eligible & (overlap_s > 0) & (worker == worker[row]) & (run.position != row))
    columns = {run.unit.column: run.size, "from_s": use.since, "to_s": use.until, "overlap_s": overlap_s}
    table = pipeline.identities.take(rows).drop(columns="start_s")
    table = table.assign(part=part, **{name: values[rows] for name, values in columns.items()})
    table = with_columns(table, pipeline.requests, rows, named_columns(pipeline.requests, budget.by))
    return table.sort_values("overlap_s", ascending=False)


def _findings(request: RequestBudget, identity: "pd.Series[Any]", *, reused: bool) -> Findings:
    budget = request.budget
    parts = request.parts[request.parts["share"] >= _LEAST_SHARE].sort_values("share", ascending=False).reset_index()
    headline = f"Request {request.request_id} had a {time_name(budget)} of {seconds(request.total_s)}"
    if len(parts):
        headline += f", and {percent(parts['share'][0])} of it was {budget.part_names[parts['part'][0]]}"
    parts_table = display_table(
        parts,
        Column("part", "part", budget.part_names),
        Column("time", "seconds", seconds),
        Column("share", "share", percent),
    )
    others = _others_table(request)
    caveats = {"reused_id": "Several requests have this id, and this is the slowest of them."} if reused else {}
    keys = ("request_id", "start_s", "total_s", "rank", "parts", "waited_for")
    return Findings.of(
        f"{headline}.",
        context=_context(request, identity),
        tables={"Parts": parts_table, f"Requests in its way ({len(others):,} in all)": others[:_MOST_LISTED]},
        details={"The other requests in its way": others[_MOST_LISTED:]},
        caveats=caveats.items(),
        numbers={name: getattr(request, name) for name in keys},
    )


def _context(request: RequestBudget, identity: "pd.Series[Any]") -> str:
    """Return the line that gives the request's rank, arrival and workers."""
    facts = [f"rank {request.rank:,} of {len(request.budget.rows):,}, slowest first"]
    if request.start_s >= 0:
        facts.append(f"arrived at {request.start_s:,.1f} s")
    workers = identity[["prefill_worker", "decode_worker"]].dropna().unique().tolist()
    if workers:
        facts.append(f"served by {in_words(workers)}")
    return f"{request.budget.label}: {'; '.join(facts)}"


def _others_table(request: RequestBudget) -> pd.DataFrame:
    """Return `waited_for` for display."""
    budget = request.budget
    unit = budget.pipeline.run.unit
    return display_table(
        request.waited_for.sort_values("overlap_s", ascending=False),
        Column("request", "request_id"),
        Column("during", "part", budget.part_names),
        Column("overlap", "overlap_s", seconds),
        Column("from (s)", "from_s", "{:,.2f}".format),
        Column("to (s)", "to_s", "{:,.2f}".format),
        Column(unit.noun, unit.column),
        *(Column(str(name), name) for name in named_columns(budget.pipeline.requests, budget.by)),
    )
