"""A decode worker that stalls for a reason that the dump does not show, then notices requests together."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from ...core.stats import Array
from ...core.words import percent, seconds
from .. import queues
from ..clock import Enter, World
from ..reading import Reading
from ..run import DECODE_WORKER, Run, Span
from ..stage import Stage


class Bunching(NamedTuple):
    """The shares of requests that end within `window_s` of another on their worker, and that should."""

    window_s: float = 0.0
    ends: float = 0.0
    expected: float = 0.0  # the larger of the starts' share and that with shuffled durations
    significant: bool = False


@dataclass(frozen=True)
class Stall(Stage):
    """Freed memory and in-place prefills bunch ends too, so a stall is blamed only for what they leave."""

    part, last_resort = "worker_wait", True
    cause = "worker_stall"
    stall_s: float
    bunching: Bunching = field(default_factory=Bunching)

    @classmethod
    def candidates(cls, best: Reading) -> Iterator[Self]:
        span = best.span
        suspects = best.seen & (best.late | best.loose & (best.ratio > 1))
        if span.is_prefill or suspects.sum() < 3 or not (found := bunching(span, best.seen)).significant:
            return
        if np.mean(gaps_s(span, span.end)[suspects] <= found.window_s) > max(2 * found.expected, 0.15):
            excess = (best.alone.own_s - best.predicted)[suspects]
            if np.median(excess) > np.median(span.rows.step_s):  # any less is only a batch that starts together
                yield cls(2 * float(np.median(excess)), found, after_copy=span.holds_copy)

    def claim(self, span: Span, unexplained: Array) -> Array:
        """A stall began after the worker last noticed a request."""
        worker = span.rows.workers[DECODE_WORKER]
        previous = queues.latest_before(span.end, worker, span.end - self.bunching.window_s, worker)
        claimed: Array = np.minimum(unexplained, span.end - np.r_[span.end, -np.inf][previous])
        return claimed

    def play(self, world: World, onward: Enter) -> Enter:
        """Each worker is by turns free and stalled, for about `stall_s` each."""
        workers = np.unique(world.rows.workers[DECODE_WORKER])
        cycles = int(np.nanmax(np.fmax(world.rows.received, world.rows.handed)) / self.stall_s) + 2
        edges = (world.rng.uniform(0.5, 1.5, (len(workers), 2 * cycles)) * self.stall_s).cumsum(axis=1)
        onward = world.delayed(world.rng.uniform(0, self.stall_s / 3000, len(world.rows)), onward)  # one by one
        return world.closed_during(edges[:, ::2].ravel(), edges[:, 1::2].ravel(), workers.repeat(cycles), onward)

    def finding(self, run: Run) -> str:
        found = self.bunching
        return (
            f"Decode workers stall, then notice transfers together: {percent(found.ends)} end within "
            f"{seconds(found.window_s)} of another on their worker, against {percent(found.expected)} expected."
        )


def gaps_s(span: Span, moments: Array) -> Array:
    """From each of these moments to the nearest other on the same decode worker."""
    apart = moments + queues.lane_offsets(span.rows.workers[DECODE_WORKER], moments)
    order = apart.argsort()
    gaps = np.r_[np.inf, np.diff(apart[order]), np.inf]
    nearest = np.empty(len(order))
    nearest[order] = np.minimum(gaps[:-1], gaps[1:])
    return nearest


def bunching(span: Span, counted: Array) -> Bunching:
    """The clearest bunching of ends over a few windows."""
    from scipy import special

    rng, n = np.random.default_rng(0), int(counted.sum())
    if not n:
        return Bunching()
    ends, starts = gaps_s(span, span.end)[counted], gaps_s(span, span.start)[counted]
    shuffled = np.concatenate([gaps_s(span, span.start + rng.permutation(span.duration))[counted] for _ in range(10)])
    results = []
    for window_s in np.median(span.duration[counted]) * np.array([0.003, 0.01, 0.03, 0.1]):
        close = int(np.sum(ends <= window_s))
        expected = max(float(np.mean(starts <= window_s)), float(np.mean(shuffled <= window_s)), 1 / n)
        p_value = special.bdtrc(close // 2 - 1, n // 2, expected)  # ends pair up
        significant = bool(p_value < 1e-3 and close / n > max(3 * expected, 0.05))
        results.append(Bunching(float(window_s), close / n, expected, significant))
    return max(results, key=lambda result: (result.significant, result.ends - 2 * result.expected))
