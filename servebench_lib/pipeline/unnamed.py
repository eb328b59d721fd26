"""Waits in a fleet whose workers are not named, found by coincidences in time.

A transfer that waited for a busy worker ends just after *some* colocated prefill does. One that waited for memory ends
its own cost after *some* request is done, and one that queued for a link its own cost after *some* other transfer. The
delayed transfers are fitted, by EM, as a mixture of these and of chance, whose rate shifted timestamps give. A shared
link leaves no such mark. It shows as a delay in proportion to size, which grows with the traffic nearby.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from ..core.errors import Option
from ..core.stats import Array, Estimate, alike, jackknife, line, rank_correlation
from ..core.words import percent
from .causes import CAUSES, HIDDEN_MEMORY_WAIT
from .fleet import Transfers, memory_wait
from .link import Transfer
from .regression import Fit
from .run import DECODE_WORKER, Interval, Run
from .stage import Stage
from .thresholds import MIN_REQUESTS, SMALL_SAMPLE, WORTH_NAMING

_DELAYED = 0.3  # the least unexplained time of a delayed transfer, as a share of its cost
_EVIDENCE = 9.0  # in log-likelihood over chance: about four standard errors, since several windows are tried
_MOSTLY = 0.85  # of the delay, beyond which the rest is within this estimate's error
_LAGS_S = np.geomspace(0.002, 0.25, 8)
_SHIFTS = (-3.5, -2.5, -1.5, 1.5, 2.5, 3.5)  # in widths, of the windows that show how many events chance gives
_NEIGHBOURS = 10  # events on either side, which give the rate nearby
_EM_ROUNDS = 40
_MARKS = {
    "worker_stall": "just after a colocated prefill",
    "decode_memory": "as if released by a finished request",
    "serial_link": "one transfer time after another",
}
_Window = tuple[Array, Array]  # its start and its end, for each delayed transfer


@dataclass(frozen=True)
class UnnamedWait(Stage):
    """A wait that coincidences show. `of_rest` is its share of what earlier stages left unexplained of each request."""

    last_resort = True

    kind: str
    marked: float  # the share of the delayed transfers that bear its mark, beyond chance
    of_rest: Array | float = field(compare=False, repr=False)

    @property
    def part(self) -> str:
        return CAUSES[self.kind].part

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
        remedy = f"Log decode_worker, or map it ({Option.FIELDS})."
        found = {"unnamed_workers": f"Without worker names, the shares are rough. {remedy}"}
        if self.kind == "serial_link":
            found["hidden_memory_wait"] = HIDDEN_MEMORY_WAIT
        return found


class _Mark(NamedTuple):
    """A cause, and for each delayed transfer the likelihood of its end under that cause, over chance."""

    cause: str
    after_copy: bool
    ratio: Array


def unnamed_waits(fit: Fit, service_s: Array, rest_s: Array) -> list[UnnamedWait]:
    """Return the waits in the order in which they take their share of `rest_s`: those after the transfer first."""
    interval = fit.interval
    if interval.is_prefill or interval.known_as == "copy" or interval.rows.named(DECODE_WORKER):
        return []
    delayed = interval.scored & (rest_s > _DELAYED * service_s) & (rest_s > 0)
    if delayed.sum() < MIN_REQUESTS or rest_s[interval.scored].sum() < WORTH_NAMING * interval.duration.sum():
        return []
    return _Delays(fit, service_s, rest_s, delayed).waits()


class _Delays:
    """The time that a fit leaves unexplained, as it is handed out to one wait after another.

    Attributes:
        left_s: What is still unexplained of each transfer.
        unmarked: The probability that each transfer bears no mark of a wait after it.
    """

    def __init__(self, fit: Fit, service_s: Array, rest_s: Array, delayed: Array) -> None:
        self.fit = fit
        self.interval = fit.interval
        self.service_s = service_s
        self.delayed = delayed
        self.left_s = rest_s * fit.interval.scored + 1e-12
        self.unmarked = fit.interval.scored.astype(float)
        self.found: list[UnnamedWait] = []

    def waits(self) -> list[UnnamedWait]:
        """Return the waits that the marks support, and then any shared link."""
        count = int(self.delayed.sum())
        marks = _supported(list(_marks(self.fit, self.service_s, self.delayed)), count)
        posteriors, _ = _mixture(marks, count)
        before_copy: dict[str, Array] = {}
        for mark, posterior in zip(marks, posteriors[1:], strict=True):
            blamed = np.zeros(len(self.delayed))
            blamed[self.delayed] = posterior
            if mark.after_copy:
                self._charge(mark.cause, blamed, self._share_after_copy(mark.cause, blamed), after_copy=True)
                self.unmarked = np.maximum(self.unmarked - blamed, 1e-9)
            else:
                before_copy[mark.cause] = blamed
        memory_share = self._memory_share({mark.cause for mark in marks}, before_copy.get("decode_memory"))
        if memory_share:
            self._charge("decode_memory", before_copy.get("decode_memory"), memory_share)
        if "serial_link" in before_copy:
            self._charge("serial_link", before_copy["serial_link"], 1.0)
        link_share = self._shared_link_share()
        if link_share:
            self._charge("shared_link", None, link_share)
        return self.found

    def _charge(self, cause: str, blamed: Array | None, share: Array | float, *, after_copy: bool = False) -> None:
        """Give a cause its `share` of what is left. `blamed` is each transfer's probability of bearing its mark."""
        marked = np.nan if blamed is None else blamed[self.delayed].mean()
        self.found.append(UnnamedWait(cause, marked, share, after_copy=after_copy))
        self.left_s = self.left_s * (1 - share) + 1e-12

    def _share_after_copy(self, cause: str, blamed: Array) -> Array:
        """Return each transfer's share for a wait after it, from how much longer the `blamed` took than the others.

        Whether a transfer ends up blocked says nothing of its earlier waits, so the others show what those are.
        One that bears the mark of a later wait lost as much here as the unmarked ones did.
        """
        blamed_s = np.average(self.left_s, weights=blamed)
        others_s = np.average(self.left_s, weights=np.maximum(self.unmarked - blamed, 1e-9))
        share = blamed * np.clip(blamed_s - others_s, 0, _longest_wait_s(self.interval, cause)) / blamed_s
        mean_share = (share @ self.left_s) / (self.unmarked @ self.left_s)
        capped: Array = np.minimum(share + (1 - self.unmarked) * mean_share, 1)
        return capped

    def _memory_share(self, causes: set[str], blamed: Array | None) -> float:
        """Return the share of a wait for memory before the transfer. `blamed` is None if it left no mark."""
        share = 0.0
        if blamed is not None:
            # One that bears the mark waited for nothing after this, so it shows how long the others waited here.
            all_s = np.average(self.left_s, weights=self.unmarked * self.delayed)
            share = np.average(self.left_s, weights=blamed) / all_s
            if share > _MOSTLY:
                share = 1.0
        interval = self.interval
        serial = "serial_link" in causes
        settled = "decode_memory" in causes and (blamed is None or not serial)
        rows = interval.scored & (interval.rows.done > interval.end) & (self.service_s > 0)
        little_to_go_on = rows.sum() < SMALL_SAMPLE or self.left_s.sum() < self.service_s[rows].sum() / 2
        if settled or little_to_go_on or not interval.holds_copy:
            return share
        tokens = interval.rows.size + interval.rows.output
        columns = interval.start, interval.end, interval.rows.done, self.service_s, tokens
        transfers = Transfers(*(column[rows] for column in columns))
        wait = memory_wait(transfers, self.fit.model.server.fixed_s, serial=serial)
        if wait.shown or (share and wait.share):
            return min(wait.share * transfers.delay_s.sum() / self.left_s[rows].sum(), 1)
        return share

    def _shared_link_share(self) -> float:
        """Return the share of the delay that goes with a transfer's size, if it also goes with the traffic nearby."""
        link = self.fit.model.server
        if not isinstance(link, Transfer):
            return 0.0
        rows = self.unmarked > 0.5
        size = (self.interval.rows.uncached if link.uncached else self.interval.rows.size)[rows]
        delay_s = self.left_s[rows]
        if len(size) < 2 * MIN_REQUESTS or alike(size) or delay_s.sum() < WORTH_NAMING * self.service_s[rows].sum():
            return 0.0
        if not crowding(self.fit).value > max(0.15, 3.5 / np.sqrt(self.fit.n)):
            return 0.0
        _, slope, _ = line(size, delay_s)
        share = np.nan_to_num(slope) * size.mean() / delay_s.mean()
        error = delay_s.std() / delay_s.mean() / (size.std() / size.mean()) / np.sqrt(len(size))
        if share < max(3 * error, 0.5):
            return 0.0
        return 1.0 if share > 1 - 2 * error else float(share)


def _longest_wait_s(interval: Interval, cause: str) -> float:
    """Return a bound on the mean wait. The requests that keep a worker busy wait for it too, and show for how long."""
    took_s = interval.in_place.first - interval.in_place.received
    return float(np.nanmax(took_s)) if cause == "worker_stall" and np.isfinite(took_s).any() else np.inf


def _marks(fit: Fit, service_s: Array, delayed: Array) -> Iterator[_Mark]:
    """Yield each cause in the window that fits it best. Those after the transfer come first, latest first."""
    interval = fit.interval
    end = interval.end[delayed]
    done = np.r_[interval.rows.done, interval.in_place.done]
    before_end = [(end - lag_s, end + 1e-6) for lag_s in _LAGS_S]
    if interval.closes == "first":
        yield _best_mark("worker_stall", interval.in_place.first, before_end, after_copy=True)
    yield _best_mark("decode_memory", done, before_end, after_copy=interval.closes == "first")
    if interval.holds_copy:
        around_start = list(_start_windows(fit, end, service_s[delayed]))
        yield _best_mark("decode_memory", done, around_start)
        yield _best_mark("serial_link", interval.end, around_start, own=end)
    elif interval.closes == "copy_start":
        yield _best_mark("serial_link", interval.rows.copy_end, before_end)


def _start_windows(fit: Fit, end: Array, cost_s: Array) -> Iterator[_Window]:
    """Yield the windows in which transfers that took their own cost may have started, with or without setup."""
    scales = (1, 1.15, 1.3) if fit.poor else (1,)  # a poor fit gives only the lower edge of the cost
    for scale, width, setup_s in product(scales, (0.05, 0.1, 0.2), (0, fit.model.server.fixed_s)):
        since = end - cost_s * (scale + width) + setup_s
        until = end - cost_s * (scale - width) + setup_s
        yield since, np.minimum(until, end - 1e-6)


def _best_mark(
    cause: str, events: Array, windows: list[_Window], *, after_copy: bool = False, own: Array | None = None
) -> _Mark:
    """Return the mark of these `events` in the window that fits best. A transfer's `own` event does not count."""
    events = np.sort(events[np.isfinite(events)])
    marks = [_Mark(cause, after_copy, _over_chance(events, since, until, own)) for since, until in windows]
    return max(marks, key=lambda mark: _mixture([mark], len(mark.ratio))[1])


def _over_chance(events: Array, since: Array, until: Array, own: Array | None) -> Array:
    """Return the events in each window, over the number that windows beside it and the rate nearby predict."""
    if len(events) <= 2 * _NEIGHBOURS:
        return np.ones(len(since))

    def count(shift: Array | float) -> Array:
        inside: Array = events.searchsorted(until + shift) - events.searchsorted(since + shift)
        if own is not None:
            inside -= (since + shift <= own) & (own < until + shift)
        return np.maximum(inside, 0)

    width = np.maximum(until - since, 1e-9)
    nearest = np.clip(events.searchsorted(until), _NEIGHBOURS, len(events) - 1 - _NEIGHBOURS)
    span = events[nearest + _NEIGHBOURS] - events[nearest - _NEIGHBOURS]
    expected = width * 2 * _NEIGHBOURS / np.maximum(span, width)
    beside = np.mean([count(shift * width).sum() for shift in _SHIFTS])
    ratio: Array = count(0) / (expected * max(beside / expected.sum(), 1))
    return ratio


def _mixture(marks: list[_Mark], count: int) -> tuple[Array, float]:
    """Return the transfers' posteriors, in a row for chance and one per mark, and the log-likelihood over chance."""
    likelihood = np.array([np.ones(count), *(mark.ratio for mark in marks)])
    shares = np.full((len(likelihood), 1), 1 / len(likelihood))
    for _ in range(_EM_ROUNDS):
        total = (shares * likelihood).sum(axis=0)
        posterior = shares * likelihood / total
        shares = np.maximum(posterior.mean(axis=1, keepdims=True), 1e-9)
    return posterior, float(np.log(total).sum())


def _supported(marks: list[_Mark], count: int) -> list[_Mark]:
    """Return the marks that remain after dropping, weakest first, those that the mixture does as well without."""

    def score(chosen: list[_Mark]) -> float:
        return _mixture(chosen, count)[1]

    while marks:
        fewer = max(([*marks[:at], *marks[at + 1 :]] for at in range(len(marks))), key=score)
        if score(marks) - score(fewer) > _EVIDENCE:
            break
        marks = fewer
    return marks


def crowding(fit: Fit) -> Estimate:
    """Return the rank correlation of a transfer's slowness with the size of the others that start near it.

    Counting the transfers that it overlaps would be biased: a slow one overlaps more.
    """
    interval = fit.interval
    window_s = 2 * np.median(interval.duration[interval.scored])
    first = interval.start.searchsorted(interval.start - window_s)
    last = interval.start.searchsorted(interval.start + window_s)
    size_so_far = np.r_[0, interval.rows.size.cumsum()]
    nearby = size_so_far[last] - size_so_far[first] - interval.rows.size
    return jackknife(rank_correlation, nearby[interval.scored], fit.ratio[interval.scored])[0].clipped(-1, 1)
