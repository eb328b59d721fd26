"""A run in the Chrome trace format, which Perfetto opens."""

import heapq
import os
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, count, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson

from ..core.inputs import require_new, write_files
from ..core.stats import Array
from .budget import Budget
from .causes import PARTS
from .fitted import FittedRun, Shows
from .run import DECODE_WORKER, PREFILL_WORKER, UNNAMED

TRACE_VERSION = 1
MOST_REQUESTS = 10_000
_LONGEST_NAME = 80
_RESOLUTION_S = 1e-6  # the format counts microseconds
_AT_PREFILL = ("queue", "prefill_wait", "prefill", "slot_wait")


class _Track(NamedTuple):
    """A worker. Those that prefill sort first."""

    decodes: bool
    name: str


class _Visit(NamedTuple):
    """A request's time on one worker, as the name and the seconds of each slice."""

    start_s: float
    request_id: str
    slices: list[tuple[str, float]]


def save_trace(budget: Budget, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
    """Write the run as a trace for https://ui.perfetto.dev, with a track a worker and a slice for each part.

    Args:
        budget: What `explain` gave. Of a large run, the slowest 10,000 consecutive requests are written.
        path: The file to write. Missing folders are made.
        overwrite: Replace a file that is there already.

    Returns:
        The path that was written.

    Example:
        >>> import servebench_lib as sb
        >>> sb.pipeline.save_trace(sb.explain(sb.load_requests(sb.sample())), "trace.json").name
        'trace.json'
    """
    target = Path(os.path.expanduser(path))
    require_new(target, overwrite=overwrite)
    rows = _slowest_stretch(budget.pipeline)
    about = {
        "format_version": TRACE_VERSION,
        "source": budget.label,
        "requests": len(rows),
        "of_requests": len(budget.pipeline.identities),
        "note": "Between two timestamps, the order of the parts is the usual one and was not measured.",
    }
    write_files({target: orjson.dumps({"traceEvents": list(_events(budget, rows)), "metadata": about})})
    return target


def _slowest_stretch(pipeline: FittedRun) -> Array:
    """Return the rows of the `MOST_REQUESTS` consecutive requests that took longest, in order of their start."""
    start_s = pipeline.identities["start_s"].to_numpy()
    rows = np.flatnonzero(np.isfinite(start_s))
    rows = rows[start_s[rows].argsort(kind="stable")]
    if len(rows) <= MOST_REQUESTS:
        return rows
    so_far_s = np.r_[0, np.where(pipeline.covered, pipeline.total_s, 0)[rows].cumsum()]
    first = int((so_far_s[MOST_REQUESTS:] - so_far_s[:-MOST_REQUESTS]).argmax())
    return rows[first : first + MOST_REQUESTS]


def _track(pipeline: FittedRun, row: int, role: str) -> _Track:
    """Return the track of a request's worker in this role. Workers without names share one."""
    worker = pipeline.run.names[role][pipeline.run.workers[role][row]]
    if worker != UNNAMED:
        name = f"{role} {worker[:_LONGEST_NAME]}"
    elif pipeline.shows is Shows.STAGES:
        name = f"{role}s"
    else:
        name = "server"
    return _Track(role == DECODE_WORKER, name)


def _visits(budget: Budget, row: int, request_id: str, start_s: float) -> Iterator[tuple[str, _Visit]]:
    """Yield the role of each worker that a request came to, and its visit there."""
    pipeline = budget.pipeline
    covered = pipeline.covered[row]
    parts_s = {part: float(pipeline.seconds[part][row]) for part in PARTS if covered}

    def visit(since_s: float, parts_s: dict[str, float]) -> _Visit:
        slices = [(budget.part_names.get(part, part), length_s) for part, length_s in parts_s.items()]
        return _Visit(since_s, request_id[:_LONGEST_NAME], [each for each in slices if each[1] >= _RESOLUTION_S])

    prefill_done = float(pipeline.run.prefill_done[row])
    if prefill_done > start_s:
        at_prefill = {part: parts_s.pop(part) for part in _AT_PREFILL if covered}
        spare_s = prefill_done - start_s - sum(at_prefill.values())
        if covered and spare_s < 0:  # that much of `queue` is the proxy's gap after prefill
            at_prefill["queue"] += spare_s
            parts_s = {"queue": -spare_s} | parts_s
        yield PREFILL_WORKER, visit(start_s, at_prefill | {"prefill, not split": spare_s})
        start_s = prefill_done

    first = float(pipeline.run.first[row])
    done = float(pipeline.run.done[row])
    spare_s = first - start_s - sum(parts_s.values())
    if not covered:
        parts_s["to the first token, not split"] = spare_s
    elif spare_s < -_RESOLUTION_S:  # that much was unexplained at the prefill worker
        parts_s["unexplained"] += spare_s
    if first >= 0:
        parts_s["decode"] = done - first
    else:
        parts_s["no first token"] = done - start_s
    yield DECODE_WORKER, visit(start_s, parts_s)


def _events(budget: Budget, rows: Array) -> Iterator[dict[str, Any]]:
    """Yield the events of these requests. Each worker is a process."""
    identities = budget.pipeline.identities.take(rows)
    visits = defaultdict(list)
    for row, request_id, start_s in zip(rows.tolist(), identities["request_id"], identities["start_s"], strict=True):
        for role, visit in _visits(budget, row, request_id, start_s):
            visits[_track(budget.pipeline, row, role)].append(visit)
    thread_ids = count(len(visits) + 1)  # ids are unique across the trace, and the processes have the first ones
    for pid, track in enumerate(sorted(visits), 1):
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": track.name}}
        yield from _track_events(pid, visits[track], thread_ids)


def _track_events(pid: int, visits: list[_Visit], thread_ids: Iterator[int]) -> Iterator[dict[str, Any]]:
    """Yield the slices of one worker. Its requests overlap, so each takes the first of its threads that is free."""
    busy: list[tuple[int, int]] = []  # a heap of the threads, by when they come free
    free: list[int] = []
    for visit in sorted(visit for visit in visits if visit.slices):
        names, lengths_s = zip(*visit.slices, strict=True)
        edges = [round(time_s * 1e6) for time_s in accumulate(lengths_s, initial=visit.start_s)]
        while busy and busy[0][0] <= edges[0]:
            heapq.heappush(free, heapq.heappop(busy)[1])
        if free:
            tid = heapq.heappop(free)
        else:
            tid = next(thread_ids)
            yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": "requests"}}
        heapq.heappush(busy, (edges[-1], tid))
        place = {"ph": "X", "pid": pid, "tid": tid, "args": {"request_id": visit.request_id}}
        for name, (since, until) in zip(names, pairwise(edges), strict=True):
            yield place | {"name": name, "ts": since, "dur": until - since}
