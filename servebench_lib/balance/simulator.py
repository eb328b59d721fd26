"""A workload on data-parallel ranks that step together, with the same results as SGLang's schedule simulator."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ..core.errors import DataWarning, InputError, require_positive
from ..core.results import Findings, Result
from ..core.source import Source
from ..core.stats import Array
from .findings import simulation_findings
from .loads import RankLoads, running_sums
from .lockstep import Dispatcher, run_at_once, run_timed
from .metrics import ATTENTION, BATCH, mean_and_max, summarise_steps
from .ranks import NEVER, STRETCH_FIELDS, Job, Rank
from .recorders import MetricRecorder, RankState
from .routers import Router, router_name
from .step_time import DEFAULT_STEP_TIME, StepTime
from .workloads import as_workload

# Both count steps × ranks, and bound the memory of a long run.
_BLOCK_CELLS = 1 << 18  # are computed at a time
_KEPT_CELLS = 1 << 22  # are kept in `loads`


@dataclass(frozen=True, repr=False)
class Simulation(Result):
    """A simulated run. `requests` has each request's rank, arrival, wait, latency and number of evictions."""

    steps: int
    summary: dict[str, Any]
    loads: RankLoads
    requests: pd.DataFrame
    workload: pd.DataFrame
    step_time: StepTime

    @cached_property
    def findings(self) -> Findings:  # type: ignore[override]
        """The run's balance, throughput and latency."""
        return simulation_findings(self.loads.findings, self.steps, self.summary, self.step_time, self.workload)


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
        max_total_tokens: The KV capacity of each rank.
        router: One of `ROUTERS`, or a function of a `Request`, the `Loads` and a `random.Random`.
        arrivals: "all-at-once", or "trace" for each request's own time.
        stop: "all_done", or "exist_no_pending" to stop when a queue is empty.
        max_steps: Stop after this many steps.
        step_time: How long a step takes. The default is an assumption.
        report_age_s: The age of the load reports that routers see. They also count their own dispatches since.
        recorders: Their summaries are added to the result's.
        seed: The seed of routers that choose at random.

    Returns:
        The number of `steps`, a `summary`, each rank's `loads` at each step, and a row for each of the `requests`.

    Example:
        >>> import servebench_lib as sb
        >>> work = sb.balance.random_requests(8, 100, 10)
        >>> sb.balance.simulate(work, ranks=2, max_total_tokens=1000).steps
        10
    """
    require_positive(ranks=ranks, max_total_tokens=max_total_tokens)
    if arrivals not in ("all-at-once", "trace"):
        raise InputError(f"arrivals={arrivals!r}: expected all-at-once or trace")
    if stop not in ("all_done", "exist_no_pending"):
        raise InputError(f"stop={stop!r}: expected all_done or exist_no_pending")
    if not report_age_s >= 0 or (max_steps or 0) < 0:
        raise InputError(f"report_age_s={report_age_s}, max_steps={max_steps}: neither can be negative")
    work = as_workload(requests)
    source = Source.of(work)
    arrival_s = np.zeros(len(work))
    if arrivals == "trace":
        work = work.sort_values("arrival_s", kind="stable")
        arrival_s = work["arrival_s"].to_numpy(float)
        if np.isnan(arrival_s).any():
            raise source.error("arrivals='trace' needs an arrival time for every request")
    too_long = _too_long(work, max_total_tokens)
    if too_long and max_steps is None and stop == "all_done":
        raise source.error(too_long)

    jobs = _jobs(work, arrival_s)
    dispatcher = Dispatcher([Rank(number, max_total_tokens) for number in range(ranks)], router, seed)
    stop_early = stop == "exist_no_pending"
    limit = NEVER if max_steps is None else max_steps
    ends_s: Any = None
    if arrivals == "trace":
        steps, ends_s = run_timed(dispatcher, jobs, stop_early, limit, step_time, report_age_s)
    else:
        steps = run_at_once(dispatcher, jobs, stop_early, limit)
    if steps == NEVER:
        raise source.error(too_long)
    if too_long:
        warnings.warn(too_long, DataWarning, stacklevel=2)

    ran = _stretches(dispatcher.ranks, steps)
    every = max(1, math.ceil(steps * ranks / _KEPT_CELLS))
    blocks = zip(*_step_blocks(ran, steps, ranks, every, step_time, recorders), strict=True)
    durations_s, batch, tokens, batch_mean, batch_max, tokens_mean, tokens_max = map(np.concatenate, blocks)
    ends_s = np.array(ends_s or durations_s.cumsum())
    table, totals = _request_results(jobs, arrival_s, ran, durations_s, ends_s)
    summary = summarise_steps(batch_mean, batch_max, BATCH) | summarise_steps(tokens_mean, tokens_max, ATTENTION)
    summary["avg_batch_size"] = float(batch_mean.sum() / max(steps, 1))
    summary |= totals
    for recorder in recorders:
        summary |= recorder.get_summary()
    label = f"Simulated with {router_name(router)} on {source.label}"
    if every > 1:
        label += f" (one step in {every})"
    moments = ends_s[::every]
    loads = RankLoads(pd.DataFrame(batch, moments), pd.DataFrame(tokens, moments), label, simulated=True)
    return Simulation(steps, summary, loads, table.set_axis(work.index), work, step_time)


def _too_long(work: pd.DataFrame, capacity: int) -> str:
    """Return a message about the requests that outgrow a rank, or an empty one."""
    peaks = work["input_length"].to_numpy() + np.maximum(work["output_length"].to_numpy() - 1, 0)
    over = np.flatnonzero(peaks > capacity)
    if not len(over):
        return ""
    return (
        f"request {work.index[over[0]] + 1} grows to {peaks[over[0]]:,} tokens and can never fit in "
        f"max_total_tokens={capacity:,} ({len(over):,} such requests; the largest needs {peaks.max():,})"
    )


def _jobs(work: pd.DataFrame, arrival_s: Array) -> list[Job]:
    """Return a job for each request. One with no output still takes a step."""
    groups = work["group"].to_numpy()
    grouped = pd.notna(groups)
    columns = (
        arrival_s,
        work["input_length"],
        np.maximum(work["output_length"].to_numpy(), 1),
        np.where(grouped, groups, np.array(None)),
        work["prefix_length"].to_numpy() * grouped,
    )
    return list(map(Job, range(len(work)), *(column.tolist() for column in columns)))


def _stretches(ranks: list[Rank], steps: int) -> Any:
    """Return a record array of the uninterrupted runs of requests, cut off after `steps`."""
    rows = []
    for rank in ranks:
        rows += rank.stretches
        rows += [job.stretch(job.end) for job in rank.running.values()]
    ran = np.array(rows, [(name, int) for name in STRETCH_FIELDS]).view(np.recarray)
    ran.finished &= ran.end <= steps
    ran.end = ran.end.clip(max=steps)
    return ran[ran.start < steps]


def _step_blocks(
    ran: Any, steps: int, ranks: int, every: int, step_time: StepTime, recorders: Sequence[MetricRecorder]
) -> Iterator[tuple[Array, ...]]:
    """Show each step to the recorders, and yield blocks of steps.

    A block holds the durations, the batch sizes and tokens at every `every`th step, and each one's mean and maximum.
    """

    def loads_until(end: Array) -> tuple[Array, Array]:
        batch, offsets = running_sums(clock, ranks, inside.rank, inside.start, end, inside.offset)
        return batch, offsets.astype(int) + clock[:, None] * batch

    height = max(1, _BLOCK_CELLS // ranks)
    for begin in range(0, max(steps, 1), height):
        clock = np.arange(begin, min(begin + height, steps))
        inside = ran[(ran.start < begin + height) & (ran.end > begin)]
        batch, tokens = loads_until(inside.end)
        prompts = loads_until(inside.start + 1)[1] if step_time.per_prefill_token_s else 0
        durations_s = step_time.of(tokens, batch, prompts)
        # Recorders look after a step, when finished requests have left and the others have grown by a token.
        batch, tokens = loads_until(inside.end - inside.finished)
        tokens += batch
        for recorder in recorders:
            for step, sizes, lengths in zip(clock.tolist(), batch.tolist(), tokens.tolist(), strict=True):
                recorder.on_step_end(step, list(map(RankState, range(ranks), sizes, lengths)))
        kept = clock % every == 0
        yield durations_s, batch[kept], tokens[kept], *mean_and_max(batch), *mean_and_max(tokens)


def _request_results(
    jobs: list[Job], arrival_s: Array, ran: Any, durations_s: Array, ends_s: Array
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Return a row for each request, and the run's throughput and latency."""
    rank = np.array([job.rank for job in jobs], int)
    finished = ran[ran.finished == 1]
    evicted = ran[(ran.finished == 0) & (ran.end < len(ends_s))]
    done_s = np.full(len(jobs), np.nan)
    done_s[finished.request] = ends_s[finished.end - 1]
    running_s = np.bincount(ran.request, ends_s[ran.end - 1] - (ends_s - durations_s)[ran.start], len(jobs))
    stop_s = ends_s.max(initial=0)
    # A request that is still queued when the run stops has waited until then.
    wait_s = (np.fmin(done_s, stop_s) - arrival_s - running_s).clip(0)
    table = pd.DataFrame(
        {
            "rank": rank,
            "arrival_s": arrival_s,
            "wait_s": np.where(rank >= 0, wait_s, np.nan),
            "latency_s": done_s - arrival_s,
            "evictions": np.bincount(evicted.request, minlength=len(jobs)),
        }
    )
    duration_s = stop_s - arrival_s[0] if len(ends_s) else np.nan
    output_tokens = (ran.end - ran.start).sum() or np.nan
    return table, {
        "completed": len(finished),
        "evictions": len(evicted),
        "duration_s": float(duration_s),
        "tokens_per_s": float(output_tokens / duration_s),
        "tpot_mean_s": float(running_s.sum() / output_tokens),
        "wait_mean_s": float(table["wait_s"].mean()),
        "wait_p99_s": float(table["wait_s"].quantile(0.99)),
        "latency_mean_s": float(table["latency_s"].mean()),
    }
