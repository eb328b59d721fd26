"""What an engine's steps held at each moment, as far as its requests' timestamps show."""

from collections.abc import Iterable, Sequence
from functools import cached_property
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
        step_of = np.full(len(first), -1, np.int32)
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

    def so_far(self, terms: Sequence[Array], times: Array, work_s: Array | float = np.inf) -> Array:
        """Return each term's sum over the rows up to these times.

        A row's is spread evenly over at most its last `work_s`, since one that waited for a slot or memory began late.
        """
        count = len(self.end)
        if not count:
            return np.zeros((len(terms), len(times)))
        begin = np.maximum(self.begin, self.end - work_s)
        row = np.minimum(self.end.searchsorted(times), count - 1)
        still_to_do = np.clip((self.end[row] - times) / np.maximum(self.end[row] - begin[row], 1e-12), 0, 1)
        return np.array([term.cumsum()[row] - term[row] * still_to_do for term in terms])


class Timeline(NamedTuple):
    """The moments at which a batch changes, and some requests' decoding among them.

    Attributes:
        running: The mean number of sequences between each two `times`, as `context` is of their tokens.
        begin: The place in `times` of each request's first token, as `end` is of its last.
    """

    times: Array
    running: Array
    context: Array
    begin: Array
    end: Array

    def during(self, rows: Array | slice) -> "Timeline":
        """Return the timeline of these requests, without the moments at which none of them decodes."""
        begin = self.begin[rows]
        end = self.end[rows]
        first = begin.min()
        length = end.max() - first + 2
        decoding = (np.bincount(begin - first, minlength=length) - np.bincount(end - first + 1)).cumsum() > 0
        kept = first + np.flatnonzero(decoding)
        place = decoding.cumsum() - 1
        spans = kept[:-1]
        return Timeline(
            self.times[kept], self.running[spans], self.context[spans], place[begin - first], place[end - first]
        )

    def while_decoding(self, so_far: Array) -> Array:
        """Return how much a total, which is given at each of `times`, grows during each request's decoding."""
        return np.asarray(so_far[self.end] - so_far[self.begin])

    def mean_over_steps(self, levels: Iterable[Array], steps: Array) -> list[Array]:
        """Return each request's mean of each level, given the number of `steps` between each two `times`."""
        count = np.maximum(self.while_decoding(np.r_[0, steps.cumsum()]), 1e-12)
        return [self.while_decoding(np.r_[0, (level * steps).cumsum()]) / count for level in levels]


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
        self.first = rows.first + self.offsets
        self.done = done + self.offsets
        self.steps = np.maximum(rows.output - 1, 0)
        self.timed = (self.steps >= _LEAST_STEPS) & (self.done > self.first)
        self.tpot_s = (self.done - self.first) / np.maximum(self.steps, 1)
        self.step_s = float(np.median(self.tpot_s[self.timed])) if self.timed.any() else 0.0
        self.prefills = Prefills.of(self._start(), self.first, rows, self.step_s)

        order = np.r_[self.first, self.done].argsort(kind="stable").astype(np.int32)
        self.times = np.r_[self.first, self.done][order]
        places = np.empty_like(order)
        places[order] = np.arange(len(order), dtype=np.int32)

        def level(amount: Array) -> Array:
            return np.asarray(np.r_[amount, -amount][order].cumsum()[:-1])

        tokens_per_s = np.divide(1, self.tpot_s, out=np.zeros(len(rows)), where=self.tpot_s > 0) * (self.steps > 0)
        self.running = level(np.ones(len(rows), np.int32)).astype(np.int32)
        self._tokens_per_s = level(tokens_per_s)
        self.context = self._mean_context(np.r_[rows.size, -rows.size - self.steps * (tokens_per_s > 0)][order])
        self._tokens_per_s = self._tokens_per_s.astype(np.float32)  # only `at` still needs it, within one span
        self.timeline = Timeline(self.times, self.running, self.context, *np.split(places, 2))

    @cached_property
    def start(self) -> Array:
        """When each request reached its engine. It is kept only for the fits that read it again."""
        return self._start()

    def _start(self) -> Array:
        return np.asarray(np.fmin(np.fmax(self.rows.sent, self.rows.received), self.rows.first) + self.offsets)

    def _mean_context(self, joins: Array) -> Array:
        """Return the tokens that are held between each two `times`, given those that join or leave at each."""
        made = self._tokens_per_s * np.diff(self.times)
        joins[1:] += made
        return np.asarray(np.maximum(joins.cumsum()[:-1] + made / 2, 0) * (self.running > 0))

    def at(self, times: Array) -> tuple[Array, Array]:
        """Return the number of sequences that are decoding at these times, and their tokens."""
        place = np.clip(self.times.searchsorted(times, "right") - 1, 0, len(self.running) - 1)
        running = self.running[place] * (times >= self.times[0]) * (times < self.times[-1])
        middle = (self.times[place] + self.times[place + 1]) / 2
        tokens = self.context[place] + self._tokens_per_s[place] * (times - middle)
        return running, tokens * (running > 0)

    @cached_property
    def _running_at_prefills(self) -> Array:
        return self.at((self.prefills.begin + self.prefills.end) / 2)[0]

    def _prefill_terms(self, free_tokens: float, token_budget: float) -> list[Array]:
        """Return what each of `prefills` multiplies the costs of prompts by."""
        tokens, pairs, prompts = self.prefills.terms.T
        chunks = self.prefills.chunks(token_budget)
        spare = np.maximum(free_tokens - self._running_at_prefills, 0)
        return [np.maximum(tokens - spare * chunks, 0), pairs, prompts, chunks]

    def design(self, rows: Array, free_tokens: float, token_budget: float | None, cost: Array | None) -> Array:
        """Return these requests' mean steps: the terms of `StepCost`, and then the sequences beyond `free_tokens`.

        The means are over time, or over steps if a `cost` says how long those are. Without a `token_budget`, the steps
        hold no prompts.
        """
        timeline = self.timeline.during(rows)
        prefilled = np.zeros((PREFILL.stop - PREFILL.start, len(timeline.times)))
        if token_budget:
            terms = self._prefill_terms(free_tokens, token_budget)
            *_, chunks = terms
            work_s = np.inf if cost is None else cost[PREFILL] @ terms + chunks * self.step_s
            prefilled = self.prefills.so_far(terms, timeline.times, work_s)
        levels = decode_terms(timeline.running, timeline.context, free_tokens)
        steps = np.diff(timeline.times)
        if cost is not None:
            decoding_s = np.maximum(steps - np.diff(cost[PREFILL] @ prefilled), steps / 20)
            steps = decoding_s / np.maximum(levels @ cost[DECODE_COSTS], self.step_s / 100)
        running, context, root, beyond = timeline.mean_over_steps(levels.T[1:], steps)
        per_step = (timeline.while_decoding(term) / np.maximum(self.steps[rows], 1) for term in prefilled)
        return np.array([np.ones(len(rows)), running, context, *per_step, root, beyond]).T


DECODE_COSTS = [0, 1, 2, 7, 3]  # the places in `StepCost` of what `decode_terms` are multiplied by


def decode_terms(running: Array, context: Array, free_tokens: float) -> Array:
    """Return the terms of a step with no prompt in it. The sequences beyond `free_tokens` pay for their compute."""
    beyond = np.maximum(running - free_tokens, 0) * bool(free_tokens)
    return np.array([np.ones(len(running)), running, context, np.sqrt(np.maximum(running, 0)), beyond]).T
