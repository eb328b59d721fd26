"""A run in the Chrome trace format, which Perfetto opens."""

import heapq
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from ..core.inputs import require_new, write_files
from ..core.stats import Array
from .budget import Budget
from .causes import PARTS
from .fitted import FittedRun
from .run import DECODE_WORKER, PREFILL_WORKER, UNNAMED

TRACE_VERSION = 1
MOST_REQUESTS, _LONGEST_NAME = 10_000, 80
_AT_PREFILL = ("queue", "prefill_wait", "prefill", "slot_wait")
_Track = tuple[bool, str]  # whether it decodes, so that prefill sorts first, and its name
_Visit = tuple[_Track, float, list[tuple[str, float]]]  # when the request came to a worker, and its slices there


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
    rows = _slowest_stretch(budget.pipeline, budget.pipeline.identities["start_s"].to_numpy())
    about = {
        "format_version": TRACE_VERSION,
        "source": budget.label,
        "requests": len(rows),
        "of_requests": len(budget.pipeline.identities),
        "note": "Between two timestamps, the order of the parts is the usual one and was not measured.",
    }
    write_files({target: orjson.dumps({"traceEvents": list(_events(budget, rows)), "metadata": about})})
    return target


def _slowest_stretch(pipeline: FittedRun, start_s: Array) -> Array:
    rows = np.flatnonzero(np.isfinite(start_s))
    rows = rows[start_s[rows].argsort(kind="stable")]
    if len(rows) <= MOST_REQUESTS:
        return rows
    so_far = np.r_[0, np.where(pipeline.covered, pipeline.total_s, 0)[rows].cumsum()]
    first = int((so_far[MOST_REQUESTS:] - so_far[:-MOST_REQUESTS]).argmax())
    return rows[first : first + MOST_REQUESTS]


def _visits(budget: Budget, row: int, start_s: float) -> Iterator[_Visit]:
    pipeline = budget.pipeline
    run = pipeline.run

    def worker(role: str) -> _Track:
        name, unnamed = run.names[role][run.workers[role][row]], "server" if pipeline.client_only else f"{role}s"
        return role == DECODE_WORKER, unnamed if name == UNNAMED else f"{role} {name[:_LONGEST_NAME]}"

    first, done, split = float(run.first[row]), float(run.done[row]), bool(pipeline.covered[row])
    slices = {part: (budget.part_names[part], float(pipeline.seconds[part][row])) for part in PARTS if split}
    came_s = float(run.prefill_done[row])
    if came_s > start_s:
        before = [slices.pop(part) for part in _AT_PREFILL if split]
        spare_s = came_s - start_s - sum(length for _, length in before)
        if spare_s < 0 and before:  # the proxy's gap after prefill
            before[0], slices = (before[0][0], before[0][1] + spare_s), {"queue": (before[0][0], -spare_s)} | slices
        yield worker(PREFILL_WORKER), start_s, [*before, ("prefill, not split", spare_s)]
    came_s = max(start_s, came_s)
    after = list(slices.values()) if split else [("to the first token, not split", first - came_s)]
    if split and sum(length for _, length in after) > first - came_s + 1e-6:  # unexplained time from before
        after[-1] = (after[-1][0], first - came_s - sum(length for _, length in after[:-1]))
    last = ("decode", done - first) if first >= 0 else ("no first token", done - came_s)
    yield worker(DECODE_WORKER), came_s, [*after, last]


def _events(budget: Budget, rows: Array) -> Iterator[dict[str, Any]]:
    """A worker is a process. Its requests overlap, so each takes the first of its threads that is free."""
    ids, starts_s = (budget.pipeline.identities[name].take(rows).tolist() for name in ("request_id", "start_s"))
    visits = defaultdict(list)
    for row, request_id, start_s in zip(rows.tolist(), ids, starts_s, strict=True):
        for worker, came_s, slices in _visits(budget, row, start_s):
            visits[worker].append((came_s, request_id[:_LONGEST_NAME], [s for s in slices if s[1] >= 1e-6]))
    threads = len(visits)  # ids are unique across the trace, and a process's own id is taken
    for pid, worker in enumerate(sorted(visits), 1):
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": worker[1]}}
        busy: list[tuple[int, int]] = []
        free: list[int] = []
        for came_s, request_id, slices in sorted(visit for visit in visits[worker] if visit[2]):
            edges = np.round(np.cumsum([came_s, *(length for _, length in slices)]) * 1e6).astype(int).tolist()
            while busy and busy[0][0] <= edges[0]:
                heapq.heappush(free, heapq.heappop(busy)[1])
            if not free:
                free.append(threads := threads + 1)
                yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": threads, "args": {"name": "requests"}}
            heapq.heappush(busy, (edges[-1], tid := heapq.heappop(free)))
            place = {"ph": "X", "pid": pid, "tid": tid, "args": {"request_id": request_id}}
            for (name, _), since, until in zip(slices, edges, edges[1:], strict=False):
                yield place | {"name": name, "ts": since, "dur": until - since}
