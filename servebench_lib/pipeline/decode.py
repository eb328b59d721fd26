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

# Of the most that a worker held while decoding. Copies in progress hold more; shared prefixes count twice in it.
_MARGINS = {False: (1.004, 1.04, 1.12), True: (1.002, 0.97)}
_FLAT = 2.35  # the middle 96% over the middle half: 1.92 for an even spread, and 3.04 for a normal one
_NEARBY = (0.85, 0.95, 0.985, 0.995, 1.003, 1.008, 1.015, 1.03, 1.06, 1.12, 1.25)
_LEAST_POLLS = 20  # in a run


@dataclass(frozen=True)
class Memory(Stage):
    """Engines differ in whether output tokens, and colocated requests, count towards `capacity`.

    With `slots`, it is a cap on sequences instead, and each request takes one.
    """

    capacity: float
    holds_output: bool = False
    holds_in_place: bool = False
    slots: bool = False

    @property
    def part(self) -> str:
        return "slot_wait" if self.slots else "memory_wait"

    @property
    def cause(self) -> str:
        return "decode_slots" if self.slots else "decode_memory"

    @property
    def parameters(self) -> float:
        return 1.5

    @classmethod
    def candidates(cls, best: Fit) -> Iterator[Self]:
        """A worker that runs short fills up, so its capacity is just above the most that it held, odd moments aside."""
        interval = best.interval
        if interval.is_prefill or not (interval.rows.done > interval.rows.first).any():
            return
        orders = (False, True) if interval.runs_past_copy else (False,)
        outputs, in_place = (
            (False, True)[: 1 + interval.rows.output.any()],
            (False, True)[: 1 + bool(len(interval.in_place))],
        )
        forms = [cls(0, *holds) for holds in product(outputs, in_place)]
        # At one size a slot is just an amount of memory, and a whole fleet's memory evens out into a number of slots.
        if interval.rows.named(DECODE_WORKER) and not alike(interval.rows.size + interval.rows.output):
            forms += [cls(0, holds_in_place=holds, slots=True) for holds in in_place]
        for form in forms:
            worker, amount = form.holders(interval.rows, interval.in_place)
            done = form.joined(interval.done, interval.in_place.done)
            decoding = form.decoding(interval)
            asking = queues.levels_held(form.joined(interval.start, interval.in_place.first), done, worker, amount)
            most, nearly = max(decoding.max(), amount.max()), np.quantile(decoding, 0.985, method="lower")
            for after_copy in orders if asking.max() > nearly else ():
                levels = (
                    [most * k for k in ((1,) if form.slots else _MARGINS[after_copy])] if asking.max() > most else []
                )
                levels += [nearly * (1 if form.slots else _MARGINS[after_copy][0])] if nearly < 0.95 * most else []
                yield from (replace(form, capacity=level, after_copy=after_copy) for level in levels)
        for current in best.model.waits:
            if isinstance(current, cls) and not current.slots:
                yield from (replace(current, capacity=current.capacity * factor) for factor in _NEARBY)

    @property
    def form(self) -> str:
        return f"{'slots' if self.slots else 'capacity'} {self.capacity:,.0f}" + (
            ", after the transfer" if self.after_copy else ""
        )

    @property
    def open_ended(self) -> bool:
        return self.after_copy

    def could_hold_up(self, interval: Interval) -> float:
        """A request that waited for a slot after its transfer fills the last one as it starts to decode."""
        return float((self.decoding(interval) >= self.capacity).sum()) if self.slots and self.after_copy else np.inf

    def decoding(self, interval: Interval) -> Array:
        """What a worker's decoding requests held as each one joined them."""
        since = self.joined(np.fmax(interval.rows.first, interval.end), interval.in_place.first)
        done = self.joined(interval.done, interval.in_place.done)
        return queues.levels_held(since, done, *self.holders(interval.rows, interval.in_place))

    def blocked(self, interval: Interval, ready: Array) -> tuple[Array, Array]:
        worker, amount = self.holders(interval.rows, interval.in_place)
        asked = self.joined(interval.end if self.after_copy else ready, interval.in_place.received)
        done = self.joined(interval.done, interval.in_place.done)
        room, worker = queues.room_times(asked, done, worker, amount, self.capacity)[: len(ready)], worker[: len(ready)]
        if self.after_copy:
            # Requests that one release admits end in any order, so each counts as waiting for that release.
            releases = np.isfinite(room)
            last = queues.latest_before(room[releases], worker[releases], interval.end, worker)
            room = np.maximum(room, np.r_[room[releases], -np.inf][last])
        return np.full(len(ready), -np.inf), room

    def amounts(self, rows: Run) -> Array:
        amounts: Array = np.ones(len(rows)) if self.slots else rows.size + rows.output * self.holds_output
        return amounts

    def demand(self, interval: Interval) -> Array:
        """What each request's worker holds or has been asked for as it asks, itself included."""
        worker, amount = self.holders(interval.rows, interval.in_place)
        asked = self.joined(interval.start, interval.in_place.received)
        offsets = queues.worker_offsets(worker, done := self.joined(interval.done, interval.in_place.done))
        order = np.r_[asked + offsets, done + offsets].argsort(kind="stable")
        demand: Array = np.r_[amount, -amount][order].cumsum()[order.argsort()][: len(interval.start)]
        return demand

    def numbers(self, run: Run) -> dict[str, Any]:
        return {"capacity": self.capacity, "after_copy": self.after_copy, "holds_output": self.holds_output}

    def mechanism(self, run: Run) -> str:
        if self.slots:
            return f"a decode worker runs at most {self.capacity:,.0f} sequences"
        when = ", allocated after the transfer" if self.after_copy else ""
        return f"a decode worker's KV cache holds about {number(float(f'{self.capacity:.3g}'))} {run.unit.name}{when}"

    def caveats(self, run: Run) -> dict[str, str]:
        one_size = alike((run.size + run.output)[run.offloaded])
        text = "With requests of one size, a sequence limit and a full KV cache look the same."
        return {"slots_or_memory": text} if one_size else {}

    def joined(self, ours: Array, in_place: Array) -> Array:
        return np.concatenate([ours, in_place]) if self.holds_in_place else ours

    def holders(self, rows: Run, in_place: Run) -> tuple[Array, Array]:
        """The worker of each request that takes memory, and how much it takes."""
        amounts = self.amounts(rows), self.amounts(in_place)
        return self.joined(rows.workers[DECODE_WORKER], in_place.workers[DECODE_WORKER]), self.joined(*amounts)


@dataclass(frozen=True)
class EarlySetup(Stage):
    part = "copy"
    is_cost = True
    cause = None
    setup_s: float

    @classmethod
    def candidates(cls, best: Fit) -> Iterator[Self]:
        """The difference between the service times of requests that got memory at once and those that waited."""
        stages = {type(stage): stage for stage in best.model.waits if not stage.after_copy}
        # With nothing left to do once there is room, the "setup" would be the whole transfer, made before it asks.
        if not best.interval.holds_copy or Memory not in stages or best.hides_copy:
            return
        waited, excess = best.waits[stages[Memory]] > 0, best.residual_s
        groups = excess[best.observed & ~waited], excess[best.observed & waited]
        if all(map(len, groups)):
            so_far_s = sum(stage.setup_s for stage in stages.values() if isinstance(stage, cls))
            setup_s = so_far_s + float(np.median(groups[0]) - np.median(groups[1]))
            yield from [cls(setup_s)] if setup_s > 0 else ()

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
        """A time of about the step's size is the step, even if a freely fitted curve has its shape better."""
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

    @classmethod
    def candidates(cls, best: Fit) -> Iterator[Self]:
        """Such a wait is spread evenly, all through the run. Jitter has tails, and so has a wait for others."""
        interval, observed = best.interval, best.observed
        if interval.is_prefill or interval.known_as == "copy" or not interval.may_poll or best.n < SMALL_SAMPLE / 2:
            return
        if observed.sum() < best.n / 2:
            return
        size, time_s = interval.rows.size[observed], (best.service.seconds + best.bounds.lag / 2)[observed]
        slope = 0 if interval.is_wait or alike(size) else np.nan_to_num(line(size, time_s)[1])
        lowest, low, high, highest = np.quantile(wait_s := time_s - slope * size, [0.02, 0.25, 0.75, 0.98])
        steady = np.ptp([block.mean() for block in np.array_split(wait_s, BLOCKS)]) < (high - low) * 2 / 3
        even = steady and highest - lowest < _FLAT * (high - low) and high - low > np.median(interval.rows.step_s)
        even &= np.ptp(interval.start) > _LEAST_POLLS * 2 * (high - low)  # a backlog that comes and goes is even too
        # A spread on top of a large floor may be a fixed cost that varies, unless transfers are noticed together.
        if even and (lowest < high - low or bunching(interval, observed).significant):
            periods = np.array([0.9, 1, 1.1]) * 2 * (high - low)
            yield from (cls(period_s, after_copy=interval.holds_copy) for period_s in periods.tolist())

    @property
    def form(self) -> str:
        return f"every {seconds(self.period_s)}"

    def lag(self, interval: Interval) -> Array:
        return np.full(len(interval.start), self.period_s)

    def numbers(self, run: Run) -> dict[str, Any]:
        return {"period_s": self.period_s}

    def mechanism(self, run: Run) -> str:
        return f"the decode worker polls for finished transfers about every {seconds(self.period_s)}"


@dataclass(frozen=True)
class InPlacePrefill(Stage):
    """The dump shows these prefills itself: from arrival to first token of the colocated requests."""

    part = "worker_wait"
    cause = "worker_stall"
    form = "in-place prefills"

    @classmethod
    def candidates(cls, best: Fit) -> Iterator[Self]:
        if not best.interval.is_prefill and len(best.interval.in_place):
            yield cls(after_copy=best.interval.holds_copy)

    def blocked(self, interval: Interval, ready: Array) -> tuple[Array, Array]:
        since, until, worker = _busy_periods(interval.in_place)
        period = queues.latest_before(since, worker, ready, interval.rows.workers[DECODE_WORKER])
        return np.r_[since, -np.inf][period], np.r_[until, -np.inf][period]

    def mechanism(self, run: Run) -> str:
        return "colocated prefills block the decode worker"


def _busy_periods(in_place: Run) -> tuple[Array, Array, Array]:
    """Overlapping prefills merged: the start, end and worker of each period."""
    worker = in_place.workers[DECODE_WORKER]
    offsets = queues.worker_offsets(worker, in_place.first)
    order = (in_place.received + offsets).argsort(kind="stable")
    until = np.maximum.accumulate((in_place.first + offsets)[order])
    opens = np.flatnonzero((in_place.received + offsets)[order] > np.r_[-np.inf, until[:-1]])
    return in_place.received[order[opens]], np.maximum.reduceat(in_place.first[order], opens), worker[order[opens]]


class Bunching(NamedTuple):
    """The shares of requests that end within `window_s` of another on their worker, and that should."""

    window_s: float = 0.0
    ends: float = 0.0
    expected: float = 0.0  # the larger of the starts' share and that with shuffled durations
    significant: bool = False


@dataclass(frozen=True)
class Stall(Stage):
    """Freed memory and in-place prefills bunch ends too, so a stall is blamed only for what they leave."""

    part = "worker_wait"
    last_resort = True
    cause = "worker_stall"
    stall_s: float
    bunching: Bunching = field(default_factory=Bunching)

    @classmethod
    def candidates(cls, best: Fit) -> Iterator[Self]:
        interval = best.interval
        suspects = best.observed & (best.late | best.poor & (best.ratio > 1))
        if interval.is_prefill or suspects.sum() < 3 or not (found := bunching(interval, best.observed)).significant:
            return
        if np.mean(gaps_s(interval, interval.end)[suspects] <= found.window_s) > max(2 * found.expected, 0.15):
            excess = best.residual_s[suspects]
            if np.median(excess) > np.median(interval.rows.step_s):  # any less is only a batch that starts together
                yield cls(2 * float(np.median(excess)), found, after_copy=interval.holds_copy)

    def explained_s(self, interval: Interval, unexplained: Array) -> Array:
        """A stall began after the worker last noticed a request."""
        worker = interval.rows.workers[DECODE_WORKER]
        previous = queues.latest_before(interval.end, worker, interval.end - self.bunching.window_s, worker)
        explained: Array = np.minimum(unexplained, interval.end - np.r_[interval.end, -np.inf][previous])
        return explained

    def numbers(self, run: Run) -> dict[str, Any]:
        return {
            "stall_s": self.stall_s,
            "bunching": {key: getattr(self.bunching, key) for key in ("window_s", "ends", "expected")},
        }

    def mechanism(self, run: Run) -> str:
        found = self.bunching
        return f"decode workers stall: {percent(found.ends)} of transfers end together, not {percent(found.expected)}"


def gaps_s(interval: Interval, moments: Array) -> Array:
    """From each of these moments to the nearest other on the same decode worker."""
    apart = moments + queues.worker_offsets(interval.rows.workers[DECODE_WORKER], moments)
    order = apart.argsort()
    gaps = np.r_[np.inf, np.diff(apart[order]), np.inf]
    nearest = np.empty(len(order))
    nearest[order] = np.minimum(gaps[:-1], gaps[1:])
    return nearest


def bunching(interval: Interval, counted: Array) -> Bunching:
    """The clearest bunching of ends over a few windows."""
    from scipy import special

    rng, n = np.random.default_rng(0), int(counted.sum())
    if not n:
        return Bunching()
    ends, starts = gaps_s(interval, interval.end)[counted], gaps_s(interval, interval.start)[counted]
    shuffled = np.concatenate(
        [gaps_s(interval, interval.start + rng.permutation(interval.duration))[counted] for _ in range(10)]
    )
    results = []
    for window_s in np.median(interval.duration[counted]) * np.array([0.003, 0.01, 0.03, 0.1]):
        close = int(np.sum(ends <= window_s))
        expected = max(float(np.mean(starts <= window_s)), float(np.mean(shuffled <= window_s)), 1 / n)
        p_value = special.bdtrc(close // 2 - 1, n // 2, expected)  # ends pair up
        significant = bool(p_value < 1e-3 and close / n > max(3 * expected, 0.05))
        results.append(Bunching(float(window_s), close / n, expected, significant))
    return max(results, key=lambda result: (result.significant, result.ends - 2 * result.expected))
