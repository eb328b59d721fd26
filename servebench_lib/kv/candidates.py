"""Each cause as a quantity that should be a straight line in size, fitted to a timeline."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ..stats import Array
from . import links
from .scoring import Fit, clearly_better, fit_line, log_ratio, rough_loss

SLOW_FACTOR = 1.25  # a smaller difference between workers is not worth naming
_MAX_WORKERS = 64
_LINK_TIMES = {"shared_link": links.fair_share_time, "serial_link": links.turn_time}


@dataclass(frozen=True)
class Candidate:
    cause: str
    fit: Fit
    basis: str = "size"  # or "uncached", when cached prefixes do not travel
    searched: int = 0  # parameters that were tried until they fitted
    link_per: str | None = None  # the timeline column whose values each have a link
    delay_s: float = 0.0  # setup that does not occupy the link or the memory
    slope_per: str | None = None  # the timeline column whose values each have a slope
    slope_names: tuple[str, ...] = ()
    block: float | None = None
    capacity: float | None = None
    holds_output: bool = False
    holds_in_place: bool = False

    @property
    def penalty(self) -> float:
        return (self.searched + len(self.fit.slopes) / 2) * math.log(len(self.fit.time))

    @property
    def cost(self) -> float:
        return float(self.fit.loss.sum()) + self.penalty

    @property
    def complexity(self) -> tuple[int, bool]:
        effects = (self.cause not in ("size", "slow_worker")) + (self.slope_per is not None)
        return effects, self.basis != "size"

    @property
    def has_slow_worker(self) -> bool:
        return bool(self.fit.slopes.max() > SLOW_FACTOR * self.fit.slopes.min())

    def beats(self, other: "Candidate") -> bool:
        return clearly_better(self.fit, other.fit, self.penalty - other.penalty)

    def holders(self, timeline: pd.DataFrame) -> tuple[pd.DataFrame, Array]:
        """The rows that take decode memory in this model, and how much each takes."""
        rows = timeline if self.holds_in_place else timeline[timeline["moving"]]
        return rows, (rows["size"] + rows["output"] * self.holds_output).to_numpy()


def labels(rows: pd.DataFrame, column: str | None) -> Array:
    return rows[column].factorize()[0] if column else np.zeros(len(rows), int)


def all_candidates(timeline: pd.DataFrame) -> list[Candidate]:
    """The first is plain `size`."""
    moving, scored = timeline[timeline["moving"]], timeline[timeline["scored"]]
    scopes = [c for c in ("decode_worker", "prefill_worker") if moving[c].nunique() > 1]
    scopes += ["pair"] if len(scopes) == 2 else []
    duration = (scored["end"] - scored["start"]).to_numpy()
    found = []
    for basis in ("size", "uncached") if scored["uncached"].ne(scored["size"]).any() else ("size",):
        size = Candidate("size", fit_line(duration, scored[basis].to_numpy()), basis)
        plain = [size]
        for cause in _LINK_TIMES:
            plain += [_link(cause, moving, size, scope) for scope in (None, *scopes)]
        if (timeline["done"] > timeline["first"]).any():
            plain += sorted(_memory(timeline, size), key=lambda c: c.cost)[:1]
        found += plain
        for candidate in {c.cause: c for c in sorted(plain, key=lambda c: -c.cost)}.values():
            found += [c for scope in scopes for c in _worker_slopes(candidate, scored, scope)]
    return found


def _search(loss: Callable[[float], float], grid: Array, rounds: int = 2) -> float:
    """The grid's best value, looking again between its neighbours; the middle one of a tie."""
    for _ in range(rounds + 1):
        losses = np.array([loss(value) for value in grid])
        ties = np.flatnonzero(losses <= losses.min() + 1e-12)
        at = ties[len(ties) // 2]
        best = float(grid[at])
        grid = np.r_[
            np.linspace(grid[max(at - 1, 0)], best, 4)[:-1], np.linspace(best, grid[min(at + 1, len(grid) - 1)], 4)
        ]
    return best


def _with_delay(model: Candidate, alone: Callable[[float], Array]) -> Candidate:
    """Setup either occupies the resource, and is the line's intercept, or is a delay before it.

    `model` holds the fit of the whole durations, and `alone` gives the quantity for a delay.
    """
    sizes = model.fit.size
    delays = np.linspace(0, np.quantile(model.fit.time, 0.05), 10, endpoint=False)
    delay_s = _search(lambda delay: rough_loss(alone(delay), sizes), delays)
    options = [replace(model, fit=fit_line(alone(d) + d, sizes), delay_s=d) for d in (0, delay_s)]
    return min(options, key=lambda option: option.cost)


def _link(cause: str, moving: pd.DataFrame, size: Candidate, scope: str | None) -> Candidate:
    start, end, scored = (moving[name].to_numpy() for name in ("start", "end", "scored"))
    link, time_alone = labels(moving, scope), _LINK_TIMES[cause]
    model = replace(size, cause=cause, searched=int(bool(scope)), link_per=scope)
    return _with_delay(model, lambda d: time_alone(np.minimum(start + d, end), end, link)[scored])


def _memory(timeline: pd.DataFrame, size: Candidate) -> Iterator[Candidate]:
    """Engines differ in whether output tokens and requests served in place share the pool."""
    for in_place in (False, True)[: 1 + (not timeline["moving"].all())]:
        for output in (False, True)[: 1 + bool(timeline["output"].any())]:
            model = replace(size, cause="decode_memory", holds_output=output, holds_in_place=in_place)
            yield from _with_capacity(replace(model, searched=1 + in_place), timeline)


def _with_capacity(model: Candidate, timeline: pd.DataFrame) -> Iterator[Candidate]:
    rows, tokens = model.holders(timeline)
    start, end, first, done, scored = (rows[name].to_numpy() for name in ("start", "end", "first", "done", "scored"))
    worker = labels(rows, "decode_worker")
    admitted = links.admission_times(start, done, tokens, worker)
    if admitted is None:
        return
    least, most = (links.peak_held(since, done, tokens, worker) for since in (first, start))
    # Start a little low: a stamp that is late by a step makes two holders seem to overlap.
    grid = least * np.r_[0.7:1:0.05, 1 + np.geomspace(1e-3, max(most / least - 1, 0.01), 24)]
    sizes = model.fit.size
    capacity = _search(lambda c: rough_loss((end - admitted(c))[scored], sizes), grid)
    granted = admitted(capacity)
    yield _with_delay(replace(model, capacity=capacity), lambda d: (end - np.maximum(granted, start + d))[scored])


def _worker_slopes(base: Candidate, scored: pd.DataFrame, scope: str) -> Iterator[Candidate]:
    counts = scored[scope].value_counts()
    named = counts.index[counts >= 3][:_MAX_WORKERS]
    if len(named) < 2:
        return
    # Workers with too few transfers for a slope of their own go with the busiest one.
    group = np.maximum(named.get_indexer(pd.Index(scored[scope])), 0)
    fit = fit_line(base.fit.time, base.fit.size, group)
    cause = "slow_worker" if base.cause == "size" else base.cause
    yield replace(base, cause=cause, fit=fit, slope_per=scope, slope_names=tuple(named))


def with_blocks(base: Candidate) -> tuple[Candidate | None, float | None]:
    """The best stepped form of a model, and the block size above which steps are ruled out."""
    fit = base.fit
    span, top = float(np.ptp(fit.size)), float(fit.size.max())
    if span < top / 20:
        return None, None
    round_sizes = np.outer([1, 1.5], 2.0 ** np.arange(4, 40)).ravel()
    round_sizes = np.r_[round_sizes, np.outer([1, 2, 2.5, 3, 4, 5, 6, 8], 10.0 ** np.arange(2, 11)).ravel()]
    round_sizes = np.sort(round_sizes[(round_sizes > top / 512) & (round_sizes < span)])
    any_sizes = top / np.arange(top / span, 64, 1 / 16)
    smooth = log_ratio(fit.time, fit.predicted)
    limit = 3 * fit.scatter + np.abs(np.median(smooth))
    per_unit = fit.slopes[fit.group] / fit.predicted

    def misfit(block: float) -> float:
        padding = -fit.size % block
        return float(np.clip(smooth - per_unit * (padding - padding.mean()), -limit, limit).var())

    def stepped(block: float, searched: int) -> Candidate:
        rounded = fit_line(fit.time, np.ceil(fit.size / block) * block, fit.group)
        cause = "blocks" if base.cause == "size" else base.cause
        return replace(base, cause=cause, fit=rounded, block=block, searched=base.searched + searched)

    misfits = np.array([misfit(block) for block in round_sizes])
    best = min(
        stepped(float(round_sizes[misfits.argmin()]), 1) if len(misfits) else base,
        stepped(round(_search(misfit, any_sizes, rounds=3)) or 1, 2),
        key=lambda candidate: candidate.cost,
    )
    unstepped = np.clip(smooth, -limit, limit).var() + 1e-12
    rejected = len(smooth) / 2 * np.log((misfits + 1e-12) / unstepped) > 3
    above = round_sizes[np.logical_and.accumulate(rejected[::-1])[::-1]]
    return best, float(above[0]) if len(above) and above[0] < span / 2 else None
