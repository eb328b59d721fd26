"""What an engine's steps held at each moment, as far as its requests' timestamps show."""

from typing import NamedTuple, Self

import numpy as np

from ..core.stats import Array
from ..engine.system import PREFILL
from . import queues
from .run import DECODE_WORKER, Run

_LEAST_STEPS = 4  # a shorter reply's time is mostly the jitter of its two ends


class Prefills(NamedTuple):
    """The prompts of each step that gave first tokens. They were prefilled at some time from `begin` to `end`.

    Attributes:
        terms: A row for each such step, with its tokens, pairs of tokens and prompts.
        step_of: Each request's row, or -1 if it was prefilled elsewhere.
    """

    begin: Array
    end: Array
    terms: Array
    step_of: Array

    @classmethod
    def of(cls, start: Array, first: Array, run: Run, step_s: float) -> Self:
        """Group the colocated requests whose first tokens came within a quarter of a step."""
        local = np.flatnonzero(~run.offloaded)
        order = local[first[local].argsort(kind="stable")]
        opens = np.diff(first[order], prepend=-np.inf) > step_s / 4
        leaders = np.flatnonzero(opens)
        step_of = np.full(len(first), -1)
        step_of[order] = opens.cumsum() - 1
        end = first[order][leaders]
        if not len(order):
            return cls(end, end, np.zeros((0, 3)), step_of)
        begin = np.maximum(np.minimum.reduceat(start[order], leaders), np.r_[-np.inf, end[:-1]])
        return cls(np.minimum(begin, end - 1e-9), end, np.add.reduceat(run.prefill_terms[order], leaders), step_of)

    @property
    def alone(self) -> Array:
        """Whether each row's first prompt found no other ahead of it."""
        return np.asarray(self.begin > np.r_[-np.inf, self.end[:-1]])

    def chunks(self, token_budget: float) -> Array:
        """Return the steps that each row's prompts took. In a backlog, a step is shared with the row before."""
        chunks = self.terms[:, 0] / token_budget
        return np.asarray(np.where(self.alone, np.ceil(chunks), chunks).clip(1))

    def so_far(self, values: Array, times: Array, begin: Array | None = None) -> Array:
        """Return the sum of the rows' values up to these times, with each spread evenly from `begin` to its end."""
        if not len(values):
            return np.zeros(len(times))
        total = np.r_[0, values.cumsum()]
        knots = np.column_stack([self.begin if begin is None else begin, self.end])
        return np.asarray(np.interp(times, knots.ravel(), np.column_stack([total[:-1], total[1:]]).ravel()))


class Batches:
    """What was decoding at each moment. Each worker has a stretch of the clock to itself, so one pass serves all.

    Attributes:
        rows: The requests that reached their first token. `start`, `first` and `done` are theirs, on that clock.
        offsets: What that clock adds to each request's times.
        timed: Whether each reply is long enough to show its TPOT. `step_s` is the median of those.
        times: The moments at which a batch changes. `running` and `context` are the means between each two.
    """

    def __init__(self, run: Run) -> None:
        self.rows = rows = run.take(np.flatnonzero(np.isfinite(run.first)))
        done = np.fmax(rows.done, rows.first)
        self.offsets = queues.worker_offsets(rows.workers[DECODE_WORKER], done)
        self.start = np.fmin(np.fmax(rows.sent, rows.received), rows.first) + self.offsets
        self.first = rows.first + self.offsets
        self.done = done + self.offsets
        self.steps = np.maximum(rows.output - 1, 0)
        self.timed = (self.steps >= _LEAST_STEPS) & (self.done > self.first)
        self.tpot_s = (self.done - self.first) / np.maximum(self.steps, 1)
        self.step_s = float(np.median(self.tpot_s[self.timed])) if self.timed.any() else 0.0
        self.prefills = Prefills.of(self.start, self.first, rows, self.step_s)

        moments = np.r_[self.first, self.done]
        self._order = moments.argsort(kind="stable")
        self.times = moments[self._order]
        self._places = np.empty(len(moments), int)
        self._places[self._order] = np.arange(len(moments))
        tokens_per_s = np.divide(1, self.tpot_s, out=np.zeros(len(rows)), where=self.tpot_s > 0) * (self.steps > 0)
        self.running = self._level(np.ones(len(rows)))
        self._tokens_per_s = self._level(tokens_per_s)
        made = self._tokens_per_s * np.diff(self.times)
        joins = np.r_[rows.size, -rows.size - self.steps * (tokens_per_s > 0)][self._order]
        self._held = (joins + np.r_[0, made]).cumsum()[:-1]
        self.context = np.maximum(self._held + made / 2, 0) * (self.running > 0)

    def _level(self, amount: Array) -> Array:
        return np.asarray(np.r_[amount, -amount][self._order].cumsum()[:-1])

    def at(self, times: Array) -> tuple[Array, Array]:
        """Return the number of sequences that are decoding at these times, and their tokens."""
        place = np.clip(self.times.searchsorted(times, "right") - 1, 0, len(self.running) - 1)
        running = self.running[place] * (times >= self.times[0]) * (times < self.times[-1])
        tokens = self._held[place] + self._tokens_per_s[place] * (times - self.times[place])
        return running, tokens * (running > 0)

    def while_decoding(self, so_far: Array) -> Array:
        """Return how much a total, which is given at each of `times`, grows during each request's decoding."""
        return np.asarray(so_far[self._places[len(self.rows) :]] - so_far[self._places[: len(self.rows)]])

    def mean_over_steps(self, level: Array, steps: Array) -> Array:
        """Return each request's mean of a level, given the number of `steps` between each two `times`."""
        total, count = (self.while_decoding(np.r_[0, each.cumsum()]) for each in (level * steps, steps))
        return np.asarray(total / np.maximum(count, 1e-12))

    def design(self, free_tokens: float, token_budget: float, cost: Array | None) -> Array:
        """Return each request's mean step: the terms of `StepCost`, and then the sequences beyond `free_tokens`.

        The means are over time, or over steps if a `cost` says how long those are.
        """
        prefills = self.prefills
        terms = np.column_stack([prefills.terms, prefills.chunks(token_budget)])
        spare = np.maximum(free_tokens - self.at((prefills.begin + prefills.end) / 2)[0], 0)
        terms[:, 0] = np.maximum(terms[:, 0] - spare * terms[:, 3], 0)
        prefilled = [prefills.so_far(term, self.times) for term in terms.T]
        levels = decode_terms(self.running, self.context, free_tokens)
        steps = np.diff(self.times)
        if cost is not None:
            decoding_s = np.maximum(steps - np.diff(cost[PREFILL] @ prefilled), steps / 20)
            steps = decoding_s / np.maximum(levels @ cost[DECODE_COSTS], self.step_s / 100)
        running, context, root, beyond = (self.mean_over_steps(level, steps) for level in levels.T[1:])
        per_step = (self.while_decoding(term) / np.maximum(self.steps, 1) for term in prefilled)
        return np.column_stack([np.ones(len(running)), running, context, *per_step, root, beyond])


DECODE_COSTS = [0, 1, 2, 7, 3]  # the places in `StepCost` of what `decode_terms` are multiplied by


def decode_terms(running: Array, context: Array, free_tokens: float) -> Array:
    """Return the terms of a step with no prompt in it. The sequences beyond `free_tokens` pay for their compute."""
    beyond = np.maximum(running - free_tokens, 0) * bool(free_tokens)
    return np.column_stack([np.ones(len(running)), running, context, np.sqrt(np.maximum(running, 0)), beyond])
