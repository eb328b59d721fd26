"""The decode worker: waits for memory, a slot, its step, its next poll or a prompt that it prefills, and stalls."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np

from ..core.stats import BLOCKS, Array, alike, line
from ..core.words import number, percent, seconds
from . import queues
from .regression import Fit
from .run import DECODE_WORKER, Interval, Run
from .stage import Stage
from .thresholds import SMALL_SAMPLE

# Capacities to try, as factors of the most that a worker held while decoding.
_MARGINS_BEFORE_COPY = (1.004, 1.04, 1.12)  # transfers in progress hold more
_MARGINS_AFTER_COPY = (1.002, 0.97)  # shared prefixes count twice in what it held
_NEARBY = (0.85, 0.95, 0.985, 0.995, 1.003, 1.008, 1.015, 1.03, 1.06, 1.12, 1.25)  # factors of the best so far
_FLAT = 2.35  # the middle 96% over the middle half: 1.92 for an even spread, and 3.04 for a normal one
_LEAST_POLLS = 20  # in a run
_BUNCHING_WINDOWS = np.array([0.003, 0.01, 0.03, 0.1])  # as shares of the median duration
_SHUFFLES = 10


@dataclass(frozen=True)
class Memory(Stage):
    """A wait for KV cache. Engines differ in whether output tokens, and colocated requests, count towards `capacity`.

    With `slots`, it is a limit on sequences instead, and each request takes one.
    """

    capacity: float
    holds_output: bool = False
    holds_in_place: bool = False
    slots: bool = False

    parameters = 1.5

    @property
    def part(self) -> str:
        return "slot_wait" if self.slots else "memory_wait"

    @property
    def cause(self) -> str:
        return "decode_slots" if self.slots else "decode_memory"

    @property
    def form(self) -> str:
        limit = "slots" if self.slots else "capacity"
        when = ", after the transfer" if self.after_copy else ""
        return f"{limit} {self.capacity:,.0f}{when}"

    @property
    def open_ended(self) -> bool:
        return self.after_copy

    @classmethod
    def candidates(cls, best: Fit) -> Iterator[Self]:
        """Yield each way of counting at its likely capacities, then the best so far at capacities nearby."""
        interval = best.interval
        if interval.is_prefill or not interval.shows_decoding:
            return
        rows = interval.rows
        outputs = (False, True) if rows.output.any() else (False,)
        colocated = (False, True) if len(interval.in_place) else (False,)
        forms = [cls(0, *holds) for holds in product(outputs, colocated)]
        # At one size a slot is just an amount of memory, and a whole fleet's memory evens out into a number of slots.
        if rows.named(DECODE_WORKER) and not alike(rows.size + rows.output):
            forms += [cls(0, holds_in_place=holds, slots=True) for holds in colocated]
        for form in forms:
            yield from form.at_likely_capacities(interval)
        for current in best.model.waits:
            if isinstance(current, cls) and not current.slots:
                yield from (replace(current, capacity=current.capacity * factor) for factor in _NEARBY)

    def at_likely_capacities(self, interval: Interval) -> Iterator[Self]:
        """Yield this form at about the most that a worker held, since one that runs short fills up."""
        worker, amount, done = self._holders(interval)
        asked = self.joined(interval.start, interval.in_place.first)
        most_asked = queues.levels_held(asked, done, worker, amount).max()
        held = self._held_by_decoding(interval)
        peak = max(held.max(), amount.max())
        usual_peak = np.quantile(held, 0.985, method="lower")  # without odd moments
        if not most_asked > usual_peak:
            return
        for after_copy in (False, True) if interval.runs_past_copy else (False,):
            margins: tuple[float, ...] = _MARGINS_AFTER_COPY if after_copy else _MARGINS_BEFORE_COPY
            if self.slots:
                margins = (1,)
            if most_asked > peak:
                yield from (replace(self, capacity=peak * margin, after_copy=after_copy) for margin in margins)
            if usual_peak < 0.95 * peak:
                yield replace(self, capacity=usual_peak * margins[0], after_copy=after_copy)

    def could_hold_up(self, interval: Interval) -> float:
        """Return how many requests filled the last slot, as each does that waited for one after its transfer."""
        if self.slots and self.after_copy:
            return float((self._held_by_decoding(interval) >= self.capacity).sum())
        return np.inf

    def blocked(self, interval: Interval, ready: Array) -> tuple[Array, Array]:
        worker, amount, done = self._holders(interval)
        asked = self.joined(interval.end if self.after_copy else ready, interval.in_place.received)
        room = queues.room_times(asked, done, worker, amount, self.capacity)[: len(ready)]
        if self.after_copy:
            # Requests that one release admits end in any order, so each counts as waiting for that release.
            worker = interval.rows.workers[DECODE_WORKER]
            waited = np.isfinite(room)
            last = queues.latest_before(room[waited], worker[waited], interval.end, worker)
            room = np.maximum(room, queues.times_at(room[waited], last))
        return np.full(len(ready), -np.inf), room

    def amounts(self, rows: Run) -> Array:
        """Return how much of the capacity each request takes."""
        amounts: Array = np.ones(len(rows)) if self.slots else rows.size + rows.output * self.holds_output
        return amounts

    def demand(self, interval: Interval) -> Array:
        """Return what each request's worker holds or has been asked for as it asks, itself included."""
        worker, amount, done = self._holders(interval)
        asked = self.joined(interval.start, interval.in_place.received)
        offsets = queues.worker_offsets(worker, done)
        order = np.r_[asked + offsets, done + offsets].argsort(kind="stable")
        levels: Array = np.r_[amount, -amount][order].cumsum()[order.argsort()]
        return levels[: len(interval.start)]

    def numbers(self, run: Run) -> dict[str, Any]:
        return {"capacity": self.capacity, "after_copy": self.after_copy, "holds_output": self.holds_output}

    def mechanism(self, run: Run) -> str:
        if self.slots:
            return f"a decode worker runs at most {self.capacity:,.0f} sequences"
        rounded = float(f"{self.capacity:.3g}")
        when = ", allocated after the transfer" if self.after_copy else ""
        return f"a decode worker's KV cache holds about {number(rounded)} {run.unit.name}{when}"

    def caveats(self, run: Run) -> dict[str, str]:
        if alike((run.size + run.output)[run.offloaded]):
            return {"slots_or_memory": "With requests of one size, a sequence limit and a full KV cache look the same."}
        return {}

    def joined(self, offloaded: Array, in_place: Array) -> Array:
        """Return the values of the offloaded requests, then those of the colocated ones if they take memory."""
        return np.concatenate([offloaded, in_place]) if self.holds_in_place else offloaded

    def _holders(self, interval: Interval) -> tuple[Array, Array, Array]:
        """Return the worker of each request that takes memory, how much it takes, and when it frees that."""
        worker = self.joined(interval.rows.workers[DECODE_WORKER], interval.in_place.workers[DECODE_WORKER])
        amount = self.joined(self.amounts(interval.rows), self.amounts(interval.in_place))
        return worker, amount, self.joined(interval.done, interval.in_place.done)

    def _held_by_decoding(self, interval: Interval) -> Array:
        """Return what a worker's decoding requests held as each one joined them."""
        worker, amount, done = self._holders(interval)
        since = self.joined(np.fmax(interval.rows.first, interval.end), interval.in_place.first)
        return queues.levels_held(since, done, worker, amount)


@dataclass(frozen=True)
class EarlySetup(Stage):
    """The part of a transfer's setup that comes before it asks for memory."""

    part = "copy"
    is_cost = True
    cause = None
    setup_s: float

    @classmethod
    def candidates(cls, best: Fit) -> Iterator[Self]:
        """Yield the difference between the service times of requests that got memory at once and those that waited."""
        stages = {type(stage): stage for stage in best.model.waits if not stage.after_copy}
        # With nothing left to do once there is room, the "setup" would be the whole transfer, made before it asks.
        if not best.interval.holds_copy or Memory not in stages or best.hides_copy:
            return
        waited = best.waits[stages[Memory]] > 0
        at_once_s = best.residual_s[best.observed & ~waited]
        after_waiting_s = best.residual_s[best.observed & waited]
        if not len(at_once_s) or not len(after_waiting_s):
            return
        so_far_s = sum(stage.setup_s for stage in stages.values() if isinstance(stage, cls))
        setup_s = so_far_s + float(np.median(at_once_s) - np.median(after_waiting_s))
        if setup_s > 0:
            yield cls(setup_s)

    def blocked(self, interval: Interval, ready: Array) -> tuple[Array, Array]:
        return ready, ready + self.setup_s

    def mechanism(self, run: Run) -> str:
        return f"setup takes {seconds(self.setup_s)} before KV blocks are requested"


@dataclass(frozen=True)
class Step(Stage):
    """A worker that is decoding notices a request only between two steps."""

    part = "worker_wait"
    cause = "decode_step"
    parameters = 0.5

    @classmethod
    def candidates(cls, best: Fit) -> Iterator[Self]:
        if not best.interval.is_prefill and np.any(cls().lag(best.interval)):
            yield cls(after_copy=best.interval.holds_copy)

    def prior(self, interval: Interval) -> float:
        """Return a bonus for times shorter than a step, which are the step even if a free curve fits them better."""
        return 0.3 * float(np.mean(self.lag(interval) > interval.duration))

    def lag(self, interval: Interval) -> Array:
        lag: Array = interval.rows.step_s * interval.worker_busy
        return lag

    def numbers(self, run: Run) -> dict[str, Any]:
        return {"step_s": float(np.median(run.step_s))}

    def mechanism(self, run: Run) -> str:
        return f"requests wait for the current decode step of about {seconds(self.numbers(run)['step_s'])}"


@dataclass(frozen=True)
class Poll(Stage):
    """A worker that looks for finished transfers on a timer, or once in a long pass, whether it has work or not."""

    part = "worker_wait"
    cause = "polling"
    parameters = 2
    period_s: float

    @property
    def form(self) -> str:
        return f"every {seconds(self.period_s)}"

    @classmethod
    def candidates(cls, best: Fit) -> Iterator[Self]:
        """Yield a few periods, if the waits are spread as polling would spread them."""
        interval = best.interval
        if interval.is_prefill or interval.known_as == "copy" or not interval.may_poll:
            return
        if best.n < SMALL_SAMPLE / 2 or best.observed.sum() < best.n / 2:
            return
        period_s = _even_spread_s(best)
        if period_s:
            yield from (cls(factor * period_s, after_copy=interval.holds_copy) for factor in (0.9, 1, 1.1))

    def lag(self, interval: Interval) -> Array:
        return np.full(len(interval.start), self.period_s)

    def numbers(self, run: Run) -> dict[str, Any]:
        return {"period_s": self.period_s}

    def mechanism(self, run: Run) -> str:
        return f"the decode worker polls for finished transfers about every {seconds(self.period_s)}"


def _even_spread_s(fit: Fit) -> float | None:
    """Return the range over which waits are spread evenly all through the run, or None if they are not."""
    interval = fit.interval
    size = interval.rows.size[fit.observed]
    wait_s = (fit.service.seconds + fit.bounds.lag / 2)[fit.observed]
    if not interval.is_wait and not alike(size):
        _, slope, _ = line(size, wait_s)
        wait_s = wait_s - np.nan_to_num(slope) * size
    lowest, low, high, highest = np.quantile(wait_s, [0.02, 0.25, 0.75, 0.98]).tolist()
    middle_half_s: float = high - low
    period_s = 2 * middle_half_s
    steady = np.ptp([block.mean() for block in np.array_split(wait_s, BLOCKS)]) < period_s / 3
    flat = highest - lowest < _FLAT * middle_half_s  # jitter has tails, and so has a wait for others
    longer_than_step = middle_half_s > np.median(interval.rows.step_s)
    repeated = np.ptp(interval.start) > _LEAST_POLLS * period_s  # a backlog that comes and goes is even too
    if not (steady and flat and longer_than_step and repeated):
        return None
    # A spread on top of a large floor may be a fixed cost that varies, unless transfers are noticed together.
    return period_s if lowest < middle_half_s or bunching(interval, fit.observed).significant else None


@dataclass(frozen=True)
class InPlacePrefill(Stage):
    """A wait for colocated prefills, which the dump shows from each such request's arrival to its first token."""

    part = "worker_wait"
    cause = "worker_stall"
    form = "colocated prefills"

    @classmethod
    def candidates(cls, best: Fit) -> Iterator[Self]:
        if not best.interval.is_prefill and len(best.interval.in_place):
            yield cls(after_copy=best.interval.holds_copy)

    def blocked(self, interval: Interval, ready: Array) -> tuple[Array, Array]:
        since, until, worker = _busy_periods(interval.in_place)
        period = queues.latest_before(since, worker, ready, interval.rows.workers[DECODE_WORKER])
        return queues.times_at(since, period), queues.times_at(until, period)

    def mechanism(self, run: Run) -> str:
        return "colocated prefills block the decode worker"


def _busy_periods(in_place: Run) -> tuple[Array, Array, Array]:
    """Return the start, end and worker of each period of overlapping prefills."""
    worker = in_place.workers[DECODE_WORKER]
    offsets = queues.worker_offsets(worker, in_place.first)
    order = (in_place.received + offsets).argsort(kind="stable")
    busy_until = np.maximum.accumulate((in_place.first + offsets)[order])
    opens = np.flatnonzero((in_place.received + offsets)[order] > np.r_[-np.inf, busy_until[:-1]])
    first = order[opens]
    return in_place.received[first], np.maximum.reduceat(in_place.first[order], opens), worker[first]


class Bunching(NamedTuple):
    """The share of requests that end within `window_s` of another on their worker, and the share that should."""

    window_s: float = 0.0
    ends: float = 0.0
    expected: float = 0.0  # the larger of the starts' share and that with shuffled durations
    significant: bool = False


@dataclass(frozen=True)
class Stall(Stage):
    """A worker that stops for a while. Freed memory and colocated prefills bunch ends too, so they go first."""

    part = "worker_wait"
    last_resort = True
    cause = "worker_stall"
    stall_s: float
    bunching: Bunching = field(default_factory=Bunching)

    @classmethod
    def candidates(cls, best: Fit) -> Iterator[Self]:
        """Yield a stall if the late requests end together."""
        interval = best.interval
        suspects = best.observed & (best.late | (best.poor & (best.ratio > 1)))
        if interval.is_prefill or suspects.sum() < 3:
            return
        found = bunching(interval, best.observed)
        bunched = np.mean(gaps_s(interval, interval.end)[suspects] <= found.window_s)
        if not found.significant or bunched <= max(2 * found.expected, 0.15):
            return
        late_s = float(np.median(best.residual_s[suspects]))
        if late_s > np.median(interval.rows.step_s):  # any less is only a batch that starts together
            yield cls(2 * late_s, found, after_copy=interval.holds_copy)

    def explained_s(self, interval: Interval, unexplained: Array) -> Array:
        """Return the unexplained time since the worker last noticed a request, which is when a stall can begin."""
        worker = interval.rows.workers[DECODE_WORKER]
        previous = queues.latest_before(interval.end, worker, interval.end - self.bunching.window_s, worker)
        explained: Array = np.minimum(unexplained, interval.end - queues.times_at(interval.end, previous))
        return explained

    def numbers(self, run: Run) -> dict[str, Any]:
        found = {key: getattr(self.bunching, key) for key in ("window_s", "ends", "expected")}
        return {"stall_s": self.stall_s, "bunching": found}

    def mechanism(self, run: Run) -> str:
        found = self.bunching
        return f"decode workers stall: {percent(found.ends)} of transfers end together, not {percent(found.expected)}"


def gaps_s(interval: Interval, moments: Array) -> Array:
    """Return the time from each of these moments to the nearest other on the same decode worker."""
    moments = moments + queues.worker_offsets(interval.rows.workers[DECODE_WORKER], moments)
    order = moments.argsort()
    gaps = np.r_[np.inf, np.diff(moments[order]), np.inf]
    nearest = np.empty(len(order))
    nearest[order] = np.minimum(gaps[:-1], gaps[1:])
    return nearest


def bunching(interval: Interval, counted: Array) -> Bunching:
    """Return the clearest bunching of the `counted` requests' ends over a few windows."""
    from scipy import special

    n = int(counted.sum())
    if not n:
        return Bunching()
    rng = np.random.default_rng(0)
    shuffled_ends = [interval.start + rng.permutation(interval.duration) for _ in range(_SHUFFLES)]
    shuffled_gaps = np.concatenate([gaps_s(interval, ends)[counted] for ends in shuffled_ends])
    start_gaps = gaps_s(interval, interval.start)[counted]
    end_gaps = gaps_s(interval, interval.end)[counted]
    results = []
    for window_s in np.median(interval.duration[counted]) * _BUNCHING_WINDOWS:
        close = int(np.sum(end_gaps <= window_s))
        expected = max(float(np.mean(start_gaps <= window_s)), float(np.mean(shuffled_gaps <= window_s)), 1 / n)
        p_value = special.bdtrc(close // 2 - 1, n // 2, expected)  # ends pair up
        significant = bool(p_value < 1e-3 and close / n > max(3 * expected, 0.05))
        results.append(Bunching(float(window_s), close / n, expected, significant))
    return max(results, key=lambda result: (result.significant, result.ends - 2 * result.expected))
