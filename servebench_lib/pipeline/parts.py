"""Every request's TTFT as seconds in each part, from stamps where there are any and from fits where not."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd

from ..core.source import Source
from ..core.stats import Array
from ..core.table import identities, is_success
from .fit import Fit, fit, kv_spans, span_of
from .run import Run, Span
from .stage import PARTS

Scope = Literal["ttft", "kv"]


@dataclass(frozen=True)
class Parts:
    """`seconds` has an element for each row of the table; only the `covered` rows are filled in."""

    run: Run
    scope: Scope
    covered: Array
    total_s: Array
    seconds: dict[str, Array]
    measured_s: dict[str, float]  # of each part's total, what stamps alone gave
    fits: list[Fit]
    client_only: bool  # no stamp between arrival and first token
    succeeded: Array  # the used rows that succeeded, on either route
    stated_clients: int | None  # a benchmark's limit on the requests in flight
    everyone: pd.DataFrame  # the table's `identities`
    kv_unexplained_s: float = 0.0


def split_run(requests: pd.DataFrame, chosen: Array, scope: Scope) -> Parts:
    """Split the TTFT, or the KV time alone, of the `chosen` rows. All rows count as traffic."""
    run, total_s = Run.of(requests), requests[f"{scope}_s"].to_numpy(float)
    covered = chosen & (total_s >= 0)
    client_only = not np.isfinite(run.prefill_done[covered]).any()
    seconds = {part: np.zeros(len(run)) for part in PARTS}
    stated = round(Source.of(requests).summary.get("max_concurrency", 0)) or None
    parts = Parts(
        run, scope, covered, total_s, seconds, {}, [], client_only, is_success(requests), stated, identities(requests)
    )
    if scope == "ttft":
        _prefill(parts, requests)
    before_s = sum(values.sum() for values in seconds.values())
    _measure(parts, "queue", run.handed - run.prefill_done)
    for span in [] if client_only else kv_spans(run, covered):
        _infer(parts, span)
    in_kv_s = sum(values.sum() for values in seconds.values()) - before_s
    rest_s = np.where(covered, total_s, 0) - sum(seconds.values())
    seconds["unexplained"] = np.where(rest_s > 1e-6, rest_s, 0)
    return replace(parts, kv_unexplained_s=np.nansum((run.first - run.prefill_done)[covered]) - in_kv_s)


def _measure(parts: Parts, part: str, seconds: Array) -> None:
    """`seconds` is NaN where the stamps are missing."""
    known = parts.covered & (seconds >= 0)
    if known.any():
        parts.seconds[part] += np.where(known, seconds, 0)
        _count_as_measured(parts, part, seconds[known])


def _count_as_measured(parts: Parts, part: str, seconds: Array) -> None:
    parts.measured_s[part] = parts.measured_s.get(part, 0) + float(seconds.sum())


def _prefill(parts: Parts, requests: pd.DataFrame) -> None:
    run, covered = parts.run, parts.covered
    start, end = np.fmax(run.sent, run.received), run.first if parts.client_only else run.prefill_done
    timed = bool(np.isfinite(start[covered]).any())
    if not timed:
        start, end = np.zeros(len(run)), parts.total_s
    passing = run.offloaded if run.offloaded[covered].any() else np.ones(len(run), bool)
    span = span_of(run, "sent", "first" if parts.client_only else "prefill_done", start, end, passing, covered)
    _measure(parts, "queue", run.sent - run.received)
    span = replace(span, timed=timed)
    _infer(parts, span)
    stamped = covered & (run.prefill_start >= start) & (end >= run.prefill_start)
    for part, seconds in (("prefill_wait", run.prefill_start - start), ("prefill", end - run.prefill_start)):
        parts.seconds[part][stamped] = 0
        _measure(parts, part, np.where(stamped, seconds, np.nan))
    if not parts.client_only:
        _count_as_measured(
            parts, "prefill", span.duration[span.scored & span.met_nobody & ~stamped[span.rows.position]]
        )
    if "decode_alloc_wait_s" in requests:  # SGLang reserves decode memory before prefill may start
        reserving = np.minimum(parts.seconds["prefill_wait"], requests["decode_alloc_wait_s"].fillna(0).to_numpy(float))
        parts.seconds["prefill_wait"] -= reserving
        _measure(parts, "memory_wait", reserving)


def _infer(parts: Parts, span: Span) -> None:
    fits, position = fit(span), span.rows.position
    parts.fits.extend(fits)
    if not fits and span.is_prefill:
        parts.seconds["prefill"][position] += span.duration * (span.scored & span.met_nobody)
    if not fits and span.known_as:
        parts.seconds[span.known_as][position] += span.duration * span.scored
        _count_as_measured(parts, span.known_as, span.duration[span.scored])
    for found in fits:
        by_part = seconds_by_part(found)
        for part, seconds in by_part.items():
            parts.seconds[part][found.span.rows.position] += seconds * found.covers
        if span.known_as and not any(seconds.any() for part, seconds in by_part.items() if part != span.known_as):
            _count_as_measured(parts, span.known_as, found.span.duration[found.covers])


def seconds_by_part(found: Fit) -> dict[str, Array]:
    span, server, (own_s, waits, rest_s) = found.span, found.model.server, found.seconds
    shares = [(server.own_part, own_s), *((stage.part, seconds) for stage, seconds in waits.items())]
    if span.holds_copy and span.closes == "first":
        # The first decode step lies inside the fixed cost.
        step_s = np.minimum(np.minimum(span.rows.step_s, server.fixed_s), own_s)
        shares += [("copy", -step_s), ("worker_wait", step_s)]
    if span.known_as:
        shares.append((span.known_as, rest_s))
    by_part: dict[str, Array] = {}
    for part, seconds in shares:
        by_part[part] = by_part.get(part, 0) + seconds
    return by_part
