"""Waits in a fleet whose workers are not named, found by coincidences in time.

A transfer that waited for a busy worker ends just after *some* in-place prefill does. One that waited for memory ends
its own cost after *some* request is done, and one that queued for a link its own cost after *some* other transfer. The
delayed transfers are fitted, by EM, as a mixture of these and of chance, whose rate shifted timestamps give. A shared
link leaves no such mark. It shows as a delay in proportion to size, which grows with the traffic nearby.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from ..core.stats import Array, Estimate, alike, jackknife, line, rank_correlation
from ..core.words import percent
from .causes import HIDDEN_MEMORY_WAIT
from .fleet import Transfers, memory_share
from .link import Transfer
from .regression import Fit
from .run import DECODE_WORKER, Interval, Run
from .stage import Stage
from .thresholds import MIN_REQUESTS, SMALL_SAMPLE, WORTH_NAMING

_EVIDENCE = 9.0  # in log-likelihood over chance: about four standard errors, since several windows are tried
_MOSTLY = 0.85  # of the delay, beyond which the rest is within this estimate's error
_LAGS_S = np.geomspace(0.002, 0.25, 8)
_SHIFTS, _NEIGHBOURS = np.array([-3.5, -2.5, -1.5, 1.5, 2.5, 3.5]), 10
_PARTS = {"worker_stall": "worker_wait", "decode_memory": "memory_wait"}
_MARKS = {
    "worker_stall": "just after a colocated prefill",
    "decode_memory": "as if released by a finished request",
    "serial_link": "one transfer time after another",
}


@dataclass(frozen=True)
class UnnamedWait(Stage):
    """`of_rest` is each request's share of what the stages before this one left unexplained."""

    last_resort = True

    kind: str
    marked: float  # the share of the delayed transfers that bear its mark, beyond chance
    of_rest: Array = field(compare=False, repr=False)

    @property
    def part(self) -> str:
        return _PARTS.get(self.kind, "link_wait")

    @property
    def cause(self) -> str:
        return self.kind

    def explained_s(self, interval: Interval, unexplained: Array) -> Array:
        explained: Array = unexplained * self.of_rest
        return explained

    def numbers(self, run: Run) -> dict[str, Any]:
        return {"coincide": self.marked}

    def mechanism(self, run: Run) -> str:
        if self.kind == "shared_link":
            return "delays grow with size and with nearby traffic, as on a shared link"
        if np.isnan(self.marked):
            return "delays grow with the decode time of earlier requests"
        return f"{percent(self.marked)} of delayed transfers end {_MARKS[self.kind]}"

    def caveats(self, run: Run) -> dict[str, str]:
        found = {"unnamed_workers": "Without worker names, the shares are rough. Log decode_worker."}
        if self.kind == "serial_link":
            found["hidden_memory_wait"] = HIDDEN_MEMORY_WAIT
        return found


class _Mark(NamedTuple):
    """A cause, and for each delayed transfer the likelihood of its end under that cause, over chance."""

    cause: str
    after_copy: bool
    ratio: Array


def unnamed_waits(fit: Fit, service_s: Array, rest_s: Array) -> list[UnnamedWait]:
    """In the order in which they take their share of `rest_s`: those after the transfer first."""
    interval = fit.interval
    delayed = interval.scored & (rest_s > 0.3 * service_s) & (rest_s > 0)
    if interval.is_prefill or interval.known_as == "copy" or interval.rows.named(DECODE_WORKER):
        return []
    if delayed.sum() < MIN_REQUESTS or rest_s[interval.scored].sum() < WORTH_NAMING * interval.duration.sum():
        return []
    marks = _supported(list(_marks(fit, service_s, delayed)))
    weights = _mixture([mark.ratio for mark in marks], int(delayed.sum()))[0]
    blame = np.zeros((len(weights), len(rest_s)))
    blame[:, delayed] = weights
    found, left_s, open_rows = [], rest_s * interval.scored + 1e-12, interval.scored.astype(float)

    def take(cause: str, marked: float, of_rest: Array | float, *, after_copy: bool = False) -> None:
        found.append(UnnamedWait(cause, marked, np.broadcast_to(of_rest, left_s.shape), after_copy=after_copy))
        left_s[:] = left_s * (1 - of_rest) + 1e-12

    before: dict[str, Array] = {}
    for mark, blamed in zip(marks, blame[1:], strict=True):
        if mark.after_copy:
            of_rest = _after_copy(left_s, blamed, open_rows, _longest_s(interval, mark.cause))
            take(mark.cause, blamed[delayed].mean(), of_rest, after_copy=True)
            open_rows = np.maximum(open_rows - blamed, 1e-9)
        else:
            before[mark.cause] = blamed
    if share := _memory_before_copy(fit, service_s, left_s, open_rows * delayed, marks, before.get("decode_memory")):
        take("decode_memory", before["decode_memory"][delayed].mean() if "decode_memory" in before else np.nan, share)
    if "serial_link" in before:
        take("serial_link", before["serial_link"][delayed].mean(), 1.0)
    if interval.holds_copy and (share := _proportional(fit, service_s, left_s, open_rows > 0.5)):
        take("shared_link", np.nan, share)
    return found


def _after_copy(left_s: Array, blamed: Array, open_rows: Array, longest_s: float) -> Array:
    """Whether a transfer ends up blocked says nothing of its earlier waits, so the others show what those are.

    One that is no longer open, as it bears a later mark, lost as much here as the open ones did.
    """
    others = np.maximum(open_rows - blamed, 1e-9)
    theirs_s = np.average(left_s, weights=blamed)
    of_rest = blamed * np.clip(theirs_s - np.average(left_s, weights=others), 0, longest_s) / theirs_s
    share: Array = of_rest + (1 - open_rows) * (of_rest @ left_s) / (open_rows @ left_s)
    return np.minimum(share, 1)


def _longest_s(interval: Interval, cause: str) -> float:
    """A bound on the mean wait. The requests that keep a worker busy wait for it too, and show for how long."""
    took_s = interval.in_place.first - interval.in_place.received
    return float(np.nanmax(took_s)) if cause == "worker_stall" and np.isfinite(took_s).any() else np.inf


def _memory_before_copy(
    fit: Fit, service_s: Array, left_s: Array, open_rows: Array, marks: list[_Mark], blamed: Array | None
) -> float:
    """The share of `left_s`. `blamed` has the transfers that bear its mark, if that is more than chance."""
    interval, share = fit.interval, 0.0
    causes = {mark.cause for mark in marks}
    if blamed is not None:
        # One that bears the mark waited for nothing after this, so it shows how long the others waited here.
        share = np.average(left_s, weights=blamed) / np.average(left_s, weights=open_rows)
        share = 1.0 if share > _MOSTLY else share
    serial, rows = "serial_link" in causes, interval.scored & (interval.rows.done > interval.end) & (service_s > 0)
    settled = "decode_memory" in causes and (blamed is None or not serial)
    if settled or not interval.holds_copy or rows.sum() < SMALL_SAMPLE or left_s.sum() < service_s[rows].sum() / 2:
        return share
    columns = interval.start, interval.end, interval.rows.done, service_s, interval.rows.size + interval.rows.output
    transfers = Transfers(*(column[rows] for column in columns))
    of_delay, shown = memory_share(transfers, fit.model.server.fixed_s, serial=serial) or (0.0, False)
    if shown or (share and of_delay):
        return min(of_delay * transfers.delay_s.sum() / left_s[rows].sum(), 1)
    return share


def _marks(fit: Fit, service_s: Array, delayed: Array) -> Iterator[_Mark]:
    """Each cause in the window that fits it best. Those after the transfer come first, the latest of them leading."""
    interval, end = fit.interval, fit.interval.end[delayed]
    done = np.r_[interval.rows.done, interval.in_place.done]
    just_after = [(end - lag_s, end + 1e-6) for lag_s in _LAGS_S]
    if interval.closes == "first":
        yield _best("worker_stall", True, interval.in_place.first, just_after)
    yield _best("decode_memory", interval.closes == "first", done, just_after)
    if interval.holds_copy:
        cost_s, setup_s = service_s[delayed], fit.model.server.fixed_s
        windows = [
            (end - cost_s * (scale + width) + early_s, np.minimum(end - cost_s * (scale - width) + early_s, end - 1e-6))
            for scale, width, early_s in product((1, 1.15, 1.3) if fit.poor else (1,), (0.05, 0.1, 0.2), (0, setup_s))
        ]
        yield _best("decode_memory", False, done, windows)
        yield _best("serial_link", False, interval.end, windows, own=end)
    elif interval.closes == "copy_start":
        yield _best("serial_link", False, interval.rows.copy_end, just_after)


def _best(
    cause: str, after_copy: bool, events: Array, windows: Iterable[tuple[Array, Array]], own: Array | None = None
) -> _Mark:
    events = np.sort(events[np.isfinite(events)])
    ratios = [_over_chance(events, since, until, own) for since, until in windows]
    return _Mark(cause, after_copy, max(ratios, key=lambda ratio: _mixture([ratio], len(ratio))[1]))


def _over_chance(events: Array, since: Array, until: Array, own: Array | None) -> Array:
    """The events in each window, over the number that windows beside it and the rate nearby lead one to expect."""
    if len(events) <= 2 * _NEIGHBOURS:
        return np.ones(len(since))
    width = np.maximum(until - since, 1e-9)

    def count(shift: Array | float) -> Array:
        inside: Array = events.searchsorted(until + shift) - events.searchsorted(since + shift)
        return np.maximum(inside - (0 if own is None else (since + shift <= own) & (own < until + shift)), 0)

    at = np.clip(events.searchsorted(until), _NEIGHBOURS, len(events) - 1 - _NEIGHBOURS)
    expected = width * 2 * _NEIGHBOURS / np.maximum(events[at + _NEIGHBOURS] - events[at - _NEIGHBOURS], width)
    beside = np.mean([count(shift * width).sum() for shift in _SHIFTS])
    ratio: Array = count(0) / (expected * max(beside / expected.sum(), 1))
    return ratio


def _mixture(ratios: list[Array], count: int) -> tuple[Array, float]:
    """Each transfer's posterior for chance and for each mark, a row each, and the log-likelihood over chance alone."""
    likelihood = np.array([np.ones(count), *ratios])
    shares = np.full((len(likelihood), 1), 1 / len(likelihood))
    for _ in range(40):
        total = (shares * likelihood).sum(axis=0)
        posterior = shares * likelihood / total
        shares = np.maximum(posterior.mean(axis=1, keepdims=True), 1e-9)
    return posterior, float(np.log(total).sum())


def _supported(marks: list[_Mark]) -> list[_Mark]:
    """Without those that the mixture does about as well without, the weakest going first."""

    def score(chosen: list[_Mark]) -> float:
        return _mixture([mark.ratio for mark in chosen], count)[1]

    count = len(marks[0].ratio)
    while marks:
        fewer = max(([*marks[:at], *marks[at + 1 :]] for at in range(len(marks))), key=score)
        if score(marks) - score(fewer) > _EVIDENCE:
            break
        marks = fewer
    return marks


def _proportional(fit: Fit, service_s: Array, left_s: Array, rows: Array) -> float:
    """The share of the delay that goes with a transfer's size, if it also goes with the traffic nearby."""
    server, run = fit.model.server, fit.interval.rows
    size, delay_s = (run.uncached if isinstance(server, Transfer) and server.uncached else run.size)[rows], left_s[rows]
    if rows.sum() < 2 * MIN_REQUESTS or alike(size) or delay_s.sum() < WORTH_NAMING * service_s[rows].sum():
        return 0.0
    if not crowding(fit, fit.interval.scored).value > max(0.15, 3.5 / np.sqrt(fit.n)):
        return 0.0
    share = np.nan_to_num(line(size, delay_s)[1]) * size.mean() / delay_s.mean()
    error = delay_s.std() / delay_s.mean() / (size.std() / size.mean()) / np.sqrt(rows.sum())
    return 0.0 if share < max(3 * error, 0.5) else 1.0 if share > 1 - 2 * error else float(share)


def crowding(fit: Fit, rows: Array) -> Estimate:
    """Rank correlation of a transfer's slowness with the size of the others that start near it.

    Counting the transfers that it overlaps would be biased: a slow one overlaps more.
    """
    interval, size = fit.interval, fit.interval.rows.size
    window_s, total = 2 * np.median(interval.duration[interval.scored]), np.r_[0, size.cumsum()]
    nearby = (
        total[interval.start.searchsorted(interval.start + window_s)]
        - total[interval.start.searchsorted(interval.start - window_s)]
    )
    return jackknife(rank_correlation, (nearby - size)[rows], fit.ratio[rows])[0].clipped(-1, 1)
