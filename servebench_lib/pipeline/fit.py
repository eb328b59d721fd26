"""A run's pipeline: the spans that its stamps mark off, and the model that was fitted to each."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from ..core.stats import Array
from .reading import Model, Reading, read
from .run import Run, Span
from .search import Search, search, with_stage
from .split import Split, split
from .stage import Stage
from .stages import STAGES

MIN_REQUESTS = 20
_STRETCH = 300
_STRETCH_RANKS = np.array([0.1, 0.3, 0.5, 0.7, 0.85, 0.98])  # from the calmest to the most congested
_MOST_NEIGHBOURS = 20_000


@dataclass(frozen=True)
class Fit:
    """`search` may be of a sample. `reading` and `seconds` are of all the requests that this model covers."""

    search: Search
    reading: Reading
    seconds: Split
    covers: Array  # a mask of the rows of `span`
    usual: bool = True  # False for the model of some stretches alone

    @property
    def span(self) -> Span:
        return self.reading.span

    @property
    def model(self) -> Model:
        return self.reading.model

    @property
    def waits_s(self) -> dict[Stage, Array]:
        """The seconds lost at each stage. The small cost of a handover goes with the lag that it follows."""
        own_s = self.seconds.own_s * self.span.is_wait
        return {stage: s + own_s * np.any(stage.lag(self.span)) for stage, s in self.seconds.waits.items()}


def kv_spans(run: Run, scored: Array) -> list[Span]:
    """KV time, cut at each stamp of the copy that most of the `scored` requests have."""
    inner = [
        name for name in ("copy_start", "copy_end") if 2 * np.isfinite(getattr(run, name)[scored]).sum() > scored.sum()
    ]
    return [
        span_of(run, opens, closes, getattr(run, opens), getattr(run, closes), run.offloaded, scored)
        for opens, closes in pairwise(["handed", *inner, "first"])
    ]


def span_of(run: Run, opens: Any, closes: Any, start: Array, end: Array, passing: Array, scored: Array) -> Span:
    """The span of the `passing` requests. Those that never reached its end were still in the way."""
    scored = scored & (end >= start)
    end = np.where(np.isnan(end) & (closes == "first"), run.done, end)
    if scored.any():  # one with no end that began just before the dump was taken is still there
        last, longest = end[scored].max(), (end - start)[scored].max()
        end = np.where(np.isnan(end) & np.isnan(run.first) & (start > last - longest), last, end)
    rows = np.flatnonzero(passing & (end >= start))
    rows = rows[start[rows].argsort(kind="stable")]
    in_place = run.take(np.flatnonzero(~passing & (run.first >= run.received)))
    in_place = replace(in_place, done=np.fmax(in_place.done, in_place.first))
    return Span(opens, closes, run.take(rows), start[rows], end[rows], scored[rows], in_place)


def fit(span: Span) -> list[Fit]:
    """The run's usual model, then another for any stretches that follow it badly and another well.

    Empty if the span has too few requests, or takes no time.
    """
    if span.scored.sum() < MIN_REQUESTS or not span.duration[span.scored].any():
        return []
    usual = _fit_one(span)
    odd = _badly_explained(usual)
    if len(odd) < 5 * MIN_REQUESTS:
        return [usual]
    other = _fit_one(span.around(odd))
    as_tight = other.reading.noise.scale < 1.5 * usual.reading.noise.scale + 0.03 and not other.reading.loose
    if not as_tight or other.reading.late[other.covers].sum() > usual.reading.late[odd].sum() / 3:
        return [usual]
    covers = usual.covers.copy()
    covers[odd] = False
    return [replace(usual, covers=covers), replace(other, usual=False)]


def _fit_one(span: Span) -> Fit:
    found = search(_sample(span))
    reading, model = found.best, found.best.model
    for kind in (kind for kind in STAGES if kind.last_resort):
        for stage in kind.candidates(found.best):
            model = with_stage(model, stage)
    if reading.span is not span:
        reading = read(span, model, rounds=8, noise=reading.noise)
    if server := model.server.revised(reading):
        revised = read(span, with_stage(model, server), rounds=8, noise=reading.noise)
        if revised.loss < reading.loss - 2 * np.log(reading.n):
            reading, model = revised, revised.model
    reading = replace(reading, model=model)
    return Fit(found, reading, split(reading), span.scored)


def _sample(span: Span) -> Span:
    """Runs of consecutive requests: rows picked at random would lose the overlap between them."""
    rows, most = np.flatnonzero(span.scored), _STRETCH * len(_STRETCH_RANKS)
    if len(rows) <= most:
        return span if len(span.start) <= most else span.around(rows)
    stretches = rows[: len(rows) // _STRETCH * _STRETCH].reshape(-1, _STRETCH)
    slowness = span.duration[stretches].sum(axis=1) / np.maximum(span.rows.size[stretches].sum(axis=1), 1)
    picks = np.unique(slowness.argsort()[(_STRETCH_RANKS * len(stretches)).astype(int)])
    sample = span.around(stretches[picks].ravel())
    # Under a backlog that only grows, each request meets most of the others. The first ones do not.
    return sample if len(sample.start) <= _MOST_NEIGHBOURS else span.around(rows[:most])


def _badly_explained(usual: Fit) -> Array:
    """The rows of the blocks in which far more is unexplained than in the typical one."""
    rows = np.flatnonzero(usual.covers)
    block = np.arange(len(rows)) // int(np.clip(len(rows) // 40, MIN_REQUESTS, _STRETCH))
    rest_s, total_s = (np.bincount(block, seconds[rows]) for seconds in (usual.seconds.rest_s, usual.span.duration))
    share, strays = (
        rest_s / np.maximum(total_s, 1e-12),
        np.bincount(block, usual.reading.late[rows]) / np.bincount(block),
    )
    odd = (share > 0.1 + 3 * np.median(share)) & (strays > 0.1) & usual.span.timed
    # A block at either edge also holds usual requests, so each stretch is cut back to where the strays are dense.
    late, kept = usual.reading.late[rows], [rows[:0]]
    dense = late & (np.convolve(late, np.ones(MIN_REQUESTS), "same") >= 3)
    for first, last in np.flatnonzero(np.diff(np.r_[False, odd, False])).reshape(-1, 2):
        begin, end = block.searchsorted([first, last])
        if len(inside := begin + np.flatnonzero(dense[begin:end])):
            kept.append(rows[inside[0] : inside[-1] + 1])
    return np.concatenate(kept)
