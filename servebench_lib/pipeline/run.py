"""A request table as the arrays that stages work on, and the intervals between its timestamps."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from ..core.derived import first_chunk_tokens
from ..core.percentiles import token_gaps
from ..core.stats import Array, t_density
from ..core.table import Unit, all_cached, is_outlier, start_times, unit_of
from .queues import in_flight, untouched

PREFILL_WORKER = "prefill worker"
DECODE_WORKER = "decode worker"
PAIR = "pair"
UNNAMED = "unnamed"
_USUAL_STEP_S = 0.025  # for a file that has no output lengths to show it
_STEPS_TO_AVERAGE = 16  # a shorter reply says little about its worker's step
_STEPS_TO_REACT = 2.5  # the step in progress and the request's own, with a margin


@dataclass(frozen=True)
class Run:
    """Arrays with one element per request. Times are seconds from the first request; NaN if missing or an outlier's."""

    position: Array  # in the table
    offloaded: Array
    received: Array
    sent: Array
    prefill_start: Array
    prefill_done: Array
    handed: Array  # to the decode worker
    copy_start: Array
    copy_end: Array
    first: Array  # when its first token was made
    held_s: Array  # from then until the first chunk was sent
    done: Array
    size: Array
    uncached: Array
    output: Array
    step_s: Array
    typical_gap_s: Array  # the median between its tokens, as `longest_gap_s` is the largest
    longest_gap_s: Array
    workers: dict[str, Array]  # for each role, indices into `names`
    names: dict[str, list[str]]
    unit: Unit

    @classmethod
    def of(cls, requests: pd.DataFrame) -> Self:
        """Return the arrays of a request table."""
        origin = pd.Series(start_times(requests)).min()
        outlier = is_outlier(requests)

        def stamp(name: str) -> Array:
            if name not in requests:
                return np.broadcast_to(np.nan, len(requests))
            return np.where(outlier, np.nan, requests[name].to_numpy(float) - origin)

        tpot_s = requests["tpot_s"]
        first_chunk_s = tpot_s * (first_chunk_tokens(requests) - 1)
        held_s = np.minimum(_or_zero(first_chunk_s), _or_zero(requests["ttft_s"]))
        prefill_done = stamp("t_prefill_done")
        unit = unit_of(requests)
        size = _or_zero(requests[unit.column])
        cached = 0 if all_cached(requests) else _or_zero(requests["cache_hit"])
        workers, names = _workers(requests)
        typical_gap_s, longest_gap_s = token_gaps(requests)
        return cls(
            position=np.arange(len(requests), dtype=np.int32),
            offloaded=requests["offloaded"].to_numpy(bool),
            received=stamp("t_proxy_recv"),
            sent=stamp("t_prefill_sent"),
            prefill_start=stamp("t_prefill_start"),
            prefill_done=prefill_done,
            handed=np.fmax(stamp("t_decode_sent"), prefill_done) if "t_decode_sent" in requests else prefill_done,
            copy_start=stamp("t_copy_start"),
            copy_end=stamp("t_copy_end"),
            first=stamp("t_first_token") - held_s,
            held_s=held_s,
            done=stamp("t_done"),
            size=size,
            uncached=size - cached,
            output=_or_zero(requests["output_length"]),
            step_s=_step_times(tpot_s.mask(outlier), requests["output_length"] - 1),
            typical_gap_s=typical_gap_s,
            longest_gap_s=longest_gap_s,
            workers=workers,
            names=names,
            unit=unit,
        )

    def __len__(self) -> int:
        return len(self.position)

    def take(self, rows: Array) -> "Run":
        """Return the requests at these indices."""
        if len(rows) == len(self) and (np.diff(rows) > 0).all():
            return self
        return _Subset(self, rows)

    def with_arrays(self, **arrays: Array) -> "Run":
        """Return the same requests with these arrays in place of their own."""
        values: dict[str, Any] = self._values() | arrays
        return Run(**values)

    def _values(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def workers_of(self, role: str | None) -> Array:
        """Return a label for each request's worker in this role. With no role, all share one."""
        return self.workers[role] if role else np.zeros(len(self), int)

    @property
    def prefill_terms(self) -> Array:
        """The columns that prefill's cost is linear in: tokens, pairs of a token and an earlier one, and prompts."""
        pairs = self.uncached * (self.size - self.uncached / 2)
        return np.column_stack([self.uncached, pairs, np.ones(len(self))])

    def named(self, role: str) -> list[str]:
        """Return the workers that the run names in this role, in the order of their `numbers`."""
        return sorted(name for name in self.names[role] if name != UNNAMED)

    def numbers(self, role: str) -> Array:
        """Return each request's worker as an index into `named`, or -1 if it has no name."""
        number_of_code: Array = pd.Index(self.named(role)).get_indexer(pd.Index(self.names[role]))
        numbers: Array = number_of_code[self.workers[role]]
        return numbers

    @cached_property
    def all_ended(self) -> "Run":
        """The same requests, of which those without an end leave at their first token."""
        return self.with_arrays(done=np.fmax(self.done, self.first))

    @cached_property
    def roles(self) -> list[str]:
        """The roles in which these requests had more than one named worker."""
        named = [role for role in (DECODE_WORKER, PREFILL_WORKER) if len(self) and np.ptp(self.workers[role])]
        return [*named, PAIR] if len(named) == 2 else named


class _Subset(Run):
    """Some of a run's requests. Each array is copied when it is first read, since a stage reads few of them."""

    _whole: Run
    _rows: Array

    def __init__(self, whole: Run, rows: Array) -> None:
        vars(self).update(_whole=whole, _rows=rows.astype(np.int32), names=whole.names, unit=whole.unit)

    def __getattr__(self, name: str) -> Any:
        if name not in Run.__dataclass_fields__:
            raise AttributeError(name)
        whole = getattr(self._whole, name)
        if name == "workers":
            vars(self)[name] = {role: codes[self._rows] for role, codes in whole.items()}
        else:
            vars(self)[name] = _take(whole, self._rows)
        return vars(self)[name]

    def __len__(self) -> int:
        return len(self._rows)

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave the whole run behind when another process gets this one."""
        return Run, tuple(self._values().values())

    def take(self, rows: Array) -> Run:
        return self._whole.take(self._rows[rows])


def _take(values: Array, rows: Array) -> Array:
    """Return the values at these indices. One value that is broadcast over a run stays so, and takes no memory."""
    is_broadcast = values.strides == (0,) and len(values) > 0
    return np.broadcast_to(values[0], len(rows)) if is_broadcast else values[rows]


def _or_zero(column: "pd.Series[float]") -> Array:
    """Return a column with zero for what is missing. If nothing is, the table's own memory is used."""
    return (column.fillna(0) if column.hasnans else column).to_numpy(float)


def _workers(requests: pd.DataFrame) -> tuple[dict[str, Array], dict[str, list[str]]]:
    """Return for each role a code for every request's worker, and the name of each code."""
    codes: dict[str, Array] = {}
    names: dict[str, list[str]] = {}
    for role, column in ((PREFILL_WORKER, "prefill_worker"), (DECODE_WORKER, "decode_worker")):
        codes[role], found = requests[column].factorize(use_na_sentinel=False)
        names[role] = [UNNAMED if pd.isna(name) else str(name) for name in found]
    count = len(names[DECODE_WORKER])
    codes[PAIR], pairs = pd.factorize(codes[PREFILL_WORKER] * count + codes[DECODE_WORKER])
    names[PAIR] = [f"{names[PREFILL_WORKER][pair // count]} to {names[DECODE_WORKER][pair % count]}" for pair in pairs]
    return {role: each.astype(np.int32) for role, each in codes.items()}, names


def _step_times(tpot_s: "pd.Series[float]", steps: "pd.Series[float]") -> Array:
    """Return each request's TPOT, or a neighbour's if its reply is short, or 0 if none is known."""
    long_enough = steps >= min(_STEPS_TO_AVERAGE, max(steps.max(), 1))
    return tpot_s.where(long_enough).ffill().bfill().fillna(0).to_numpy(float)


@dataclass(frozen=True)
class Interval:
    """The time between two timestamps, for the requests that passed through it, in order of `start`.

    `opens` and `closes` say which timestamps bound it. Only the `scored` requests are explained. The
    others are there because they got in the way, as did the colocated ones, which are `in_place`.
    """

    opens: Literal["sent", "handed", "copy_start", "copy_end"]
    closes: Literal["prefill_done", "copy_start", "copy_end", "first"]
    rows: Run
    start: Array
    end: Array
    scored: Array
    in_place: Run
    timed: bool = True  # False for a file with durations only: every request starts at zero
    may_poll: bool = True

    @property
    def is_prefill(self) -> bool:
        return self.opens == "sent"

    @property
    def is_wait(self) -> bool:
        """Whether it lies before or after a timed transfer, where a request has next to no cost of its own."""
        return self.closes == "copy_start" or self.opens == "copy_end"

    @property
    def holds_copy(self) -> bool:
        return not self.is_prefill and not self.is_wait

    @property
    def runs_past_copy(self) -> bool:
        """Whether no timestamp separates the transfer from the waits that follow it."""
        return self.holds_copy and self.closes == "first"

    @property
    def known_as(self) -> str | None:
        """The part that this interval is by its timestamps alone, unless a stage shows otherwise."""
        if self.opens == "copy_end":
            return "worker_wait"
        return "copy" if (self.opens, self.closes) == ("copy_start", "copy_end") else None

    @property
    def shows_decoding(self) -> bool:
        """Whether any request has an end that follows its first token."""
        return bool((self.rows.done > self.rows.first).any())

    @cached_property
    def duration(self) -> Array:
        duration: Array = self.end - self.start
        return duration

    @cached_property
    def done(self) -> Array:
        """When each request left its decode worker."""
        return self.rows.done if (self.rows.done >= self.end).all() else np.asarray(np.fmax(self.rows.done, self.end))

    @cached_property
    def reaction_s(self) -> Array:
        """How long after its release a request may still end."""
        usual_s = float(np.median(self.duration))
        step_s = self.rows.step_s
        if not step_s.any():
            step_s = np.full(len(step_s), min(_USUAL_STEP_S, usual_s / 50))
        jitter_s = max(0.003 * usual_s, 1e-6)
        reaction: Array = _STEPS_TO_REACT * step_s + jitter_s
        return reaction

    @cached_property
    def worker_busy(self) -> Array:
        """Whether each request's worker was decoding others as it came."""
        worker = self.rows.workers[DECODE_WORKER]
        first = np.r_[np.fmax(self.rows.first, self.end), self.in_place.first]
        done = np.r_[self.done, self.in_place.done]
        came = np.maximum(self.start, self.end - self.rows.step_s)
        return in_flight(first, done, np.r_[worker, self.in_place.workers[DECODE_WORKER]], came, worker) > 0

    @cached_property
    def met_nobody(self) -> Array:
        """Whether each request had its prefill worker to itself from start to end."""
        return untouched(self.start, self.end, self.rows.workers[PREFILL_WORKER]) & self.timed

    @cached_property
    def outlier_density(self) -> Array:
        """A broad log-t density of the durations. It ignores the requests, so it is the same for every model."""
        duration = self.duration + 0.01 * self.duration.mean() + 1e-7
        logs = np.log(duration)
        spread = max(float(logs[self.scored].std()), 0.7)
        density: Array = t_density((logs - logs[self.scored].mean()) / spread) / (spread * duration)
        return density

    def around(self, targets: Array) -> Self:
        """Return the interval in which only the rows `targets` are scored, with all the requests that they can meet."""
        starts = self.start[targets]
        latest_end = np.r_[-np.inf, np.maximum.accumulate(self.end[targets])]

        def overlapping(since: Array, until: Array) -> Array:
            return np.flatnonzero(latest_end[starts.searchsorted(until, "right")] >= since)

        rows = overlapping(self.start, self.done)
        return replace(
            self,
            rows=self.rows.take(rows),
            start=self.start[rows],
            end=self.end[rows],
            scored=np.isin(rows, targets),
            in_place=self.in_place.take(overlapping(self.in_place.received, self.in_place.done)),
        )


def kv_intervals(run: Run, scored: Array) -> list[Interval]:
    """Return KV time, cut at each timestamp of the transfer that most of the `scored` requests have."""
    cuts = [name for name in ("copy_start", "copy_end") if np.isfinite(getattr(run, name)[scored]).mean() > 0.5]
    return [
        interval_of(run, opens, closes, getattr(run, opens), getattr(run, closes), run.offloaded, scored)
        for opens, closes in pairwise(["handed", *cuts, "first"])
    ]


def interval_of(run: Run, opens: Any, closes: Any, start: Array, end: Array, passing: Array, scored: Array) -> Interval:
    """Return the interval of the `passing` requests. Those that never reached its end were still in the way."""
    scored = scored & (end >= start)
    if closes == "first":
        end = np.where(np.isnan(end), run.done, end)
    if scored.any():
        last = end[scored].max()
        longest_s = (end - start)[scored].max()
        still_there = np.isnan(end) & np.isnan(run.first) & (start > last - longest_s)  # as the dump was taken
        end = np.where(still_there, last, end)
    rows = np.flatnonzero(passing & (end >= start))
    rows = rows[start[rows].argsort(kind="stable")]
    in_place = run.all_ended.take(np.flatnonzero(~passing & (run.first >= run.received)))
    return Interval(opens, closes, run.take(rows), start[rows], end[rows], scored[rows], in_place)
