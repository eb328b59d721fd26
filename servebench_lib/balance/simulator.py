"""Data-parallel ranks that step together, as in SGLang's schedule simulator, and each one's load at each step."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..core.errors import DataWarning, InputError, require_positive
from ..core.source import Source
from ..core.stats import Array
from . import metrics
from .lockstep import NEVER, Dispatcher, Rank, RankRequest, StepTime, run_at_once, run_timed
from .measured import RankLoads
from .metrics import ATTENTION, BATCH, MetricRecorder, mean_and_max
from .routers import ORACLE, Router, make_router, router_name
from .workloads import as_workload

ARRIVALS, STOP_RULES = ("all-at-once", "trace"), ("all_done", "exist_no_pending")
DEFAULT_STEP_TIME = StepTime()
_BLOCK_CELLS, _KEPT_CELLS = 1 << 18, 1 << 22


@dataclass(frozen=True)
class Simulation:
    """`requests` has a row a request: its rank, arrival, wait, latency and evictions."""

    steps: int
    summary: dict[str, Any]
    loads: RankLoads = field(repr=False)
    requests: pd.DataFrame = field(repr=False)


def simulate(
    requests: pd.DataFrame,
    *,
    ranks: int,
    max_total_tokens: int,
    router: str | Router = "round_robin",
    arrivals: str = "all-at-once",
    stop: str = "all_done",
    max_steps: int | None = None,
    step_time: StepTime = DEFAULT_STEP_TIME,
    report_age_s: float = 0.0,
    recorders: Sequence[MetricRecorder] = (),
    seed: int = 0,
) -> Simulation:
    """Run a workload on data-parallel ranks that step together.

    Args:
        requests: A workload, or any request table with both lengths.
        ranks: The number of ranks.
        max_total_tokens: The KV capacity of each.
        router: One of `ROUTERS`, or a function of a `Request`, the `Loads` and a `random.Random`.
        arrivals: "all-at-once", or "trace" for each request's own time.
        stop: "all_done", or "exist_no_pending" to stop when a queue is empty.
        max_steps: Stop after this many steps.
        step_time: How long a step takes. The default is an assumption.
        report_age_s: How old the loads are that routers see. They also count their own dispatches since.
        recorders: Their summaries are added to the result's.
        seed: For routers that throw dice.

    Returns:
        The number of steps, a summary, each rank's load at each step, and a row a request.

    Example:
        >>> import servebench_lib as sb
        >>> work = sb.balance.random_requests(8, 100, 10)
        >>> sb.balance.simulate(work, ranks=2, max_total_tokens=1000).steps
        10
    """
    require_positive(ranks=ranks, max_total_tokens=max_total_tokens)
    for name, value, allowed in (("arrivals", arrivals, ARRIVALS), ("stop", stop, STOP_RULES)):
        if value not in allowed:
            raise InputError(f"{name}={value!r}: expected one of {', '.join(allowed)}")
    if not report_age_s >= 0 or (max_steps or 0) < 0:
        raise InputError(f"report_age_s={report_age_s}, max_steps={max_steps}: neither can be negative")
    work, timed = as_workload(requests), arrivals == "trace"
    if timed:
        if work["arrival_s"].isna().any():
            raise Source.of(work).error("arrivals='trace' needs an arrival time for every request")
        work = work.sort_values("arrival_s", kind="stable")
    lengths, outputs, prefixes = (work[c].to_numpy() for c in ("input_length", "output_length", "prefix_length"))
    too_big = _too_big(work, lengths + np.maximum(outputs, 1) - 1, max_total_tokens)
    if too_big and max_steps is None and stop == "all_done":
        raise Source.of(work).error(too_big)
    codes, groups = work["group"].factorize()
    jobs = list(
        map(RankRequest, range(len(work)), lengths.tolist(), outputs.tolist(), codes.tolist(), prefixes.tolist())
    )
    pool = [Rank(max_total_tokens) for _ in range(ranks)]
    dispatcher = Dispatcher(pool, jobs, list(map(str, groups)), make_router(router), router == ORACLE, seed)
    limit, early, ends = NEVER if max_steps is None else max_steps, stop == "exist_no_pending", None
    arrived = work["arrival_s"].to_numpy() if timed else np.zeros(len(work))
    if timed:
        steps, ends = run_timed(dispatcher, arrived.tolist(), step_time, report_age_s, early, limit)
    else:
        steps = run_at_once(dispatcher, early, limit)
    if steps == NEVER:
        raise Source.of(work).error(too_big)
    if too_big:
        warnings.warn(too_big, DataWarning, stacklevel=2)
    runs = np.array([run for rank in pool for run in rank.close(steps)], np.int64).reshape(-1, 5)
    placed = np.full(len(work), -1)
    placed[: len(dispatcher.placed)] = dispatcher.placed
    label = f"Simulated with {router_name(router)} on {Source.of(work).label}"
    result = _collect(runs[runs[:, 1] < steps], placed, arrived, steps, ranks, step_time, ends, label, recorders)
    result.requests.index = work.index
    for recorder in recorders:
        result.summary.update(recorder.get_summary())
    return result


def _too_big(work: pd.DataFrame, peak: Array, capacity: int) -> str:
    over = np.flatnonzero(peak > capacity)
    if not len(over):
        return ""
    return (
        f"request {work.index[over[0]] + 1} grows to {peak[over[0]]:,} tokens and can never fit in "
        f"max_total_tokens={capacity:,} ({len(over):,} such requests; the largest needs {peak.max():,})"
    )


def _collect(
    runs: Array,
    placed: Array,
    arrived: Array,
    steps: int,
    ranks: int,
    step_time: StepTime,
    ends: Array | None,
    label: str,
    recorders: Sequence[MetricRecorder],
) -> Simulation:
    """Fill in every step from the stretches during which each request ran."""
    request, first, last, offset, finished = runs.T
    finished, last = (finished == 1) & (last <= steps), np.minimum(last, steps)
    filled = fill_steps(Stretches(placed[request], first, last, offset, finished), steps, ranks, step_time, recorders)
    lasts = filled.lasts_s
    ends = lasts.cumsum() if ends is None else ends
    n, begins = len(placed), ends - lasts
    done = np.full(n, np.nan)
    done[request[finished]] = ends[last[finished] - 1]
    horizon = float(ends[-1]) if steps else 0.0
    running_s = np.bincount(request, ends[last - 1] - begins[first], n)
    # Whoever is still waiting when the run stops has waited until then.
    wait_s = np.where(placed >= 0, np.maximum(np.fmin(done, horizon) - arrived - running_s, 0), np.nan)
    evictions = np.bincount(request[~finished & (last < steps)], minlength=n)
    table = pd.DataFrame(
        {"rank": placed, "arrival_s": arrived, "wait_s": wait_s, "latency_s": done - arrived, "evictions": evictions}
    )
    span_s = horizon - arrived.min() if steps else np.nan
    waits = wait_s[placed >= 0] if (placed >= 0).any() else np.full(1, np.nan)
    summary = (
        metrics.summarise_steps(filled.batch_mean_max[:, 0], filled.batch_mean_max[:, 1], BATCH)
        | metrics.summarise_steps(filled.tokens_mean_max[:, 0], filled.tokens_mean_max[:, 1], ATTENTION)
        | {
            "avg_batch_size": float(filled.batch_mean_max[:, 0].mean()) if steps else 0.0,
            "completed": int(finished.sum()),
            "evictions": int(evictions.sum()),
            "duration_s": span_s,
            "tokens_per_s": float((last - first).sum() / span_s),
            "tpot_mean_s": float(running_s.sum() / ((last - first).sum() or np.nan)),
            "wait_mean_s": float(waits.mean()),
            "wait_p99_s": float(np.quantile(waits, 0.99)),
            "latency_mean_s": float(table["latency_s"].mean()),
        }
    )
    label += f" (one step in {filled.every})" if filled.every > 1 else ""
    moments = ends[:: filled.every]
    loads = RankLoads(pd.DataFrame(filled.batch, moments), pd.DataFrame(filled.tokens, moments), label, simulated=True)
    return Simulation(steps, summary, loads, table)


class RankState(NamedTuple):
    """What a recorder sees of a rank."""

    gpu_id: int
    running: int
    tokens: int

    def batch_size(self) -> int:
        return self.running

    def total_attention_compute(self) -> int:
        return self.tokens


class Stretches(NamedTuple):
    """An element for each time that a request ran. At step s it holds `offset` + s tokens."""

    rank: Array
    first: Array
    last: Array  # the step after its last
    offset: Array
    finished: Array


class Steps(NamedTuple):
    """Three figures of every step, and the loads of every step or, past four million cells, of every `every`th."""

    lasts_s: Array
    batch_mean_max: Array
    tokens_mean_max: Array
    every: int
    batch: Array
    tokens: Array


def fill_steps(
    ran: Stretches, steps: int, ranks: int, step_time: StepTime, recorders: Sequence[MetricRecorder]
) -> Steps:
    every, ones = max(1, -(-steps * ranks // _KEPT_CELLS)), np.ones(len(ran.rank))
    # Recorders look after a step, when requests have grown and the finished ones have left.
    totals = (
        _totals(ran, until, weights, steps, ranks)
        for until in (ran.last, ran.last - ran.finished)
        for weights in (ones, ran.offset)
    )
    nothing = np.zeros((0, ranks), np.int64)
    pieces, begin = [(np.zeros(0), np.zeros((0, 2)), np.zeros((0, 2)), nothing, nothing)], 0
    prompts = _totals(ran, ran.first + 1, ran.offset + ran.first, steps, ranks)
    for running, running_offsets, batch, offsets in zip(*totals, strict=True):
        clock = begin + np.arange(len(batch))[:, None]
        tokens, kept = offsets + (clock + 1) * batch, clock[:, 0] % every == 0
        for step, *row in zip(clock[:, 0].tolist(), batch.tolist(), tokens.tolist(), strict=True) if recorders else ():
            for recorder in recorders:
                recorder.on_step_end(step, list(map(RankState, range(ranks), *row)))
        spreads = (np.column_stack(mean_and_max(loads)) for loads in (batch, tokens))
        lasts_s = step_time.of(
            running_offsets + clock * running, running, next(prompts) if step_time.per_prefill_token_s else 0
        )
        pieces.append((lasts_s, next(spreads), next(spreads), batch[kept], tokens[kept]))
        begin += len(batch)
    lasts_s, batch_mean_max, tokens_mean_max, batch, tokens = map(np.concatenate, zip(*pieces, strict=True))
    return Steps(lasts_s, batch_mean_max, tokens_mean_max, every, batch, tokens)


def _totals(ran: Stretches, until: Array, weights: Array, steps: int, ranks: int) -> Iterator[Array]:
    """The sum of the running requests' weights on each rank, a block of steps at a time."""
    cells, changes = np.r_[ran.first, until] * ranks + np.r_[ran.rank, ran.rank], np.r_[weights, -weights]
    order, height, carried = cells.argsort(), max(1, _BLOCK_CELLS // ranks), np.zeros(ranks, np.int64)
    cells, changes = cells[order], changes[order]
    for begin in range(0, steps, height):
        size = min(height, steps - begin) * ranks
        inside = slice(*cells.searchsorted([begin * ranks, begin * ranks + size]))
        block = np.bincount(cells[inside] - begin * ranks, changes[inside], size).reshape(-1, ranks)
        totals = carried + block.cumsum(axis=0).astype(np.int64)
        carried = totals[-1]
        yield totals
